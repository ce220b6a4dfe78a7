"""Attention as PyTorch operators, with their shape and vmap rules."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn._arguments import ROW_INVARIANT
from trueattn._operands import Inputs, Outputs, Scalars, primal
from trueattn.torch import _private
from trueattn.torch._operators import batching, derivatives, flops, formula, kernels, schemas
from trueattn.torch._operators.derivatives import Forward, pick_floats
from trueattn.torch._operators.inputs import refuse_dtensors
from trueattn.torch._operators.kernels import Rows, gradient_names
from trueattn.torch._registration import Operator, define, needs_gradient, refusing
from trueattn.torch._runtime import check_devices, is_checked_without_data, is_plain, profiled

# The forward operator returns these after the output and the LSE.
_ONLY_SAVED = ("row_stats", "out_residue")


class NoSettings(NamedTuple):
    pass


class Operators:
    """A forward and a backward operator, for one way of computing attention.

    That way's own parameters are the fields of the named tuple `settings`. The three functions are
    like their namesakes in `kernels`, with those added last. `formula` takes the forward operator's
    arguments, and is what ONNX gets in its place. With a `refusal`, forward mode and second
    derivatives raise it.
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
        refusal: str | None = None,
    ) -> None:
        self.refusal = refusal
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
            autograd=self._backward_autograd if refusal is None else refusing(refusal),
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
        floats = pick_floats(inputs)
        # Only here is it known whether a backward pass may follow: vmap hides `requires_grad`.
        saved = asked or needs_gradient(*floats) or _private.has_tangent(*floats)
        only_saved: list[Tensor] = []

        def compute() -> Outputs[Any]:
            out, lse, *others = run(inputs, scalars, settings, saved)
            only_saved.extend(others)
            return Outputs(out, lse=lse, **dict(zip(_ONLY_SAVED, others, strict=False)))

        out, lse = Forward.apply((compute, self, inputs, scalars, settings), *floats)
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
        return self.forward(
            batching.Mapping(size, input_dims, inputs, scalars).inputs, scalars, settings, saved
        )

    def _backward_autograd(
        self,
        run: Operator,
        inputs: Inputs[Any],
        scalars: Scalars,
        settings: Any,
        rows: Rows,
        wanted: Sequence[bool],
    ) -> Sequence[Tensor]:
        compute = functools.partial(run, inputs, scalars, settings, rows, wanted)
        return derivatives.record_backward(compute, inputs, scalars, rows, wanted)

    def _backward_kernel(
        self,
        inputs: Inputs[Any],
        scalars: Scalars,
        settings: Any,
        rows: Rows,
        wanted: Sequence[bool],
    ) -> list[Tensor]:
        return list(
            self.run_backward(inputs, scalars, rows, gradient_names(wanted), *settings).values()
        )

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
        names = gradient_names(wanted)
        mapping = batching.Mapping(size, input_dims, inputs, scalars, [*map(primal, names)])
        gradients = self.backward(
            mapping.inputs, scalars, settings, mapping.of(rows, row_dims), wanted
        )
        return mapping.gradients(names, gradients)


def _backward_fake(
    inputs: Inputs[Any], scalars: Scalars, settings: Any, rows: Rows, wanted: Sequence[bool]
) -> list[Tensor]:
    if is_checked_without_data((*inputs, *rows)):
        check_devices((inputs._asdict() | rows._asdict()).items())
    return list(kernels.new_gradients(inputs, gradient_names(wanted)).values())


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


ONE_DEVICE = Operators(
    "attention", NoSettings, {}, kernels.check, kernels.forward, kernels.backward, _forward_formula
)
flops.count_attention(schemas.forward(NoSettings, {}).names, schemas.backward(NoSettings, {}).names)


def record(inputs: Inputs[Any], scalars: Sequence[Any], *outputs: Any) -> Tensor:
    """Ties what the shortcut has computed into autograd."""
    if torch.is_inference_mode_enabled():
        return outputs[0]  # type: ignore[no-any-return]
    call = (functools.partial(Outputs, *outputs), ONE_DEVICE, inputs, Scalars._make(scalars), ())
    return Forward.apply(call, *pick_floats(inputs))[0]  # type: ignore[no-any-return]


def attend_locally(inputs: Inputs[Any], scalars: Scalars, lse: bool) -> Sequence[Tensor]:
    """The output, followed by the LSE if it is asked for, by the shortest route that is right."""
    if not is_plain(*inputs):
        refuse_dtensors(inputs)
        return ONE_DEVICE.forward(inputs, scalars, (), False)
    floats, kernel = pick_floats(inputs), profiled("attention", kernels.forward, inputs)
    if needs_gradient(*floats) and not torch.is_inference_mode_enabled():
        compute = functools.partial(kernel, inputs, scalars, lse, True)
        return Forward.apply((compute, ONE_DEVICE, inputs, scalars, ()), *floats)  # type: ignore[no-any-return]
    outputs = kernel(inputs, scalars, lse, False)
    return outputs.out, outputs.lse
