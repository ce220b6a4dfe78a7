"""Attention on a TPU's tensors, with its derivative."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trueattn._arguments import HAS_Q_OFFSET
from trueattn._arrays import Arrays
from trueattn._operands import (
    INPUTS,
    Inputs,
    Scalars,
    form_of,
    named,
    refuse_gradients,
    saved_outputs,
)
from trueattn.jax._backends.choice import chosen_name
from trueattn.torch import _private
from trueattn.torch._operators import dropout_words
from trueattn.torch._operators.inputs import lowered
from trueattn.torch._registration import needs_gradient
from trueattn.torch._runtime import check_devices
from trueattn.torch._tpu.bridges import bridge_for
from trueattn.torch._tpu.passes import request_for

# From named tensors to the results that are asked for.
_Pass = Callable[[Arrays, Sequence[str]], Sequence[Tensor]]


@torch.compiler.disable
def attend(
    inputs: Inputs[Any], scalars: Scalars, seed: Any, origin: Any, lse: bool
) -> Sequence[Tensor]:
    """Numbers that change from call to call become tensors, so that a new one compiles nothing."""
    if _private.transforms_are_active():
        raise NotImplementedError("q is on a TPU under torch.func; expected autograd there")
    bridge, backend, device = bridge_for(inputs.q), chosen_name(), inputs.q.device
    if (dtype := bridge.autocast_type()) is not None:
        inputs = lowered(inputs, dtype)
    tensors = named(INPUTS, inputs)
    check_devices((INPUTS[name].keyword, tensor) for name, tensor in tensors.items())
    if scalars.flags & HAS_Q_OFFSET and abs(scalars.q_offset) < 2**31:
        tensors["q_offsets"] = torch.full((), scalars.q_offset, dtype=torch.int32, device=device)
        scalars = scalars._replace(flags=scalars.flags & ~HAS_Q_OFFSET, q_offset=0)
    if 0 < scalars.dropout < 1:
        words = bridge.traced_seed(list(tensors.values())) if seed is None else None
        words = _read_seed(seed, device) if words is None else words
        tensors |= {"seed": words, "origin": _read_origin(origin, device, inputs.q_starts)}

    def run(arrays: Arrays, results: Sequence[str]) -> Sequence[Tensor]:
        return bridge.run(list(arrays.values()), request_for(arrays, scalars, results, backend))

    if needs_gradient(*tensors.values()):
        return _Attention.apply(run, tuple(tensors), *tensors.values())  # type: ignore[no-any-return]
    return run(tensors, ("out", "lse") if lse else ("out",))


def _words(numbers: Sequence[int], device: torch.device) -> Tensor:
    """Modulo 2^32, as int32: torchax has no wider integers unless JAX's 64-bit mode is on."""
    words = [(number + 2**31) % 2**32 - 2**31 for number in numbers]
    # torchax lacks `torch.tensor` while a checkpoint recomputes.
    return torch.stack([torch.full((), word, dtype=torch.int32, device=device) for word in words])


def _read_seed(seed: Any, device: torch.device) -> Tensor:
    """The high and the low word, or the caller's 0-d tensor."""
    if seed is None:
        # A checkpoint restores the CPU's generator, and not torchax's.
        seed = _private.draw_seed_on_host()
    checked = dropout_words.check_seed(_on_host(seed), device)
    return checked if isinstance(checked, Tensor) else _words(divmod(checked, 2**32), device)


def _read_origin(origin: Any, device: torch.device, q_starts: Tensor | None) -> Tensor:
    checked = dropout_words.check_origin(origin, device, q_starts)
    return checked if isinstance(checked, Tensor) else _words(checked, device)


def _on_host(seed: Any) -> Any:
    """A seed on the CPU as an int, since moving it could cut it to 32 bits."""
    is_number = isinstance(seed, Tensor) and seed.is_cpu and seed.dtype == torch.int64
    return seed.item() % 2**64 if is_number and seed.ndim == 0 else seed


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Pass, names: tuple[str, ...], *tensors: Tensor) -> Any:
        saved = saved_outputs(tensors[0])
        lse, *outputs = run(dict(zip(names, tensors, strict=True)), ("lse", *saved))
        ctx.run, ctx.names = run, (*names, *saved)
        ctx.save_for_backward(*tensors, *outputs)
        return outputs[0], lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "trueattn has no second derivatives on a TPU's tensors; its JAX front end has"
            )
        needed = ctx.needs_input_grad[2:]
        wanted = list(itertools.compress(ctx.names, needed))
        refuse_gradients(wanted, form_of(ctx.names))
        arrays = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        arrays |= {"d_out": d_out, "d_lse": d_lse}
        gradients = iter(ctx.run(arrays, [f"d_{name}" for name in wanted]))
        return None, None, *[next(gradients) if on else None for on in needed]
