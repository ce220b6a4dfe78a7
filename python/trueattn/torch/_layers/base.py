"""What all layers' operators share: the routes to a kernel, and the shape, autograd, vmap rules."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from trueattn._arguments import Layout
from trueattn.torch._conventions import score_dtype, without_autocast
from trueattn.torch._private import active_transforms, example_value, has_tangent, is_in_dual_level
from trueattn.torch._registration import OneLevel, Operator, Schema, define, needs_gradient
from trueattn.torch._runtime import (
    check_devices,
    context,
    is_checked_without_data,
    is_dtensor,
    is_on_tpu,
    is_plain,
    layout_of,
    profiled,
)

# A layer's named tuple: its tensors, of which only `input` is required, and then its options.
Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
# The fields of a layer's C struct, by name.
Fields = dict[str, Any]

_ROW_STATS = 4


class Cotangent(NamedTuple):
    """The arguments that the backward operator has after the layer's own."""

    d_result: Tensor
    # The forward pass's second output, if it has one.
    note: Tensor | None
    # For each trainable tensor, whether its gradient is.
    wanted: Sequence[bool]


class Sharding(NamedTuple):
    """How a call splits. Each list says which axis of the input each axis of a tensor follows.

    Axes that the input lacks are numbered after its own.
    """

    # The axes along which the parts do not depend on each other.
    independent: list[int]
    # For each of the layer's tensors.
    tensors: list[list[int]]
    # For each output; None for one that only the backward pass reads.
    outputs: list[list[int] | None]


