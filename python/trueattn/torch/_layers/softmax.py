"""Softmax and its logarithm."""

from typing import ClassVar, NamedTuple

from torch import Tensor

from trueattn import _native
from trueattn.torch._conventions import score_dtype
from trueattn.torch._layers.base import Fields, Layer, Sharding, row_axes, selected_axes

# The constant of trueattn/layers.h.
LOG = 1


class Call(NamedTuple):
    input: Tensor
    axes: int
    flags: int


class _Softmax(Layer[Call]):
    name = "softmax"
    native = staticmethod(_native.softmax)
    options: ClassVar = {"axes": "int", "flags": "int"}

    def new_outputs(self, call: Call) -> list[Tensor]:
        return [call.input.new_empty(call.input.shape)]

    def input_fields(self, call: Call) -> Fields:
        return {"x": call.input, "axes": call.axes, "flags": call.flags}

    def with_leading_axis(self, call: Call) -> Call:
        return call._replace(axes=call.axes << 1)

    def sharding(self, call: Call) -> Sharding:
        axes = list(range(call.input.ndim))
        return Sharding(row_axes(call.input, call.axes), tensors=[axes], outputs=[axes])

    def formula(self, call: Call) -> list[Tensor]:
        # A 0-d input selects no axis, and gets one of size 1.
        x = call.input.to(score_dtype(call.input))[..., None]
        (axis,) = selected_axes(call.input, call.axes) or [call.input.ndim]
        y = x.log_softmax(axis) if call.flags & LOG else x.softmax(axis)
        return [y.squeeze(-1).to(call.input.dtype).contiguous()]


run = _Softmax(Call)
