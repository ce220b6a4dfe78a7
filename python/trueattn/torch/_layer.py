"""What all layers' operators share: the two routes to a kernel, and autograd and vmap rules."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from trueattn.torch import _library
from trueattn.torch._library import FirstOrder, Operator, needs_gradient
from trueattn.torch._runtime import context, is_plain

Fields = dict[str, object]


class Layer:
    """Defines `torch.ops.trueattn.<name>` and `<name>_backward`.

    Their arguments are the tensors, of which only the first is required, and then the options. The
    outputs are the result, a note for the backward pass if there is one, and anything else.
    """

    name: ClassVar[str]
    native: ClassVar[Callable[..., None]]
    tensors: ClassVar[tuple[str, ...]] = ("input",)
    options: ClassVar[str]
    # The backward pass reads this many of the tensors. Only they can have a gradient.
    trainable: ClassVar[int] = 1
    # The user's words for the C fields that errors name.
    words: ClassVar[dict[str, str]] = {"x": "input"}

    def __init__(self) -> None:
        optional = "".join(f"Tensor? {name}, " for name in self.tensors[1:])
        parameters = f"Tensor input, {optional}{self.options}"
        # The kernels are lambdas because PyTorch sets an attribute on them, which a method refuses.
        self._forward_operator: Operator = _library.define(
            self.name,
            parameters,
            kernel=lambda *arguments: self._forward_kernel(*arguments),
            fake=lambda *arguments: self.new_outputs(*arguments),
            vmap=lambda *mapped: self._vmap(self._forward_operator, *mapped),
            autograd=lambda run, *arguments: _Recorded.record(run, self, *arguments),
        )
        self._backward_operator: Operator = _library.define(
            f"{self.name}_backward",
            f"{parameters}, Tensor d_result, Tensor? note, bool[] wanted",
            kernel=lambda *arguments: self._backward_kernel(*arguments),
            fake=lambda *arguments: _given(_new_gradients(arguments)),
            vmap=lambda *mapped: self._vmap(self._backward_operator, *mapped),
            autograd=FirstOrder.record,
        )

    def new_outputs(self, *arguments: Any) -> list[Tensor]:
        raise NotImplementedError

    def input_fields(self, *arguments: Any) -> Fields:
        raise NotImplementedError

    def forward_fields(self, outputs: Sequence[Tensor], *arguments: Any) -> Fields:
        return {"y": outputs[0]}

    def backward_fields(self, d_result: Tensor, note: Tensor | None, *gradients: Any) -> Fields:
        return {"d_y": d_result, "d_x": gradients[0]}

    def backward_input(self, result: Tensor, *arguments: Any) -> Tensor:
        """What the backward pass gets as its first tensor."""
        first: Tensor = arguments[0]
        return first

    def with_leading_axis(self, *options: Any) -> Sequence[Any] | None:
        """The options for tensors with one more axis in front; None if vmap has to loop."""
        return None

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        tensors = arguments[: len(self.tensors)]
        if not is_plain(*tensors):
            return self._forward_operator(*arguments)
        if needs_gradient(*tensors):
            return _Recorded.record(self._forward_kernel, self, *arguments)
        return self._forward_kernel(*arguments)

    def gradients(self, *arguments: Any) -> Sequence[Tensor]:
        tensors = (*arguments[: len(self.tensors)], *arguments[-3:-1])
        direct = is_plain(*tensors) and not torch.is_grad_enabled()
        return (self._backward_kernel if direct else self._backward_operator)(*arguments)

    def _forward_kernel(self, *arguments: Any) -> list[Tensor]:
        outputs = self.new_outputs(*arguments)
        self._run(False, arguments, self.forward_fields(outputs, *arguments))
        return outputs

    def _backward_kernel(self, *arguments: Any) -> list[Tensor]:
        gradients = _new_gradients(arguments)
        self._run(True, arguments[:-3], self.backward_fields(*arguments[-3:-1], *gradients))
        return _given(gradients)

    def _run(self, backward: bool, arguments: Sequence[Any], fields: Fields) -> None:
        try:
            self.native(backward, context(arguments[0]), **self.input_fields(*arguments), **fields)
        except (TypeError, ValueError) as error:
            message = re.sub(r"\w+", lambda word: self.words.get(word[0], word[0]), str(error))
            raise type(error)(message) from None

    def _vmap(self, operator: Operator, size: int, dims: Any, *arguments: Any) -> Sequence[Tensor]:
        def in_front(argument: Any, dim: int | None) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            return (
                argument.expand(size, *argument.shape) if dim is None else argument.movedim(dim, 0)
            )

        mapped = [in_front(*pair) for pair in zip(arguments, dims, strict=True)]
        options = slice(len(self.tensors), len(self.tensors) + self.options.count(",") + 1)
        moved = self.with_leading_axis(*mapped[options])
        if moved is not None:
            mapped[options] = moved
            return operator(*mapped)
        calls = [
            operator(*[item[i] if isinstance(item, Tensor) else item for item in mapped])
            for i in range(size)
        ]
        return [torch.stack(results) for results in zip(*calls, strict=True)]


def _new_gradients(arguments: Sequence[Any]) -> list[Tensor | None]:
    return [torch.empty_like(arguments[at]) if on else None for at, on in enumerate(arguments[-1])]


def _given(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


class _Recorded(FirstOrder):
    @staticmethod
    def forward(ctx: Any, run: Operator, *layer_and_arguments: Any) -> tuple[Tensor, ...]:
        layer, *arguments = layer_and_arguments
        result, *others = run(*arguments)
        first = layer.backward_input(result, *arguments)
        ctx.save_for_backward(first, *arguments[1 : layer.trainable], others[0] if others else None)
        ctx.layer, ctx.options = layer, arguments[len(layer.tensors) :]
        ctx.mark_non_differentiable(*others)
        ctx.set_materialize_grads(False)
        return result, *others

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        layer, needed = ctx.layer, ctx.needs_input_grad
        if gradients[0] is None:
            return (None,) * len(needed)
        for at in range(layer.trainable, len(layer.tensors)):
            if needed[2 + at]:
                raise NotImplementedError(f"{layer.tensors[at]} has no gradient; detach it")
        *tensors, note = ctx.saved_tensors
        unread = [None] * (len(layer.tensors) - layer.trainable)
        wanted = list(needed[2 : 2 + layer.trainable])
        given = iter(layer.gradients(*tensors, *unread, *ctx.options, gradients[0], note, wanted))
        return tuple(next(given) if on else None for on in needed)
