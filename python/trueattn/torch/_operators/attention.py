"""Attention as PyTorch operators, with their derivative, shape and vmap rules."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn._arguments import ROW_INVARIANT
from trueattn._operands import (
    GRADIENTS,
    INPUTS,
    REFUSED,
    REQUIRED,
    TRAINED,
    Inputs,
    Outputs,
    Scalars,
    axes_of,
    form_of_inputs,
    primal,
    refuse_gradients,
)
from trueattn.torch import _shortcut
from trueattn.torch._functions.tracing import entry_numbers
from trueattn.torch._operators import fallback_gradients, flops, formula, kernels, schemas
from trueattn.torch._operators.inputs import refuse_dtensors
from trueattn.torch._operators.kernels import Rows
from trueattn.torch._registration import FirstOrder, Operator, define, mapped_first, needs_gradient
from trueattn.torch._runtime import (
    check_devices,
    is_checked_without_data,
    is_plain,
    profiled,
    snapshot,
)

# The forward operator returns these after the output and the LSE.
_ONLY_SAVED = ("row_stats", "out_residue")
_pick_floats = operator.attrgetter(*TRAINED, *REFUSED)
_pick_optional = operator.attrgetter(*[name for name in INPUTS if name not in REQUIRED])
_TRAINED_AT = [Inputs._fields.index(name) for name in TRAINED]
_NO_GRADIENTS = (None,) * len(REFUSED)


class NoSettings(NamedTuple):
    pass


class Operators:
    """A forward and a backward operator, for one way of computing attention.

    That way's own parameters are the fields of the named tuple `settings`. The three functions are
    like their namesakes in `kernels`, with those added last. `formula` takes the forward operator's
    arguments, and is what ONNX gets in its place.
    """

    def __init__(
        self,
        name: str,
        settings: Any,
        settings_types: Mapping[str, str],
        check: Callable[..., None],
        forward: Callable[..., Outputs[Any]],
        backward: Callable[..., dict[str, Tensor]],
        formula: Operator | None = None,
    ) -> None:
        self._check, self._forward, self.run_backward = check, forward, backward
        self.backward_name = f"{name}_backward"
        self.forward = define(
            name,
            schemas.forward(settings, settings_types),
            kernel=self._forward_kernel,
            fake=self._forward_fake,
            vmap=self._forward_vmap,
            autograd=self._forward_autograd,
            formula=formula,
        )
        self.backward = define(
            self.backward_name,
            schemas.backward(settings, settings_types),
            kernel=self._backward_kernel,
            fake=_backward_fake,
            vmap=self._backward_vmap,
            autograd="refuse",
        )

    def _forward_kernel(
        self, inputs: Inputs[Any], scalars: Scalars, settings: Any, saved: bool
    ) -> list[Tensor]:
        return _to_list(self._forward(inputs, scalars, True, saved, *settings))

    def _forward_fake(
        self, inputs: Inputs[Any], scalars: Scalars, settings: Any, saved: bool
    ) -> list[Tensor]:
        if is_checked_without_data(inputs):
            self._check(inputs, scalars, None, *settings)
        return _to_list(kernels.new_outputs(inputs.q, inputs.v, True, saved))

    def _forward_autograd(
        self, run: Operator, inputs: Inputs[Any], scalars: Scalars, settings: Any, asked: bool
    ) -> Sequence[Tensor]:
        floats = _pick_floats(inputs)
        # Only here is it known whether a backward pass may follow: vmap hides `requires_grad`.
        saved = asked or needs_gradient(*floats)
        only_saved: list[Tensor] = []

        def compute() -> Outputs[Any]:
            out, lse, *others = run(inputs, scalars, settings, saved)
            only_saved.extend(others)
            return Outputs(out, lse=lse, **dict(zip(_ONLY_SAVED, others, strict=False)))

        out, lse = _Attention.apply((compute, self, inputs, scalars, settings), *floats)
        return [out, lse, *only_saved] if asked else [out, lse]

    def _forward_vmap(
        self,
        size: int,
        dims: Any,
        inputs: Inputs[Any],
        scalars: Scalars,
        settings: Any,
        saved: bool,
    ) -> Sequence[Tensor]:
        input_dims, *_ = dims
        # With the new axis in place, an input of the wrong rank could pass for a right one.
        self._check(inputs, scalars, input_dims, *settings)
        inputs = _numbered(inputs, scalars, input_dims)
        return self.forward(_map_inputs(size, input_dims, inputs, ["q"]), scalars, settings, saved)

    def _backward_kernel(
        self,
        inputs: Inputs[Any],
        scalars: Scalars,
        settings: Any,
        rows: Rows,
        wanted: Sequence[bool],
    ) -> list[Tensor]:
        return list(self.run_backward(inputs, scalars, rows, _names(wanted), *settings).values())

    def _backward_vmap(
        self,
        size: int,
        dims: Any,
        inputs: Inputs[Any],
        scalars: Scalars,
        settings: Any,
        rows: Rows,
        wanted: Sequence[bool],
    ) -> Sequence[Tensor]:
        input_dims, _, _, row_dims, _ = dims
        # Each mapped element has its own gradients, even those of inputs that all share.
        trained = [primal(name) for name in _names(wanted)]
        mapped = _map_inputs(
            size, input_dims, _numbered(inputs, scalars, input_dims), ["q", *trained]
        )
        rows = Rows._make(
            None if tensor is None else _spread(size, tensor, dim, 0)
            for tensor, dim in zip(rows, row_dims, strict=True)
        )
        gradients = self.backward(mapped, scalars, settings, rows, wanted)
        ranks = [getattr(inputs, x).ndim - (getattr(input_dims, x) is not None) for x in trained]
        return [
            gradient.flatten(0, gradient.ndim - 1 - rank)
            for gradient, rank in zip(gradients, ranks, strict=True)
        ]


class _Attention(FirstOrder):
    """Autograd spends host time on each argument, so only the float inputs are separate ones."""

    @staticmethod
    def forward(ctx: Any, call: Any, *floats: Any) -> Any:
        compute, ctx.operators, inputs, ctx.scalars, ctx.settings = call
        outputs = compute()
        for tensor in _pick_optional(inputs):
            if tensor is not None and tensor.is_inference():
                inputs = Inputs._make(map(_savable, INPUTS, inputs))
                break
        ctx.save_for_backward(*inputs, outputs.out, outputs.row_stats, outputs.out_residue)
        ctx.set_materialize_grads(False)
        return (outputs.out,) if outputs.lse is None else (outputs.out, outputs.lse)

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any = None) -> tuple[Tensor | None, ...]:
        _, *needed = ctx.needs_input_grad
        tensors, wanted = ctx.saved_tensors, needed[: len(TRAINED)]
        if not (
            torch.compiler.is_compiling()
            or ctx.operators is not _ONE_DEVICE
            or any(needed[len(TRAINED) :])
        ):
            trained = [
                tensors[at] if on else None for at, on in zip(_TRAINED_AT, wanted, strict=True)
            ]
            results = _shortcut.differentiate(tensors, ctx.scalars, (d_out, d_lse), trained)
            if results is not None:
                return None, *results, *_NO_GRADIENTS
        *saved, out, row_stats, residue = tensors
        inputs: Inputs[Any] = Inputs._make(saved)
        refuse_gradients(itertools.compress(TRAINED + REFUSED, needed), form_of_inputs(inputs))
        if d_out is None:
            d_out = out.new_zeros(()).expand(out.shape)
        operators, scalars, settings = ctx.operators, ctx.scalars, ctx.settings
        rows = Rows(d_out, d_lse, out, row_stats, residue)
        if is_plain(*rows, *inputs) and not torch.is_grad_enabled():
            kernel = profiled(operators.backward_name, operators.run_backward, inputs)
            gradients = kernel(inputs, scalars, rows, _names(wanted), *settings).values()
        elif hasattr(ctx, "notify_of_fallback") and fallback_gradients.are_needed(d_out):
            run = functools.partial(operators.backward, inputs, scalars, settings, rows, wanted)
            backward = fallback_gradients.Backward(
                scalars, _names(wanted), run, ctx.notify_of_fallback
            )
            gradients = fallback_gradients.gradients(backward, d_out, inputs)
        else:
            gradients = operators.backward(inputs, scalars, settings, rows, wanted)
        given = iter(gradients)
        return None, *[next(given) if on else None for on in needed]


def _names(wanted: Sequence[bool]) -> list[str]:
    return list(itertools.compress(GRADIENTS, wanted))


def _savable(name: str, tensor: Tensor | None) -> Tensor | None:
    """Autograd saves nothing that was made in inference mode, as a cached mask may have been."""
    if tensor is None or name in REQUIRED or tensor.requires_grad or not tensor.is_inference():
        return tensor
    return snapshot(name, tensor)


def allow_fallback_gradients(out: Tensor, notify: fallback_gradients.Notify) -> None:
    """Lets the eager call that gave `out`, and no LSE, turn to `fallback_gradients`."""
    node: Any = out.grad_fn
    if getattr(node, "operators", None) is _ONE_DEVICE:
        node.notify_of_fallback = notify


def _backward_fake(
    inputs: Inputs[Any], scalars: Scalars, settings: Any, rows: Rows, wanted: Sequence[bool]
) -> list[Tensor]:
    if is_checked_without_data((*inputs, *rows)):
        check_devices((inputs._asdict() | rows._asdict()).items())
    return list(kernels.new_gradients(inputs, _names(wanted)).values())


def _forward_formula(inputs: Inputs[Any], scalars: Scalars, *_: Any) -> list[Tensor]:
    kernels.check(inputs, scalars)
    if scalars.dropout:
        raise NotImplementedError(
            f"dropout is {scalars.dropout}; expected 0 in an export to ONNX, as after model.eval()"
        )
    if scalars.expressions:
        raise NotImplementedError(
            "score_mod or mask_mod is given; expected none in an export to ONNX"
        )
    if scalars.flags & ROW_INVARIANT:
        raise NotImplementedError("row_invariant is True; expected False in an export to ONNX")
    return list(formula.attention(inputs, scalars, fuse=True))


def _to_list(outputs: Outputs[Any]) -> list[Tensor]:
    """What the forward operator returns."""
    tensors = [getattr(outputs, name) for name in ("out", "lse", *_ONLY_SAVED)]
    return [tensor for tensor in tensors if tensor is not None]


def _numbered(inputs: Inputs[Any], scalars: Scalars, dims: Inputs[Any]) -> Inputs[Any]:
    """A function's `b` does not count the mapped axis."""
    if not scalars.expressions or inputs.entry_numbers is not None:
        return inputs

    def shape(name: str) -> list[int]:
        sizes = enumerate(getattr(inputs, name).shape)
        return [size for dim, size in sizes if dim != getattr(dims, name)]

    sequences = [] if inputs.q_starts is None else [shape("q_starts")[-1] - 1]
    numbers = entry_numbers(shape("q")[:-3] + sequences, inputs.q.device)
    return inputs._replace(entry_numbers=numbers)


