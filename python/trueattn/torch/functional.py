"""Layers with the names and arguments of `torch.nn.functional`.

Sums are float32 (float64 for float64), a result is rounded once, and its bits do not depend on the
thread count. docs/layers.md has the details.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn._arguments import read_flag, read_integer, read_real
from trueattn.torch import _private, _shortcut
from trueattn.torch._conventions import score_dtype
from trueattn.torch._layers import activation, norm, pool
from trueattn.torch._layers import cross_entropy as cross_entropy_layer
from trueattn.torch._layers import linear as linear_layer
from trueattn.torch._layers import softmax as softmax_layer
from trueattn.torch._runtime import cast, is_dtensor, readable

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "cross_entropy",
    "elu",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]

_Sizes = int | Sequence[int]

# Which of PyTorch's own operators autocast runs in float32 differs by device and by release.
_WIDENED = frozenset(
    f"{name} on {device}"
    for name in (
        "softmax.int",
        "log_softmax.int",
        "layer_norm",
        "rms_norm",
        "max_pool3d",
        "avg_pool3d",
    )
    for device in ("cpu", "cuda")
    if _private.has_autocast_rule(name, device)
)


def _check_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name in ("input", "target")):
            raise TypeError(f"{name} is of type {type(tensor).__name__}; expected a tensor")
        if tensor is not None and tensor.is_nested:
            raise TypeError(f"{name} is a nested tensor; expected a dense one")


def _autocasts(input: Tensor) -> bool:
    if input.dtype not in (torch.bfloat16, torch.float16) or not (input.is_cpu or input.is_cuda):
        return False
    return torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu")


def _autocast(name: str, input: Tensor) -> Tensor:
    widens = _autocasts(input) and f"{name} on {input.device.type}" in _WIDENED
    return cast("input", input, torch.float32) if widens else input


def _lowered(name: str, tensor: Any, dtype: torch.dtype) -> Any:
    """An argument of a matrix product under autocast."""
    is_eligible = tensor is not None and tensor.is_floating_point()
    return cast(name, tensor, dtype) if is_eligible and tensor.dtype != torch.float64 else tensor


def _broadcast_bias(bias: Tensor, shape: tuple[int, ...]) -> Tensor:
    """One of the two forms that the core takes: a row, or all of the result."""
    sizes = zip(reversed(bias.shape), reversed(shape), strict=False)
    if bias.ndim > len(shape) or any(size != 1 and size != whole for size, whole in sizes):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}; expected one that broadcasts to {shape}"
        )
    if all(size == 1 for size in bias.shape[:-1]):
        return bias.reshape(bias.shape[-1:]).expand(shape[-1])
    return bias.expand(shape)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias. The bits of a row of the result depend on no other row."""
    if not torch.compiler.is_compiling():
        result: Tensor | None = _shortcut.linear((input, weight, bias))
        if result is not None:
            return result
    _check_tensors(input=input, weight=weight, bias=bias)
    if weight is None:
        raise TypeError("weight is None; expected a tensor")
    device = "cuda" if input.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and input.device.type == device:
        dtype = torch.get_autocast_dtype(device)
        input, weight = _lowered("input", input, dtype), _lowered("weight", weight, dtype)
        bias = _lowered("bias", bias, dtype)
    if weight.ndim == 1:
        return linear(input, weight[None], None if bias is None else bias[..., None]).squeeze(-1)
    if bias is not None and weight.ndim == 2 and bias.shape != weight.shape[:1]:
        bias = _broadcast_bias(bias, (*input.shape[:-1], weight.shape[0]))
    return linear_layer.run(linear_layer.Call(input, weight, bias))[0]


