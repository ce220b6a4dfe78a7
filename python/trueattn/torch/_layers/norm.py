"""Layer, RMS and batch normalisation."""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from trueattn import _native
from trueattn.torch._conventions import score_dtype
from trueattn.torch._layers.base import (
    Cotangent,
    Fields,
    Layer,
    Sharding,
    new_row_stats,
    row_axes,
    selected_axes,
)
from trueattn.torch._runtime import exports_to_onnx, readable

# The constants of trueattn/layers.h.
LAYER, RMS, BATCH = 1, 2, 3


class Call(NamedTuple):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    kind: int
    axes: int
    use_running: bool
    eps: float
    momentum: float


class _Norm(Layer[Call]):
    """Returns the moved running statistics, since an operator with a derivative may not mutate."""

    name = "norm"
    native = staticmethod(_native.norm)
    tensors = ("input", "weight", "bias", "running_mean", "running_var")
    options: ClassVar = {
        "kind": "int",
        "axes": "int",
        "use_running": "bool",
        "eps": "float",
        "momentum": "float",
    }
    trainable = 3
    user_names: ClassVar = {"x": "input", "running_variance": "running_var", "epsilon": "eps"}

    def new_outputs(self, call: Call) -> list[Tensor]:
        x = call.input
        y = torch.empty_like(x) if call.kind == BATCH else x.new_empty(x.shape)
        moved = [readable(name, tensor).clone() for name, tensor in _moving(call).items()]
        return [y, new_row_stats(x, call.axes), *moved]

    def input_fields(self, call: Call) -> Fields:
        return {
            "x": call.input,
            "weight": call.weight,
            "bias": call.bias,
            "kind": call.kind,
            "axes": call.axes,
            "flags": call.use_running,
            "epsilon": call.eps,
            "momentum": call.momentum,
        }

    def forward_fields(self, call: Call, outputs: Sequence[Tensor]) -> Fields:
        y, row_stats, *moved = outputs
        mean, variance = moved or (call.running_mean, call.running_var)
        return {"y": y, "row_stats": row_stats, "running_mean": mean, "running_variance": variance}

    def backward_fields(self, cotangent: Cotangent, gradients: Sequence[Tensor | None]) -> Fields:
        fields = dict(zip(("d_x", "d_weight", "d_bias"), gradients, strict=True))
        return fields | {"d_y": cotangent.d_result, "row_stats": cotangent.note}

    def constants(self, call: Call) -> Sequence[Tensor | None]:
        """Copies, since a training step may move the statistics before this backward pass."""
        running = (call.running_mean, call.running_var)
        return [x.detach().clone() if call.use_running and x is not None else None for x in running]

    def sharding(self, call: Call) -> Sharding:
        axes, rows = list(range(call.input.ndim)), row_axes(call.input, call.axes)
        parameters = _parameter_axes(call)
        return Sharding(
            independent=axes if call.use_running else rows,
            tensors=[axes, parameters, parameters, rows, rows],
            outputs=[axes, None, *[rows for _ in _moving(call)]],
        )

    def formula(self, call: Call) -> list[Tensor]:
        x = call.input.to(score_dtype(call.input))
        axes, parameter_axes = selected_axes(x, call.axes), _parameter_axes(call)

        def spread(parameter: Tensor | None, default: float = 0.0) -> Tensor | float:
            sizes = [size if axis in parameter_axes else 1 for axis, size in enumerate(x.shape)]
            return default if parameter is None else parameter.to(x.dtype).reshape(sizes)

        mean: Tensor | float = 0.0 if call.kind == RMS else x.mean(axes, keepdim=True)
        variance: Tensor | float = (x - mean).square().mean(axes, keepdim=True)
        count = math.prod(x.shape[axis] for axis in axes)
        moved = []
        if moving := _moving(call):
            for old, new in zip(
                moving.values(), (mean, variance * count / (count - 1)), strict=True
            ):
                assert isinstance(new, Tensor)
                moved.append(old.to(x.dtype).lerp(new.flatten(), call.momentum).to(old.dtype))
        if call.use_running:
            mean, variance = spread(call.running_mean), spread(call.running_var)
        # ONNX has an operator for it, but PyTorch's has no true second derivative in forward mode.
        if call.kind == LAYER and exports_to_onnx():
            weight, bias = [p if p is None else p.to(x.dtype) for p in (call.weight, call.bias)]
            y = torch.nn.functional.layer_norm(x, x.shape[-len(axes) :], weight, bias, call.eps)
        else:
            y = (x - mean) / (variance + call.eps) ** 0.5 * spread(call.weight, 1.0)
            y = y + spread(call.bias)
        y = y if call.kind == BATCH else y.contiguous()
        return [y.to(call.input.dtype), new_row_stats(call.input, call.axes), *moved]


def _moving(call: Call) -> dict[str, Tensor]:
    """The running statistics that this call moves."""
    if call.running_mean is None or call.running_var is None or call.use_running:
        return {}
    return {"running_mean": call.running_mean, "running_var": call.running_var}


def _parameter_axes(call: Call) -> list[int]:
    return (row_axes if call.kind == BATCH else selected_axes)(call.input, call.axes)


run = _Norm(Call)
