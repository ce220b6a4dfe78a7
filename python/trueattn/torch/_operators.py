"""Attention as PyTorch operators, with their derivative, shape and vmap rules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trueattn._arguments import AXES, Inputs, Scalars
from trueattn.torch import _kernels, _library
from trueattn.torch._kernels import TRAINABLE, Tensors
from trueattn.torch._library import FirstOrder, Operator, mapped_first, needs_gradient
from trueattn.torch._runtime import is_plain

# Both operators' arguments start with the fields of Inputs and of Scalars.
_INPUTS = len(Inputs._fields)
_COMMON = _INPUTS + len(Scalars._fields)
_SLOPES = Inputs._fields.index("alibi_slopes")
_PARAMETERS = (
    "Tensor q, Tensor k, Tensor v, "
    + "".join(f"Tensor? {name}, " for name in Inputs._fields[3:])
    + "int flags, SymInt q_offset, SymInt window_left, SymInt window_right, "
    + "float scale, float softcap, float dropout"
)


def attend(inputs: Tensors, scalars: Scalars, lse: bool) -> Sequence[Tensor]:
    """The output, followed by the LSE if it is asked for, by the shortest route that is right."""
    if not is_plain(*inputs):
        return _forward_operator(*inputs, *scalars, False)
    if needs_gradient(*inputs):
        return _Attention.record(_forward_kernel, *inputs, *scalars, True)
    return _kernels.forward(inputs, scalars, lse, False)


def _split(arguments: tuple[Any, ...]) -> tuple[Tensors, Scalars]:
    return arguments[:_INPUTS], Scalars(*arguments[_INPUTS:_COMMON])


class _Attention(FirstOrder):
    @staticmethod
    def forward(ctx: Any, run: Operator, *arguments: Any) -> tuple[Tensor, ...]:
        out, lse, *saved = run(*arguments)
        ctx.save_for_backward(*arguments[:_INPUTS], out, *saved)
        ctx.scalars = arguments[_INPUTS:_COMMON]
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)
        return out, lse, *saved

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        if needed[_SLOPES]:
            raise NotImplementedError("alibi_slopes has no gradient; detach it, or train a bias")
        saved = ctx.saved_tensors
        out, row_stats, residue = (*saved[_INPUTS:], None)[:3]
        d_out = out.new_zeros(()).expand(out.shape) if gradients[0] is None else gradients[0]
        rows = (d_out, gradients[1], out, row_stats, residue)
        wanted = [needed[at] for at in TRAINABLE]
        direct = is_plain(d_out, gradients[1], *saved) and not torch.is_grad_enabled()
        run = _backward_kernel if direct else _backward_operator
        given = iter(run(*saved[:_INPUTS], *ctx.scalars, *rows, wanted))
        return None, *[next(given) if on else None for on in needed]


def _forward_kernel(*arguments: Any) -> list[Tensor]:
    return _kernels.forward(*_split(arguments), True, arguments[-1])


def _forward_fake(*arguments: Any) -> list[Tensor]:
    q, _, v = arguments[:3]
    # A compiled call is checked when it runs, where the compiler does not wrap the exception.
    if q.device.type == "meta":
        _kernels.check(*_split(arguments))
    return _kernels.new_outputs(q, v, True, arguments[-1])


def _forward_autograd(run: Operator, *arguments: Any) -> Sequence[Tensor]:
    # Only here is it known whether a backward pass may follow: vmap hides `requires_grad`.
    *common, saved = arguments
    outputs = _Attention.record(run, *common, saved or needs_gradient(*arguments[:_INPUTS]))
    return outputs if saved else outputs[:2]


def _map_inputs(size: int, dims: Any, inputs: Tensors, spread: Sequence[int]) -> list[Any]:
    """Makes the mapped axis one more batch axis.

    Inputs without it broadcast. Those at the places `spread` get it with stride 0, as a view.
    """
    batch_axes = inputs[0].ndim - (dims[0] is not None) - len(AXES.q)
    mapped = list(inputs)
    for at, (tensor, axes) in enumerate(zip(inputs, AXES, strict=True)):
        if dims[at] is not None or at in spread:
            mapped[at] = mapped_first(
                *_with_axis(size, tensor, dims[at]), batch_axes + len(axes or "")
            )
    return mapped


def _with_axis(size: int, tensor: Tensor, dim: int | None) -> tuple[Tensor, int]:
    return (tensor.expand(size, *tensor.shape), 0) if dim is None else (tensor, dim)


def _forward_vmap(size: int, dims: Any, *arguments: Any) -> Sequence[Tensor]:
    inputs, scalars = _split(arguments)
    # With the new axis in place, an input of the wrong rank could pass for a right one.
    _kernels.check(inputs, scalars, dims)
    return _forward_operator(*_map_inputs(size, dims, inputs, [0]), *arguments[_INPUTS:])


def _backward_kernel(*arguments: Any) -> list[Tensor]:
    return _kernels.backward(*_split(arguments), arguments[_COMMON:-1], arguments[-1])


def _backward_fake(*arguments: Any) -> list[Tensor]:
    return _kernels.new_gradients(arguments, arguments[-1])


def _backward_vmap(size: int, dims: Any, *arguments: Any) -> Sequence[Tensor]:
    inputs, scalars = _split(arguments)
    wanted = arguments[-1]
    # Each mapped element has its own gradients, even those of inputs that all share.
    places = [at for at, on in zip(TRAINABLE, wanted, strict=True) if on]
    rows = [
        None if tensor is None else mapped_first(*_with_axis(size, tensor, dim), 0)
        for tensor, dim in zip(arguments[_COMMON:-1], dims[_COMMON:-1], strict=True)
    ]
    mapped = _map_inputs(size, dims, inputs, [0, *places])
    gradients = _backward_operator(*mapped, *scalars, *rows, wanted)
    ranks = [inputs[at].ndim - (dims[at] is not None) for at in places]
    return [
        gradient.flatten(0, gradient.ndim - 1 - rank)
        for gradient, rank in zip(gradients, ranks, strict=True)
    ]


_forward_operator = _library.define(
    "attention",
    f"{_PARAMETERS}, bool save_for_backward",
    kernel=_forward_kernel,
    fake=_forward_fake,
    vmap=_forward_vmap,
    autograd=_forward_autograd,
)
_backward_operator = _library.define(
    "attention_backward",
    f"{_PARAMETERS}, Tensor d_out, Tensor? d_lse, Tensor out, Tensor row_stats, "
    "Tensor? out_residue, bool[] wanted",
    kernel=_backward_kernel,
    fake=_backward_fake,
    vmap=_backward_vmap,
    autograd=FirstOrder.record,
)
