"""Allocates the results of the attention calls, and runs them on plain tensors."""

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn import _native
from trueattn._operands import GRADIENTS, INPUTS, Inputs, Outputs, Scalars, Tangents, primal
from trueattn.torch._conventions import score_dtype
from trueattn.torch._private import example_value
from trueattn.torch._runtime import check_devices, context, layout_of, readable


class Rows(NamedTuple):
    """What the backward pass reads beside the inputs."""

    d_out: Tensor
    d_lse: Tensor | None
    out: Tensor
    row_stats: Tensor
    out_residue: Tensor | None


class Saved(NamedTuple):
    """What the forward pass's tangent reads of that pass."""

    out: Tensor
    row_stats: Tensor
    out_residue: Tensor | None


def check(
    inputs: Inputs[Any],
    scalars: Scalars,
    mapped_dims: Inputs[Any] | None = None,
    validate: Callable[[Any, Scalars], None] = _native.attention_check,
) -> None:
    """Validates without reading any data, leaving out any input's mapped axis.

    Symbolic sizes count at their example values.
    """
    check_devices(zip(INPUTS, inputs, strict=True))
    layouts = tuple(
        None if tensor is None else layout_of(tensor, dim)
        for tensor, dim in zip(inputs, mapped_dims or [None] * len(inputs), strict=True)
    )
    *numbers, expressions, constants = scalars
    scalars = Scalars(*map(example_value, numbers), (*map(example_value, expressions),), constants)  # type: ignore[call-arg]
    if None not in (*scalars, *scalars.expressions) and all(
        x is None or None not in x.shape for x in layouts
    ):
        validate(layouts, scalars)


def new_outputs(q: Tensor, v: Tensor, lse: bool, saved: bool) -> Outputs[Any]:
    """With None for those that are not needed."""
    *batch, q_len, heads, _ = q.shape
    out = q.new_empty(*batch, q_len, heads, v.shape[-1])
    if not (lse or saved):
        return Outputs(out)
    wide = score_dtype(q)
    return Outputs(
        out,
        out_residue=torch.empty_like(out) if saved and q.dtype != wide else None,
        lse=q.new_empty(*batch, heads, q_len, dtype=wide) if lse else None,
        row_stats=q.new_empty(*batch, heads, q_len, 2, dtype=wide) if saved else None,
    )


def forward(inputs: Inputs[Any], scalars: Scalars, lse: bool, saved: bool) -> Outputs[Any]:
    """`saved` asks for what a backward pass reads."""
    try:
        outputs = new_outputs(inputs.q, inputs.v, lse, saved)
    except RuntimeError:  # Memory may have run out only because a size is wrong.
        _native.attention_check(inputs, scalars)
        raise
    _native.attention_forward(inputs, scalars, outputs, context(outputs.out))
    return outputs


def gradient_names(wanted: Iterable[bool]) -> list[str]:
    return list(itertools.compress(GRADIENTS, wanted))


def new_gradients(inputs: Inputs[Any], wanted: Collection[str]) -> dict[str, Tensor]:
    """Each has its input's order of axes in memory."""
    return {name: torch.empty_like(getattr(inputs, primal(name))) for name in wanted}


def new_tangents(q: Tensor, v: Tensor) -> Outputs[Any]:
    return new_outputs(q, v, True, True)._replace(row_stats=None)


def tangent(inputs: Inputs[Any], scalars: Scalars, saved: Saved, *directions: Any) -> Outputs[Any]:
    """The derivative of the outputs along one direction, or their second along two."""
    results = new_tangents(inputs.q, inputs.v)
    _native.attention_tangent(
        inputs, scalars, _as_outputs(saved), directions, results, context(results.out)
    )
    return results


def _as_outputs(saved: Rows | Saved) -> Outputs[Any]:
    return Outputs(saved.out, out_residue=saved.out_residue, row_stats=saved.row_stats)


def backward(
    inputs: Inputs[Any],
    scalars: Scalars,
    rows: Rows,
    wanted: Collection[str],
    *directions: Tangents[Any],
) -> dict[str, Tensor]:
    """`wanted` names the gradients: "d_q" and so on. With a direction it gives their tangents."""
    d_out = rows.d_out
    if d_out.is_cuda and (d_out.stride(-1) != 1 or d_out.stride(-3) == 0):
        # As after `out.sum().backward()`. The GPU's fast loads need real, dense rows.
        d_out = readable("d_out", d_out).contiguous()
    if inputs.kv_starts is not None and inputs.q.ndim > 3:
        batch = inputs.q.shape[:-3]
        if inputs.k.shape[:-3] != batch or inputs.v.shape[:-3] != batch:
            return _backward_of_shared_packs(inputs, scalars, rows, wanted, *directions)
    gradients = new_gradients(inputs, wanted)
    slots = (d_out, rows.d_lse, *map(gradients.get, GRADIENTS))
    _native.attention_backward(
        inputs, scalars, _as_outputs(rows), slots, directions, context(rows.out)
    )
    return gradients


def _backward_of_shared_packs(
    inputs: Inputs[Any],
    scalars: Scalars,
    rows: Rows,
    wanted: Collection[str],
    *directions: Tangents[Any],
) -> dict[str, Tensor]:
    """The core gives each pack its own gradient of the keys and values."""
    k, v = (x.expand(*inputs.q.shape[:-3], *x.shape[-3:]) for x in (inputs.k, inputs.v))
    each = backward(inputs._replace(k=k, v=v), scalars, rows, wanted, *directions)
    return {
        name: gradient.copy_(each[name].sum_to_size(gradient.shape))
        for name, gradient in new_gradients(inputs, wanted).items()
    }