def _activate(input: Tensor, kind: int, inplace: bool = False, alpha: float = 1.0) -> Tensor:
    _check_tensors(input=input)
    if not read_flag("inplace", inplace):
        return activation.run(activation.Call(input, kind, alpha))[0]
    # The backward pass reads the input as it was.
    is_read_later = torch.is_grad_enabled() and kind != activation.RELU
    kept = readable("input", input).clone() if is_read_later else input
    return input.copy_(activation.run(activation.Call(kept, kind, alpha))[0])


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)"""
    return _activate(input, activation.RELU, inplace)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-x))"""
    return _activate(input, activation.SIGMOID)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _activate(input, activation.TANH)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    return _activate(input, activation.ELU, inplace, read_real("alpha", alpha))


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)"""
    return _activate(input, activation.SILU, inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x times the normal distribution function at x, or its approximation by tanh."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; expected 'none' or 'tanh'")
    return _activate(input, activation.GELU if approximate == "none" else activation.GELU_TANH)


def _softmax(
    name: str, input: Tensor, dim: int | None, stacklevel: int, dtype: torch.dtype | None
) -> Tensor:
    _check_tensors(input=input)
    if dim is None:
        message = f"An implicit dim for {name} is deprecated; pass dim"
        warnings.warn(message, stacklevel=stacklevel)
        dim = 0 if input.ndim in (0, 1, 3) else 1
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}; expected a torch.dtype")
    rank = max(input.ndim, 1)
    axis = read_integer("dim", dim, -rank, rank) % rank
    input = _autocast(f"{name}.int", input) if dtype is None else cast("input", input, dtype)
    flags = softmax_layer.LOG if name == "log_softmax" else 0
    return softmax_layer.run(softmax_layer.Call(input, 1 << axis if input.ndim else 0, flags))[0]


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """exp(x) over its sum along `dim`."""
    return _softmax("softmax", input, dim, _stacklevel, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """The logarithm of `softmax`."""
    return _softmax("log_softmax", input, dim, _stacklevel, dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits (C) or (N, C, ...) against class indices or dense targets.

    No probabilities are stored: the only tensor of the logits' size that it makes is the gradient.
    """
    _check_tensors(input=input, target=target, weight=weight)
    if size_average is not None or reduce is not None:
        reduction = _legacy_reduction(size_average, reduce)
    if reduction not in cross_entropy_layer.REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}; expected 'mean', 'sum' or 'none'")
    if input.ndim == 0:
        raise ValueError("input has shape (); expected (C) or (N, C, ...)")
    ignore_index = read_integer("ignore_index", ignore_index)
    loss_type = input.dtype
    if target.is_floating_point():
        if ignore_index >= 0:
            raise ValueError(f"ignore_index is {ignore_index}; expected none with dense targets")
        for factor in (target, target if weight is None else weight):
            loss_type = torch.promote_types(loss_type, factor.dtype)
        if loss_type == torch.float64 and input.is_floating_point():
            input = cast("input", input, torch.float64)
    else:
        target = cast("target", target, torch.int32) if target.dtype == torch.uint8 else target
        target = target[0] if input.ndim == 1 and target.shape == (1,) else target
    call = cross_entropy_layer.Call(
        input,
        target,
        weight,
        axes=1 if input.ndim == 1 else 2,
        reduction=cross_entropy_layer.REDUCTIONS.index(reduction),
        ignore_index=ignore_index,
        label_smoothing=read_real("label_smoothing", label_smoothing),
        wide_loss=loss_type != input.dtype or _autocasts(input),
    )
    return cross_entropy_layer.run(call)[0]


def _legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """Either counts as true if it is None."""
    averages, reduces = size_average is None or size_average, reduce is None or reduce
    reduction = ("mean" if averages else "sum") if reduces else "none"
    message = f"size_average and reduce are deprecated; pass reduction={reduction!r}"
    warnings.warn(message, stacklevel=3)
    return reduction


class _Windows(NamedTuple):
    """Each has one size for each pooled axis."""

    window: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]