class Layer(Generic[Arguments]):
    """Defines `torch.ops.trueattn.<name>` and `<name>_backward`.

    The outputs are the result, a note for the backward pass if there is one, and anything else.
    """

    name: ClassVar[str]
    native: ClassVar[Callable[..., None]]
    tensors: ClassVar[tuple[str, ...]] = ("input",)
    # The options' types in the operators' schemas.
    options: ClassVar[dict[str, str]]
    # The backward pass reads this many of the tensors. Only they can have a gradient.
    trainable: ClassVar[int] = 1
    # The user's names for the C fields that errors name.
    user_names: ClassVar[dict[str, str]] = {"x": "input"}

    def __init__(self, arguments: Callable[..., Arguments]) -> None:
        self.arguments = arguments
        optional = dict.fromkeys(self.tensors[1:], "Tensor?")
        parameters = {"input": "Tensor", **optional, **self.options}
        of_cotangent = {"d_result": "Tensor", "note": "Tensor?", "wanted": "bool[]"}
        self._forward_operator = define(
            self.name,
            Schema([arguments], parameters),
            kernel=self._forward_kernel,
            fake=self._forward_fake,
            vmap=self._forward_vmap,
            autograd=self._forward_autograd,
            formula=self._checked_formula,
        )
        self._backward_operator = define(
            f"{self.name}_backward",
            Schema([arguments, Cotangent], parameters | of_cotangent),
            kernel=self._backward_kernel,
            fake=self._backward_fake,
            vmap=self._backward_vmap,
            autograd=self._backward_autograd,
        )

    def new_outputs(self, call: Arguments) -> list[Tensor]:
        raise NotImplementedError

    def input_fields(self, call: Arguments) -> Fields:
        raise NotImplementedError

    def formula(self, call: Arguments) -> list[Tensor]:
        """The outputs by PyTorch's operators, for ONNX and for all derivatives but the first.

        A note may hold anything.
        """
        raise NotImplementedError

    def sharding(self, call: Arguments) -> Sharding:
        raise NotImplementedError

    def forward_fields(self, call: Arguments, outputs: Sequence[Tensor]) -> Fields:
        return {"y": outputs[0]}

    def backward_fields(self, cotangent: Cotangent, gradients: Sequence[Tensor | None]) -> Fields:
        return {"d_y": cotangent.d_result, "d_x": gradients[0]}

    def saves_result(self, call: Arguments) -> bool:
        """Whether the backward pass gets the result in place of the input."""
        return False

    def constants(self, call: Arguments) -> Sequence[Tensor | None]:
        """What the backward pass keeps for the formula, of the tensors that are not trainable."""
        return [None] * (len(self.tensors) - self.trainable)

    def with_leading_axis(self, call: Arguments) -> Arguments | None:
        """The call for tensors with one more axis in front; None if vmap has to loop."""
        return None

    def with_only_input_mapped(self, call: Arguments, wanted: Sequence[bool]) -> Arguments | None:
        """The same where the other tensors lack that axis, and these gradients are `wanted`."""
        return None

    def on_dtensors(self, call: Arguments) -> Sequence[Tensor]:
        from trueattn.torch._layers import dtensors

        return dtensors.run(self, call)

    def __call__(self, call: Arguments) -> Sequence[Tensor]:
        tensors = call[: len(self.tensors)]
        if not is_plain(*tensors):
            if any(is_dtensor(tensor) for tensor in tensors):
                return self.on_dtensors(call)
            if is_on_tpu(tensors[0]):
                raise NotImplementedError(
                    f"input is on a TPU; expected the CPU or CUDA for trueattn's {self.name}"
                )
            return self._forward_operator(call)
        kernel = profiled(self.name, self._forward_kernel, tensors)
        if needs_gradient(*tensors) and not torch.is_inference_mode_enabled():
            return _Recorded.apply((kernel, self, call), *tensors)  # type: ignore[no-any-return]
        return kernel(call)  # type: ignore[no-any-return]

    def gradients(self, call: Arguments, cotangent: Cotangent) -> Sequence[Tensor]:
        tensors = (*call[: len(self.tensors)], cotangent.d_result, cotangent.note)
        if is_plain(*tensors) and not torch.is_grad_enabled():
            kernel = profiled(f"{self.name}_backward", self._backward_kernel, tensors)
            return kernel(call, cotangent)  # type: ignore[no-any-return]
        if is_in_dual_level() or "Jvp" in active_transforms():
            return self.gradients_by_formula(call, cotangent.d_result, cotangent.wanted)
        return self._backward_operator(call, cotangent)

    def gradients_by_formula(
        self, call: Any, d_result: Tensor, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        leaves = {name: x for name, x, on in zip(self.tensors, call, wanted, strict=False) if on}
        with without_autocast(d_result):
            _, pull_back, *_ = torch.func.vjp(lambda x: self.formula(call._replace(**x))[0], leaves)
            return list(pull_back(d_result)[0].values())

    def _forward_autograd(self, run: Operator, call: Arguments) -> Sequence[Tensor]:
        tensors = call[: len(self.tensors)]
        if not has_tangent(*tensors):
            return _Recorded.apply((run, self, call), *tensors)  # type: ignore[no-any-return]
        # The kernel checks the call, and gives the other outputs.
        _, *others = run(
            self.arguments(
                *[x if x is None else x.detach() for x in tensors], *call[len(tensors) :]
            )
        )
        with without_autocast(tensors[0]):
            return [self.formula(call)[0], *others]

    def _backward_autograd(
        self, run: Operator, call: Arguments, cotangent: Cotangent
    ) -> Sequence[Tensor]:
        tensors = (cotangent.d_result, *call[: len(self.tensors)])
        return _RecordedBackward.apply((run, self, call, cotangent), *tensors)  # type: ignore[no-any-return]

    def _forward_kernel(self, call: Arguments) -> list[Tensor]:
        outputs = self.new_outputs(call)
        fields = self.input_fields(call) | self.forward_fields(call, outputs)
        self._run(fields, backward=False, where=context(outputs[0]))
        return outputs

    def _backward_kernel(self, call: Arguments, cotangent: Cotangent) -> list[Tensor]:
        gradients = _new_gradients(call, cotangent)
        fields = self.input_fields(call) | self.backward_fields(cotangent, gradients)
        self._run(fields, backward=True, where=context(cotangent.d_result))
        return [gradient for gradient in gradients if gradient is not None]

    def _forward_fake(self, call: Arguments) -> list[Tensor]:
        outputs = self.new_outputs(call)
        if is_checked_without_data(call):
            self._check(call, self.forward_fields(call, outputs))
        return outputs

    def _backward_fake(self, call: Arguments, cotangent: Cotangent) -> list[Tensor]:
        gradients = _new_gradients(call, cotangent)
        if is_checked_without_data((*call, *cotangent)):
            self._check(call, self.backward_fields(cotangent, gradients), cotangent)
        return [gradient for gradient in gradients if gradient is not None]

    def _checked_formula(self, call: Arguments) -> list[Tensor]:
        self._check(call, self.forward_fields(call, self.new_outputs(call)))
        return self.formula(call)

    def _check(self, call: Arguments, results: Fields, cotangent: Cotangent | None = None) -> None:
        """Validates a pass without reading any data."""
        tensors = [*zip(self.tensors, call, strict=False)]
        if cotangent is not None:
            tensors += [("d_result", cotangent.d_result), ("note", cotangent.note)]
        check_devices(tensors)
        fields = {name: _described(x) for name, x in (self.input_fields(call) | results).items()}
        sizes = [x.shape if isinstance(x, Layout) else x for x in fields.values()]
        if not any(isinstance(items, list) and None in items for items in sizes):
            self._run(fields, backward=cotangent is not None, where=None)

    def _run(self, fields: Fields, *, backward: bool, where: Any) -> None:
        try:
            self.native(backward, where, **fields)
        except (TypeError, ValueError) as error:
            message = re.sub(r"\w+", lambda word: self.user_names.get(word[0], word[0]), str(error))
            raise type(error)(message) from None

    def _forward_vmap(self, size: int, dims: Any, call: Arguments) -> Sequence[Tensor]:
        return self._map(self._forward_operator, size, dims, call)

    def _backward_vmap(
        self, size: int, dims: Any, call: Arguments, cotangent: Cotangent
    ) -> Sequence[Tensor]:
        return self._map(self._backward_operator, size, dims, call, cotangent)

    def _map(self, operator: Operator, size: int, dims: Any, *groups: Any) -> Sequence[Tensor]:
        call, *others = [_mapped_in_front(size, *pair) for pair in zip(groups, dims, strict=True)]
        whole = self.with_leading_axis(call)
        if whole is None and all(dim is None for dim in dims[0][1 : len(self.tensors)]):
            wanted = others[0].wanted if others else ()
            whole = self.with_only_input_mapped(groups[0]._replace(input=call.input), wanted)
        return _loop(operator, size, [call, *others]) if whole is None else operator(whole, *others)


def selected_axes(tensor: Tensor, axes: int) -> list[int]:
    return [axis for axis in range(tensor.ndim) if axes >> axis & 1]


def row_axes(tensor: Tensor, axes: int) -> list[int]:
    return [axis for axis in range(tensor.ndim) if not axes >> axis & 1]


def new_row_stats(tensor: Tensor, axes: int) -> Tensor:
    rows = [tensor.shape[axis] for axis in row_axes(tensor, axes)]
    return tensor.new_empty((*rows, _ROW_STATS), dtype=score_dtype(tensor))


def _new_gradients(call: Sequence[Any], cotangent: Cotangent) -> list[Tensor | None]:
    pairs = zip(call, cotangent.wanted, strict=False)
    return [torch.empty_like(tensor) if wanted else None for tensor, wanted in pairs]


def _described(field: Any) -> Any:
    if isinstance(field, Tensor):
        return layout_of(field)
    return [example_value(item) for item in field] if isinstance(field, (list, tuple)) else field


def _mapped_in_front(size: int, group: Any, dims: Any) -> Any:
    def in_front(argument: Any, dim: int | None) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        return argument.expand(size, *argument.shape) if dim is None else argument.movedim(dim, 0)

    return group._make(map(in_front, group, dims))


def _loop(operator: Operator, size: int, groups: Sequence[Any]) -> list[Tensor]:
    def on(pick: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
        return operator(
            *[
                group._make(pick(x) if isinstance(x, Tensor) else x for x in group)
                for group in groups
            ]
        )

    if size == 0:
        # One call on zeros gives the shapes and the errors, and ties the results into autograd.
        return [result[None][:0] for result in on(lambda x: x.sum(0, dtype=x.dtype))]
    calls = [on(lambda x, index=index: x[index]) for index in range(size)]  # type: ignore[misc]
    return [torch.stack(results) for results in zip(*calls, strict=True)]


class _Recorded(OneLevel):
    @staticmethod
    def forward(ctx: Any, job: Any, *tensors: Any) -> tuple[Tensor, ...]:
        run, layer, call = job
        result, *others = run(call)
        input, *parameters = tensors[: layer.trainable]
        note = others[0] if others else None
        ctx.save_for_backward(
            result if layer.saves_result(call) else input, *parameters, *layer.constants(call), note
        )
        ctx.layer, ctx.options = layer, call[len(tensors) :]
        ctx.mark_non_differentiable(*others)
        ctx.set_materialize_grads(False)
        return result, *others

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        layer, (d_result, *_), (_, *needed) = ctx.layer, cotangents, ctx.needs_input_grad
        if d_result is None:
            return (None,) * len(ctx.needs_input_grad)
        wanted, refused = needed[: layer.trainable], needed[layer.trainable :]
        if any(refused):
            name = layer.tensors[layer.trainable + refused.index(True)]
            raise NotImplementedError(f"{name} has no gradient; detach it")
        *tensors, note = ctx.saved_tensors
        call = layer.arguments(*tensors, *ctx.options)
        given = iter(layer.gradients(call, Cotangent(d_result, note, wanted)))
        return None, *[next(given) if on else None for on in needed]


class _RecordedBackward(OneLevel):
    """The first derivatives by the kernel, and theirs by the formula."""

    @staticmethod
    def forward(ctx: Any, job: Any, *tensors: Any) -> tuple[Tensor, ...]:
        run, ctx.layer, call, cotangent = job
        ctx.options, ctx.wanted = call[len(tensors) - 1 :], cotangent.wanted
        ctx.save_for_backward(*tensors)
        return tuple(run(call, cotangent))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        tensors, (_, *needed) = ctx.saved_tensors, ctx.needs_input_grad

        def gradients(moving: dict[int, Tensor]) -> tuple[Tensor, ...]:
            d_result, *own = [moving.get(at, x) for at, x in enumerate(tensors)]
            call = ctx.layer.arguments(*own, *ctx.options)
            return tuple(ctx.layer.gradients_by_formula(call, d_result, ctx.wanted))

        _, pull_back, *_ = torch.func.vjp(
            gradients, {at: x for at, x in enumerate(tensors) if needed[at]}
        )
        return None, *map(pull_back(cotangents)[0].get, range(len(tensors)))