def _map_inputs(
    size: int, dims: Inputs[Any], inputs: Inputs[Any], spread: Collection[str]
) -> Inputs[Any]:
    """Makes the mapped axis one more batch axis. Inputs without it broadcast, but for `spread`."""
    batch_axes = inputs.q.ndim - (dims.q is not None) - len(axes_of("q"))
    return Inputs._make(
        _spread(size, tensor, dim, batch_axes + len(axes_of(name, form_of_inputs(inputs))))
        if dim is not None or name in spread
        else tensor
        for name, tensor, dim in zip(INPUTS, inputs, dims, strict=True)
    )


def _spread(size: int, tensor: Any, dim: int | None, rank: int) -> Tensor:
    """Like `mapped_first`. A tensor that is not mapped gets the axis with stride 0, at no cost."""
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    return mapped_first(tensor, dim, rank)


_ONE_DEVICE = Operators(
    "attention", NoSettings, {}, kernels.check, kernels.forward, kernels.backward, _forward_formula
)
flops.count_attention(schemas.forward(NoSettings, {}).names, schemas.backward(NoSettings, {}).names)


def record(inputs: Inputs[Any], scalars: Sequence[Any], *outputs: Any) -> Tensor:
    """Ties what the shortcut has computed into autograd."""
    if torch.is_inference_mode_enabled():
        return outputs[0]  # type: ignore[no-any-return]
    call = (functools.partial(Outputs, *outputs), _ONE_DEVICE, inputs, Scalars._make(scalars), ())
    return _Attention.apply(call, *_pick_floats(inputs))[0]  # type: ignore[no-any-return]


def attend_locally(inputs: Inputs[Any], scalars: Scalars, lse: bool) -> Sequence[Tensor]:
    """The output, followed by the LSE if it is asked for, by the shortest route that is right."""
    if not is_plain(*inputs):
        refuse_dtensors(inputs)
        return _ONE_DEVICE.forward(inputs, scalars, (), False)
    floats, kernel = _pick_floats(inputs), profiled("attention", kernels.forward, inputs)
    if needs_gradient(*floats) and not torch.is_inference_mode_enabled():
        compute = functools.partial(kernel, inputs, scalars, lse, True)
        return _Attention.apply((compute, _ONE_DEVICE, inputs, scalars, ()), *floats)  # type: ignore[no-any-return]
    outputs = kernel(inputs, scalars, lse, False)
    return outputs.out, outputs.lse