def _read_sizes(name: str, value: Any, rank: int, least: int) -> list[int]:
    items = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(items) not in (1, rank):
        raise ValueError(f"{name} is {value!r}; expected one integer or {rank}")
    sizes = [
        item if isinstance(item, torch.SymInt) else read_integer(name, item, least, 2**30)
        for item in items
    ]
    return sizes * (rank // len(sizes))  # type: ignore[return-value]


def _read_windows(
    rank: int, input: Tensor, kernel_size: _Sizes, stride: Any, padding: _Sizes, dilation: _Sizes
) -> _Windows:
    _check_tensors(input=input)
    if input.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"input has shape {tuple(input.shape)}; expected {rank + 1} or {rank + 2} axes"
        )
    window = _read_sizes("kernel_size", kernel_size, rank, 1)
    no_stride = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    strides = window if no_stride else _read_sizes("stride", stride, rank, 1)
    paddings = _read_sizes("padding", padding, rank, 0)
    if any(pad > size // 2 for pad, size in zip(paddings, window, strict=True)):
        raise ValueError(f"padding is {padding!r}; expected at most half of kernel_size, {window}")
    return _Windows(window, strides, paddings, _read_sizes("dilation", dilation, rank, 1))


def _max_pool(input: Tensor, windows: _Windows, ceil_mode: bool, return_indices: bool) -> Any:
    flags = pool.CEIL if read_flag("ceil_mode", ceil_mode) else 0
    if read_flag("return_indices", return_indices):
        return tuple(pool.run(pool.Call(input, pool.MAX, flags, *windows, 0, torch.int64)))
    # Without indices the backward pass finds the maxima again.
    index_type = torch.int32 if input.requires_grad and torch.is_grad_enabled() else None
    input = _autocast(f"max_pool{len(windows.window)}d", input)
    return pool.run(pool.Call(input, pool.MAX, flags, *windows, 0, index_type))[0]


def _avg_pool(
    input: Tensor,
    windows: _Windows,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    flags = pool.CEIL if read_flag("ceil_mode", ceil_mode) else 0
    if not read_flag("count_include_pad", count_include_pad):
        flags |= pool.EXCLUDE_PADDING
    divisor = 0 if divisor_override is None else read_integer("divisor_override", divisor_override)
    if divisor_override == 0:
        raise ValueError("divisor_override is 0; expected any other integer, or None")
    input = _autocast(f"avg_pool{len(windows.window)}d", input)
    return pool.run(pool.Call(input, pool.MEAN, flags, *windows, divisor, index_type=None))[0]


def max_pool1d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The first largest element of each window on the last axis, and its index if asked."""
    windows = _read_windows(1, input, kernel_size, stride, padding, dilation)
    return _max_pool(input, windows, ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The first largest element of each window on the last two axes, and its index if asked."""
    windows = _read_windows(2, input, kernel_size, stride, padding, dilation)
    return _max_pool(input, windows, ceil_mode, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The first largest element of each window on the last three axes, and its index if asked."""
    windows = _read_windows(3, input, kernel_size, stride, padding, dilation)
    return _max_pool(input, windows, ceil_mode, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window on the last axis."""
    windows = _read_windows(1, input, kernel_size, stride, padding, 1)
    return _avg_pool(input, windows, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window on the last two axes."""
    windows = _read_windows(2, input, kernel_size, stride, padding, 1)
    return _avg_pool(input, windows, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window on the last three axes."""
    windows = _read_windows(3, input, kernel_size, stride, padding, 1)
    return _avg_pool(input, windows, ceil_mode, count_include_pad, divisor_override)


def _normalize(
    kind: int, input: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"normalized_shape is {shape!r}; expected a sequence of integers")
    if len(shape) == 0 or tuple(input.shape[-len(shape) :]) != tuple(shape):
        raise ValueError(
            f"normalized_shape is {shape!r}; expected the last sizes of input, {tuple(input.shape)}"
        )
    call = norm.Call(
        input,
        weight,
        bias,
        running_mean=None,
        running_var=None,
        kind=kind,
        axes=(1 << input.ndim) - (1 << input.ndim - len(shape)),
        use_running=False,
        eps=read_real("eps", eps),
        momentum=0.0,
    )
    return norm.run(call)[0]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes."""
    _check_tensors(input=input, weight=weight, bias=bias)
    input = _autocast("layer_norm", input)
    return _normalize(norm.LAYER, input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, over the last axes."""
    _check_tensors(input=input, weight=weight)
    if eps is None:
        eps = torch.finfo(score_dtype(input)).eps
    input = _autocast("rms_norm", input)
    return _normalize(norm.RMS, input, normalized_shape, weight, None, eps)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of (N, C, ...). Training moves the running statistics in place."""
    _check_tensors(
        input=input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    training = read_flag("training", training)
    if input.ndim < 2:
        raise ValueError(f"input has shape {tuple(input.shape)}; expected (N, C, ...)")
    if training and input.numel() == input.shape[1] != 0:
        raise ValueError(
            f"input has shape {tuple(input.shape)}; "
            "expected more than one value for each channel when training"
        )
    running = [tensor for tensor in (running_mean, running_var) if tensor is not None]
    if len(running) != 2 and (running or not training):
        raise ValueError(
            "running_mean or running_var is None; expected both, or neither in training"
        )
    call = norm.Call(
        input,
        weight,
        bias,
        running_mean,
        running_var,
        kind=norm.BATCH,
        axes=(1 << input.ndim) - 1 - 2,
        use_running=not training,
        eps=read_real("eps", eps),
        momentum=read_real("momentum", momentum) if training and running else 0.0,
    )
    result, _, *moved = norm.run(call)
    with torch.no_grad():
        for old, new in zip(running, moved, strict=False):
            is_gathered = is_dtensor(new) and not is_dtensor(old)
            old.copy_(new.full_tensor() if is_gathered else new)  # type: ignore[attr-defined]
    return result
