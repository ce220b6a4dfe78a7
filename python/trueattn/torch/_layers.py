"""Each layer's outputs, and its arguments as the fields of its C struct."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from trueattn import _native
from trueattn.torch._layer import Fields, Layer

# The constants of trueattn/layers.h.
RELU, SIGMOID, TANH, ELU, SILU, GELU, GELU_TANH = range(1, 8)
REDUCTIONS = ("mean", "sum", "none")
POOL_MAX, POOL_MEAN = 1, 2
POOL_CEIL, POOL_EXCLUDE_PADDING = 1, 2
NORM_LAYER, NORM_RMS, NORM_BATCH = 1, 2, 3
_ROW_STATS = 4


def sum_type(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _row_shape(tensor: Tensor, axes: int) -> list[int]:
    return [size for axis, size in enumerate(tensor.shape) if not axes >> axis & 1]


def _new_row_stats(tensor: Tensor, axes: int) -> Tensor:
    return tensor.new_empty((*_row_shape(tensor, axes), _ROW_STATS), dtype=sum_type(tensor))


class _Activation(Layer):
    name = "activation"
    native = staticmethod(_native.activation)
    options = "int kind, float alpha"

    def new_outputs(self, *arguments: Any) -> list[Tensor]:
        return [torch.empty_like(arguments[0])]

    def input_fields(self, *arguments: Any) -> Fields:
        return dict(zip(("x", "kind", "alpha"), arguments, strict=True))

    def backward_input(self, result: Tensor, *arguments: Any) -> Tensor:
        # ReLU's result tells as much as its input, and the next layer keeps it anyway.
        return result if arguments[1] == RELU else super().backward_input(result, *arguments)

    def with_leading_axis(self, *options: Any) -> Sequence[Any]:
        return options


class _Softmax(Layer):
    name = "softmax"
    native = staticmethod(_native.softmax)
    options = "int axes, int flags"

    def new_outputs(self, *arguments: Any) -> list[Tensor]:
        return [arguments[0].new_empty(arguments[0].shape)]

    def input_fields(self, *arguments: Any) -> Fields:
        return dict(zip(("x", "axes", "flags"), arguments, strict=True))

    def with_leading_axis(self, *options: Any) -> Sequence[Any]:
        return options[0] << 1, options[1]


class _CrossEntropy(Layer):
    name = "cross_entropy"
    native = staticmethod(_native.cross_entropy)
    tensors = ("input", "target", "weight")
    options = "int axes, int reduction, int ignore_index, float label_smoothing, bool wide_loss"
    trainable = 3
    words: ClassVar = {
        "logits": "input",
        "indices": "target",
        "targets": "target",
        "class_weights": "weight",
    }

    def new_outputs(self, *arguments: Any) -> list[Tensor]:
        logits, _, _, axes, reduction, _, _, wide = arguments
        shape = _row_shape(logits, axes) if REDUCTIONS[reduction] == "none" else []
        loss = logits.new_empty(shape, dtype=sum_type(logits) if wide else logits.dtype)
        return [loss, _new_row_stats(logits, axes)]

    def input_fields(self, *arguments: Any) -> Fields:
        logits, target, weight, axes, reduction, ignore_index, label_smoothing, _ = arguments
        dense = target.is_floating_point()
        return {
            "logits": logits,
            "targets" if dense else "indices": target,
            "class_weights": weight,
            "axes": axes,
            "reduction": reduction,
            "flags": int(not dense),
            "ignore_index": ignore_index,
            "label_smoothing": label_smoothing,
        }

    def forward_fields(self, outputs: Sequence[Tensor], *arguments: Any) -> Fields:
        return {"loss": outputs[0], "row_stats": outputs[1]}

    def backward_fields(self, d_result: Tensor, note: Tensor | None, *gradients: Any) -> Fields:
        d_logits, d_targets, d_weight = gradients
        if d_weight is not None:
            raise NotImplementedError("weight has no gradient in cross_entropy; detach it")
        return {"d_loss": d_result, "row_stats": note, "d_logits": d_logits, "d_targets": d_targets}


class _Pool(Layer):
    name = "pool"
    native = staticmethod(_native.pool)
    options = (
        "int kind, int flags, SymInt[] window, SymInt[] stride, SymInt[] padding, "
        "SymInt[] dilation, int divisor, ScalarType? index_type"
    )
    words: ClassVar = {"x": "input", "window": "kernel_size"}

    def new_outputs(self, *arguments: Any) -> list[Tensor]:
        x, _, flags, *geometry, _, index_type = arguments
        rank = len(geometry[0])
        sizes = [
            _pooled_size(*axis, ceil=bool(flags & POOL_CEIL))
            for axis in zip(x.shape[-rank:], *geometry, strict=True)
        ]
        layout = _layout_of(x)
        return [
            torch.empty(
                (*x.shape[:-rank], *sizes), dtype=dtype, device=x.device, memory_format=layout
            )
            for dtype in (x.dtype, index_type)
            if dtype is not None
        ]

    def input_fields(self, *arguments: Any) -> Fields:
        names = ("x", "kind", "flags", "window", "stride", "padding_before", "dilation", "divisor")
        fields = dict(zip(names, arguments[:-1], strict=True))
        return {**fields, "padding_after": fields["padding_before"], "rank": len(fields["window"])}

    def forward_fields(self, outputs: Sequence[Tensor], *arguments: Any) -> Fields:
        return dict(zip(("y", "indices"), outputs, strict=False))

    def backward_fields(self, d_result: Tensor, note: Tensor | None, *gradients: Any) -> Fields:
        return {"d_y": d_result, "indices": note, "d_x": gradients[0]}

    def with_leading_axis(self, *options: Any) -> Sequence[Any]:
        return options


def _pooled_size(
    size: int, window: int, stride: int, padding: int, dilation: int, *, ceil: bool
) -> Any:
    """`trueattn_pool_sizes` for symbolic sizes. The core checks the result, and refuses a 0."""
    slack = size + 2 * padding - (window - 1) * dilation - 1
    last: Any = slack // stride
    if ceil:
        last = torch.sym_min((slack + stride - 1) // stride, (size + padding - 1) // stride)
    return torch.sym_max(last + 1, 0)


def _layout_of(tensor: Tensor) -> torch.memory_format:
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    if (
        channels_last
        and not tensor.is_contiguous()
        and tensor.is_contiguous(memory_format=channels_last)
    ):
        return channels_last
    return torch.contiguous_format


class _Norm(Layer):
    """Returns the moved running statistics, since an operator with a derivative may not mutate."""

    name = "norm"
    native = staticmethod(_native.norm)
    tensors = ("input", "weight", "bias", "running_mean", "running_var")
    options = "int kind, int axes, bool use_running, float eps, float momentum"
    trainable = 3
    words: ClassVar = {"x": "input", "running_variance": "running_var", "epsilon": "eps"}

    def new_outputs(self, *arguments: Any) -> list[Tensor]:
        x, _, _, mean, variance, kind, axes, use_running, _, _ = arguments
        y = torch.empty_like(x) if kind == NORM_BATCH else x.new_empty(x.shape)
        running = [] if mean is None or use_running else [mean.clone(), variance.clone()]
        return [y, _new_row_stats(x, axes), *running]

    def input_fields(self, *arguments: Any) -> Fields:
        names = ("x", "weight", "bias", "kind", "axes", "flags", "epsilon", "momentum")
        return dict(zip(names, (*arguments[:3], *arguments[5:]), strict=True))

    def forward_fields(self, outputs: Sequence[Tensor], *arguments: Any) -> Fields:
        y, row_stats, *moved = outputs
        mean, variance = moved or arguments[3:5]
        return {"y": y, "row_stats": row_stats, "running_mean": mean, "running_variance": variance}

    def backward_fields(self, d_result: Tensor, note: Tensor | None, *gradients: Any) -> Fields:
        names = ("d_y", "row_stats", "d_x", "d_weight", "d_bias")
        return dict(zip(names, (d_result, note, *gradients), strict=True))


activation = _Activation()
softmax = _Softmax()
cross_entropy = _CrossEntropy()
pool = _Pool()
norm = _Norm()
