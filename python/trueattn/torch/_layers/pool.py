"""Pooling by maximum and by mean."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from trueattn import _native
from trueattn.torch._conventions import score_dtype
from trueattn.torch._layers.base import Cotangent, Fields, Layer, Sharding

# The constants of trueattn/layers.h.
MAX, MEAN = 1, 2
CEIL, EXCLUDE_PADDING = 1, 2


class Call(NamedTuple):
    input: Tensor
    kind: int
    flags: int
    window: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    divisor: int
    index_type: torch.dtype | None


class _Pool(Layer[Call]):
    name = "pool"
    native = staticmethod(_native.pool)
    options: ClassVar = {
        "kind": "int",
        "flags": "int",
        "window": "SymInt[]",
        "stride": "SymInt[]",
        "padding": "SymInt[]",
        "dilation": "SymInt[]",
        "divisor": "int",
        "index_type": "ScalarType?",
    }
    user_names: ClassVar = {"x": "input", "window": "kernel_size"}

    def new_outputs(self, call: Call) -> list[Tensor]:
        x, layout = call.input, _memory_format(call.input)
        shape = (*x.shape[: -len(call.window)], *_pooled_sizes(call))
        return [
            torch.empty(shape, dtype=dtype, device=x.device, memory_format=layout)
            for dtype in (x.dtype, call.index_type)
            if dtype is not None
        ]

    def input_fields(self, call: Call) -> Fields:
        return {
            "x": call.input,
            "kind": call.kind,
            "flags": call.flags,
            "rank": len(call.window),
            "window": call.window,
            "stride": call.stride,
            "padding_before": call.padding,
            "padding_after": call.padding,
            "dilation": call.dilation,
            "divisor": call.divisor,
        }

    def forward_fields(self, call: Call, outputs: Sequence[Tensor]) -> Fields:
        return dict(zip(("y", "indices"), outputs, strict=False))

    def backward_fields(self, cotangent: Cotangent, gradients: Sequence[Tensor | None]) -> Fields:
        return {"d_y": cotangent.d_result, "indices": cotangent.note, "d_x": gradients[0]}

    def with_leading_axis(self, call: Call) -> Call:
        return call

    def sharding(self, call: Call) -> Sharding:
        axes = list(range(call.input.ndim))
        outputs: list[list[int] | None] = [axes] if call.index_type is None else [axes, axes]
        return Sharding(independent=axes[: -len(call.window)], tensors=[axes], outputs=outputs)

    def formula(self, call: Call) -> list[Tensor]:
        x, rank = call.input, len(call.window)
        is_batched = x.ndim == rank + 2
        planes = x if is_batched else x.reshape(1, math.prod(x.shape[:-rank]), *x.shape[-rank:])
        planes = planes.to(score_dtype(x))
        y, *indices = _maxima(planes, call) if call.kind == MAX else [_means(planes, call)]
        outputs = [y.to(x.dtype), *indices]
        if not is_batched:
            outputs = [output.reshape(*x.shape[:-rank], *output.shape[2:]) for output in outputs]
        return [output.contiguous(memory_format=_memory_format(x)) for output in outputs]


def _pooled_sizes(call: Call) -> list[Any]:
    """`trueattn_pool_sizes` for symbolic sizes. The core checks the result, and refuses a 0."""
    sizes, inputs = [], call.input.shape[-len(call.window) :]
    for size, window, stride, padding, dilation in zip(
        inputs, call.window, call.stride, call.padding, call.dilation, strict=True
    ):
        slack = size + 2 * padding - (window - 1) * dilation - 1
        last: Any = slack // stride
        if call.flags & CEIL:
            last = torch.sym_min((slack + stride - 1) // stride, (size + padding - 1) // stride)
        sizes.append(torch.sym_max(last + 1, 0))
    return sizes


def _memory_format(tensor: Tensor) -> torch.memory_format:
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    if (
        channels_last
        and not tensor.is_contiguous()
        and tensor.is_contiguous(memory_format=channels_last)
    ):
        return channels_last
    return torch.contiguous_format


def _maxima(planes: Tensor, call: Call) -> list[Tensor]:
    pool = getattr(torch.nn.functional, f"max_pool{len(call.window)}d")
    windows = (call.window, call.stride, call.padding, call.dilation, bool(call.flags & CEIL))
    if call.index_type is None:
        return [pool(planes, *windows)]
    y, indices = pool(planes, *windows, return_indices=True)
    return [y, indices.to(call.index_type)]


def _means(planes: Tensor, call: Call) -> Tensor:
    rank = len(call.window)
    pool = getattr(torch.nn.functional, f"avg_pool{rank}d")
    counts_padding = not call.flags & EXCLUDE_PADDING
    if not (call.flags & CEIL or call.divisor):
        return pool(planes, call.window, call.stride, call.padding, False, counts_padding)  # type: ignore[no-any-return]

    # ONNX has no divisor, and its versions disagree on a window that hangs over the end.
    def pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: int = 0) -> Tensor:
        sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
        return torch.nn.functional.pad(x, sides, value=value)

    def window_means(padded: Tensor) -> Tensor:
        overhang = [stride - 1 for stride in call.stride] if call.flags & CEIL else [0] * rank
        means: Tensor = pool(pad(padded, [0] * rank, overhang), call.window, call.stride)
        for axis, size in enumerate(_pooled_sizes(call), start=-rank):
            means = means.narrow(axis, 0, size)
        return means

    means = window_means(pad(planes, call.padding, call.padding))
    if call.divisor:
        return means * (math.prod(call.window) / call.divisor)
    counted = pad(torch.ones_like(planes[:1, :1]), call.padding, call.padding, int(counts_padding))
    return means / window_means(counted)


run = _Pool(Call)
