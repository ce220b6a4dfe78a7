"""Attention as PyTorch operators, with their derivative, shape and vmap rules."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trueattn._arguments import AXES, Inputs, Scalars
from trueattn.torch import _registration
from trueattn.torch._operators import fallback_gradients, flops, kernels
from trueattn.torch._operators import formula as _formula
from trueattn.torch._operators.inputs import refuse_dtensors
from trueattn.torch._operators.kernels import TRAINABLE, Tensors
from trueattn.torch._registration import FirstOrder, Operator, mapped_first, needs_gradient
from trueattn.torch._runtime import (
    check_devices,
    is_checked_without_data,
    is_plain,
    profiled,
    snapshot,
)

_INPUTS = len(Inputs._fields)
_COMMON = _INPUTS + len(Scalars._fields)
_pick_floats = operator.itemgetter(*TRAINABLE, Inputs._fields.index("alibi_slopes"))
_COMMON_PARAMETERS = (
    *[f"Tensor {name}" for name in Inputs._fields[:3]],
    *[f"Tensor? {name}" for name in Inputs._fields[3:]],
    "int flags, SymInt q_offset, SymInt window_left, SymInt window_right",
    "float scale, float softcap, float dropout",
)
_ROW_PARAMETERS = (
    "Tensor d_out",
    "Tensor? d_lse",
    "Tensor out",
    "Tensor row_stats",
    "Tensor? out_residue",
)
# Where those stand among the backward operator's arguments.
_ROWS = slice(-1 - len(_ROW_PARAMETERS), -1)


class Operators:
    """A forward and a backward operator, for one way of computing attention.

    The arguments of both start with the fields of `Inputs`, those of `Scalars`, and `settings`.
    The three functions are like their namesakes in `kernels`, with the settings added last.
    `formula` takes the forward operator's arguments, and is what ONNX gets in its place.
    """

    def __init__(
        self,
        name: str,
        settings: Sequence[str],
        check: Callable[..., None],
        forward: Callable[..., Tensors],
        backward: Callable[..., list[Tensor]],
        formula: Operator | None = None,
    ) -> None:
        self._check, self._forward, self._backward = check, forward, backward
        self.backward_name = f"{name}_backward"
        common = ", ".join([*_COMMON_PARAMETERS, *settings])
        self.forward = _registration.define(
            name,
            f"{common}, bool save_for_backward",
            kernel=self._forward_kernel,
            fake=self._forward_fake,
            vmap=self._forward_vmap,
            autograd=self._forward_autograd,
            formula=formula,
        )
        self.backward = _registration.define(
            self.backward_name,
            f"{common}, {', '.join(_ROW_PARAMETERS)}, bool[] wanted",
            kernel=self.backward_kernel,
            fake=_backward_fake,
            vmap=self._backward_vmap,
            autograd=FirstOrder.record,
        )

    def _forward_kernel(self, *arguments: Any) -> list[Tensor]:
        settings = arguments[_COMMON:-1]
        return _to_list(self._forward(*_split(arguments), True, arguments[-1], *settings))

    def backward_kernel(self, *arguments: Any) -> list[Tensor]:
        settings = arguments[_COMMON : _ROWS.start]
        return self._backward(*_split(arguments), arguments[_ROWS], arguments[-1], *settings)

    def _forward_fake(self, *arguments: Any) -> list[Tensor]:
        q, _, v = arguments[:3]
        if is_checked_without_data(arguments):
            self._check(*_split(arguments), (), *arguments[_COMMON:-1])
        return _to_list(kernels.new_outputs(q, v, True, arguments[-1]))

    def _forward_autograd(self, run: Operator, *arguments: Any) -> Sequence[Tensor]:
        inputs, settings, asked = arguments[:_INPUTS], arguments[_INPUTS:-1], arguments[-1]
        floats = _pick_floats(inputs)
        # Only here is it known whether a backward pass may follow: vmap hides `requires_grad`.
        saved = asked or needs_gradient(*floats)
        results: list[Tensor] = []

        def compute() -> Tensors:
            results.extend(run(*inputs, *settings, saved))
            out, lse, row_stats, residue = (*results, None, None)[:4]
            return out, residue, lse, row_stats

        out, lse = _Attention.apply((compute, self, inputs, settings), *floats)
        return [out, lse, *results[2:]] if asked else [out, lse]

    def _forward_vmap(self, size: int, dims: Any, *arguments: Any) -> Sequence[Tensor]:
        inputs, scalars = _split(arguments)
        # With the new axis in place, an input of the wrong rank could pass for a right one.
        self._check(inputs, scalars, dims, *arguments[_COMMON:-1])
        return self.forward(*_map_inputs(size, dims, inputs, [0]), *arguments[_INPUTS:])

    def _backward_vmap(self, size: int, dims: Any, *arguments: Any) -> Sequence[Tensor]:
        # Each mapped element has its own gradients, even those of inputs that all share.
        places = [at for at, wanted in zip(TRAINABLE, arguments[-1], strict=True) if wanted]
        inputs = _map_inputs(size, dims, arguments[:_INPUTS], [0, *places])
        rows = [
            None if tensor is None else _spread(size, tensor, dim, 0)
            for tensor, dim in zip(arguments[_ROWS], dims[_ROWS], strict=True)
        ]
        gradients = self.backward(*inputs, *arguments[_INPUTS : _ROWS.start], *rows, arguments[-1])
        ranks = [arguments[at].ndim - (dims[at] is not None) for at in places]
        return [
            gradient.flatten(0, gradient.ndim - 1 - rank)
            for gradient, rank in zip(gradients, ranks, strict=True)
        ]


class _Attention(FirstOrder):
    """Takes only the float inputs as arguments of its own, since each costs host time."""

    @staticmethod
    def forward(ctx: Any, call: Any, *floats: Any) -> Any:
        compute, ctx.operators, inputs, ctx.settings = call
        out, residue, lse, row_stats = compute()
        for tensor in inputs[3:]:
            if tensor is not None and tensor.is_inference():
                inputs = (*inputs[:3], *map(_savable, Inputs._fields[3:], inputs[3:]))
                break
        ctx.save_for_backward(*inputs, out, row_stats, residue)
        ctx.set_materialize_grads(False)
        return (out,) if lse is None else (out, lse)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        _, *wanted, by_slopes = ctx.needs_input_grad
        if by_slopes:
            raise NotImplementedError("alibi_slopes has no gradient; detach it, or train a bias")
        *inputs, out, row_stats, residue = ctx.saved_tensors
        d_out, d_lse = (*cotangents, None)[:2]
        if d_out is None:
            d_out = out.new_zeros(()).expand(out.shape)
        rows = (d_out, d_lse, out, row_stats, residue)
        arguments = (*inputs, *ctx.settings, *rows, wanted)
        if is_plain(*rows, *inputs) and not torch.is_grad_enabled():
            kernel = profiled(ctx.operators.backward_name, ctx.operators.backward_kernel, inputs)
            gradients = kernel(*arguments)
        elif hasattr(ctx, "notify_of_fallback") and fallback_gradients.are_needed(d_out):
            run = functools.partial(ctx.operators.backward, *arguments)
            backward = fallback_gradients.Backward(
                Scalars(*ctx.settings), wanted, run, ctx.notify_of_fallback
            )
            gradients = fallback_gradients.gradients(backward, d_out, tuple(inputs))
        else:
            gradients = ctx.operators.backward(*arguments)
        given = iter(gradients)
        return None, *[next(given) if on else None for on in wanted], None


def _savable(name: str, tensor: Tensor | None) -> Tensor | None:
    """Autograd saves nothing that was made in inference mode, as a cached mask may have been."""
    if tensor is None or tensor.requires_grad or not tensor.is_inference():
        return tensor
    return snapshot(name, tensor)


def allow_fallback_gradients(out: Tensor, notify: fallback_gradients.Notify) -> None:
    """Lets the eager call that gave `out`, and no LSE, turn to `fallback_gradients`."""
    node: Any = out.grad_fn
    if getattr(node, "operators", None) is _ONE_DEVICE:
        node.notify_of_fallback = notify


def _backward_fake(*arguments: Any) -> list[Tensor]:
    *_, wanted = arguments
    if is_checked_without_data(arguments):
        names = (*Inputs._fields, *[parameter.split()[1] for parameter in _ROW_PARAMETERS])
        check_devices(zip(names, (*arguments[:_INPUTS], *arguments[_ROWS]), strict=True))
    return kernels.new_gradients(arguments, wanted)


def _forward_formula(*arguments: Any) -> list[Tensor]:
    inputs, scalars = _split(arguments)
    kernels.check(inputs, scalars, ())
    if scalars.dropout:
        raise NotImplementedError(
            f"dropout is {scalars.dropout}; expected 0 in an export to ONNX, as after model.eval()"
        )
    return list(_formula.attention(Inputs(*inputs), scalars, fuse=True))


def _to_list(outputs: Tensors) -> list[Tensor]:
    """What the forward operator returns: the output and the LSE, then any that are only saved."""
    out, residue, lse, row_stats = outputs
    return [tensor for tensor in (out, lse, row_stats, residue) if tensor is not None]


def _split(arguments: tuple[Any, ...]) -> tuple[Tensors, Scalars]:
    return arguments[:_INPUTS], Scalars(*arguments[_INPUTS:_COMMON])


def _map_inputs(size: int, dims: Any, inputs: Tensors, spread: Sequence[int]) -> list[Any]:
    """Makes the mapped axis one more batch axis.

    Inputs without it broadcast, but for those at the places `spread`.
    """
    batch_axes = inputs[0].ndim - (dims[0] is not None) - len(AXES.q)
    mapped = list(inputs)
    for at, axes in enumerate(AXES):
        if dims[at] is not None or at in spread:
            mapped[at] = _spread(size, inputs[at], dims[at], batch_axes + len(axes or ""))
    return mapped


def _spread(size: int, tensor: Tensor, dim: int | None, rank: int) -> Tensor:
    """Like `mapped_first`. A tensor that is not mapped gets the axis with stride 0, at no cost."""
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    return mapped_first(tensor, dim, rank)


_ONE_DEVICE = Operators(
    "attention", (), kernels.check, kernels.forward, kernels.backward, _forward_formula
)
flops.count("attention")


def attend(inputs: Tensors, scalars: Scalars, lse: bool) -> Sequence[Tensor]:
    """The output, followed by the LSE if it is asked for, by the shortest route that is right."""
    if not is_plain(*inputs):
        refuse_dtensors(inputs)
        return _ONE_DEVICE.forward(*inputs, *scalars, False)
    floats, kernel = _pick_floats(inputs), profiled("attention", kernels.forward, inputs)
    if needs_gradient(*floats) and not torch.is_inference_mode_enabled():
        compute = functools.partial(kernel, inputs, scalars, lse, True)
        return _Attention.apply((compute, _ONE_DEVICE, inputs, scalars), *floats)  # type: ignore[no-any-return]
    out, _, log_sums, _ = kernel(inputs, scalars, lse, False)
    return out, log_sums
