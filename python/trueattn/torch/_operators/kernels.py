"""Allocates the results of the attention calls, and runs them on plain tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trueattn import _native
from trueattn._arguments import Inputs, Scalars
from trueattn.torch._conventions import score_dtype
from trueattn.torch._private import example_value
from trueattn.torch._runtime import check_devices, context, layout_of, readable

# The fields of `Inputs`. A bare tuple is quicker to build.
Tensors = tuple[Any, ...]

# The places in `Inputs` of those that have a gradient, in the C ABI's order.
TRAINABLE = tuple(Inputs._fields.index(name) for name in ("q", "k", "v", "bias", "sinks"))


def check(
    inputs: Tensors,
    scalars: Scalars,
    mapped_dims: Sequence[int | None],
    validate: Callable[[Any, Scalars], None] = _native.attention_check,
) -> None:
    """Validates without reading any data, leaving out any input's mapped axis.

    Symbolic sizes count at their example values.
    """
    check_devices(zip(Inputs._fields, inputs, strict=True))
    layouts = tuple(
        None if tensor is None else layout_of(tensor, mapped_dims[at] if mapped_dims else None)
        for at, tensor in enumerate(inputs)
    )
    scalars = Scalars(*map(example_value, scalars))
    if None not in scalars and all(x is None or None not in x.shape for x in layouts):
        validate(layouts, scalars)


def new_outputs(q: Tensor, v: Tensor, lse: bool, saved: bool) -> Tensors:
    """(out, out_residue, lse, row_stats), with None for those that are not needed."""
    *batch, q_len, heads, _ = q.shape
    out = q.new_empty(*batch, q_len, heads, v.shape[-1])
    if not (lse or saved):
        return out, None, None, None
    wide = score_dtype(q)
    return (
        out,
        torch.empty_like(out) if saved and q.dtype != wide else None,
        q.new_empty(*batch, heads, q_len, dtype=wide) if lse else None,
        q.new_empty(*batch, heads, q_len, 2, dtype=wide) if saved else None,
    )


def forward(inputs: Tensors, scalars: Scalars, lse: bool, saved: bool) -> Tensors:
    """`saved` asks for what a backward pass reads."""
    outputs = new_outputs(inputs[0], inputs[2], lse, saved)
    _native.attention_forward(inputs, scalars, outputs, context(outputs[0]))
    return outputs


def new_gradients(inputs: Tensors, wanted: Sequence[bool]) -> list[Tensor]:
    """One for each of `TRAINABLE` that is wanted, with its input's order of axes in memory."""
    return [torch.empty_like(inputs[at]) for at, on in zip(TRAINABLE, wanted, strict=True) if on]


def backward(
    inputs: Tensors, scalars: Scalars, rows: Tensors, wanted: Sequence[bool]
) -> list[Tensor]:
    """`rows` is (d_out, d_lse, out, row_stats, out_residue)."""
    d_out, d_lse, out, row_stats, residue = rows
    if d_out.is_cuda and (d_out.stride(-1) != 1 or d_out.stride(-3) == 0):
        # As after `out.sum().backward()`. The GPU's fast loads need real, dense rows.
        d_out = readable("d_out", d_out).contiguous()
    gradients = new_gradients(inputs, wanted)
    given = iter(gradients)
    slots = (d_out, d_lse, *[next(given) if on else None for on in wanted])
    _native.attention_backward(
        inputs, scalars, (out, residue, None, row_stats), slots, context(out)
    )
    return gradients
