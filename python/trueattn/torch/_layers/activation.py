"""The activation functions."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from trueattn import _native
from trueattn.torch._conventions import score_dtype
from trueattn.torch._layers.base import Fields, Layer, Sharding

# The constants of trueattn/layers.h.
RELU, SIGMOID, TANH, ELU, SILU, GELU, GELU_TANH = range(1, 8)


class Call(NamedTuple):
    input: Tensor
    kind: int
    alpha: float


class _Activation(Layer[Call]):
    name = "activation"
    native = staticmethod(_native.activation)
    options: ClassVar = {"kind": "int", "alpha": "float"}

    def new_outputs(self, call: Call) -> list[Tensor]:
        return [torch.empty_like(call.input)]

    def input_fields(self, call: Call) -> Fields:
        return {"x": call.input, "kind": call.kind, "alpha": call.alpha}

    def saves_result(self, call: Call) -> bool:
        # ReLU's result tells as much as its input, and the next layer keeps it anyway.
        return call.kind == RELU

    def with_leading_axis(self, call: Call) -> Call:
        return call

    def sharding(self, call: Call) -> Sharding:
        axes = list(range(call.input.ndim))
        return Sharding(independent=axes, tensors=[axes], outputs=[axes])

    def formula(self, call: Call) -> list[Tensor]:
        functions: dict[int, Callable[[Tensor], Tensor]] = {
            RELU: torch.relu,
            SIGMOID: torch.sigmoid,
            TANH: torch.tanh,
            ELU: lambda x: torch.nn.functional.elu(x, call.alpha),
            SILU: torch.nn.functional.silu,
            GELU: torch.nn.functional.gelu,
            GELU_TANH: lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
        }
        return [functions[call.kind](call.input.to(score_dtype(call.input))).to(call.input.dtype)]


run = _Activation(Call)
