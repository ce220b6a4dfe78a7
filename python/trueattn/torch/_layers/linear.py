"""The linear layer."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from trueattn import _native
from trueattn.torch._conventions import score_dtype
from trueattn.torch._layers.base import Cotangent, Fields, Layer, Sharding
from trueattn.torch._operators import flops


class Call(NamedTuple):
    input: Tensor
    weight: Tensor
    # One for each output feature, or of the result's shape.
    bias: Tensor | None


class _Linear(Layer[Call]):
    name = "linear"
    native = staticmethod(_native.linear)
    tensors = ("input", "weight", "bias")
    options: ClassVar = {}
    trainable = 3

    def new_outputs(self, call: Call) -> list[Tensor]:
        return [call.input.new_empty((*call.input.shape[:-1], *call.weight.shape[:1]))]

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
