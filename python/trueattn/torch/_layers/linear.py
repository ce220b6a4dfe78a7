"""The linear layer."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from trueattn import _native
from trueattn.torch._conventions import score_dtype
from trueattn.torch._layers.base import Cotangent, Fields, Layer, Sharding
from trueattn.torch._operators import flops
from trueattn.torch._private import is_profiling
from trueattn.torch._registration import needs_gradient
from trueattn.torch._runtime import context, is_plain


class Call(NamedTuple):
    input: Tensor
    weight: Tensor
    # One for each output feature, or of the result's shape.
    bias: Tensor | None


def _new_result(input: Tensor, weight: Tensor) -> Tensor:
    """The core refuses arguments with too few axes, so their result may have any shape."""
    sizes = [*input.shape] or [0]
    sizes[-1] = weight.shape[0] if weight.ndim else 0
    return input.new_empty(*sizes)


class _Linear(Layer[Call]):
    name = "linear"
    native = staticmethod(_native.linear)
    tensors = ("input", "weight", "bias")
    options: ClassVar = {}
    trainable = 3

    def new_outputs(self, call: Call) -> list[Tensor]:
        return [_new_result(call.input, call.weight)]

    def input_fields(self, call: Call) -> Fields:
        return {"x": call.input, "weight": call.weight, "bias": call.bias}

    def backward_fields(self, cotangent: Cotangent, gradients: Sequence[Tensor | None]) -> Fields:
        fields = dict(zip(("d_x", "d_weight", "d_bias"), gradients, strict=True))
        return fields | {"d_y": cotangent.d_result}

    def with_only_input_mapped(self, call: Call, wanted: Sequence[bool]) -> Call | None:
        has_whole_bias = call.bias is not None and call.bias.ndim > 1
        return None if has_whole_bias or any(wanted[1:]) else call

    def sharding(self, call: Call) -> Sharding:
        # The output features count as one more axis.
        *rows, inputs, outputs = range(call.input.ndim + 1)
        result = [*rows, outputs]
        bias = result if call.bias is not None and call.bias.ndim > 1 else [outputs]
        return Sharding(
            result, tensors=[[*rows, inputs], [outputs, inputs], bias], outputs=[result]
        )

    def formula(self, call: Call) -> list[Tensor]:
        dtype = score_dtype(call.input)
        y = torch.matmul(call.input.to(dtype), call.weight.to(dtype).T)
        return [(y if call.bias is None else y + call.bias.to(dtype)).to(call.input.dtype)]


run = _Linear(Call)
flops.count_linear()


def compute(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Generation makes many products so small that `run` would take as long as they do."""
    if not is_plain(input, weight, bias) or needs_gradient(input, weight, bias) or is_profiling():
        return run(Call(input, weight, bias))[0]
    y = _new_result(input, weight)
    try:
        _native.linear(False, context(y), x=input, weight=weight, bias=bias, y=y)
    except (TypeError, ValueError) as error:
        raise run.in_users_names(error) from None
    return y
