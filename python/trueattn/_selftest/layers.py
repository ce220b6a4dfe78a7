"""The layers' problems of the self-test. Each runs both passes and returns what they wrote."""

from collections.abc import Callable, Mapping
from functools import partial

from trueattn import _native
from trueattn._arguments import Layout
from trueattn._selftest.arrays import array_of, random_array
from trueattn._selftest.devices import Device

# The values of layers.h.
_ROW_STATS, _GELU, _POOL_MAX, _POOL_MEAN, _NORM_LAYER, _NORM_BATCH = 4, 6, 1, 2, 1, 3


def _both_passes(
    layer: Callable[..., None],
    device: Device,
    dtype: str,
    inputs: Mapping[str, tuple[int, ...]],
    outputs: Mapping[str, tuple[int, ...]],
    **fields: object,
) -> dict[str, Layout]:
    given = {name: device.put(random_array(name, dtype, shape)) for name, shape in inputs.items()}
    written = {name: device.empty(dtype, shape) for name, shape in outputs.items()}
    for backward in (False, True):
        layer(backward, device.context, **given, **written, **fields)
    return written


def _keeping_shape(
    layer: Callable[..., None], shape: tuple[int, ...], dtype: str, device: Device, **fields: object
) -> dict[str, Layout]:
    inputs, outputs = {"x": shape, "d_y": shape}, {"y": shape, "d_x": shape}
    return _both_passes(layer, device, dtype, inputs, outputs, **fields)


def _cross_entropy(dtype: str, device: Device) -> dict[str, Layout]:
    rows, classes = 11, 20011
    logits = (rows, classes)
    return _both_passes(
        _native.cross_entropy,
        device,
        dtype,
        {"logits": logits, "d_loss": ()},
        {"loss": (), "d_logits": logits},
        indices=device.put(array_of("int32", (rows,), [1999 * row for row in range(rows)])),
        row_stats=device.empty("float32", (rows, _ROW_STATS)),
        axes=0b10,
        label_smoothing=0.1,
    )


def _norm(kind: int, dtype: str, device: Device) -> dict[str, Layout]:
    tokens, channels = shape = (301, 200)
    rows, axes = (channels, 0b01) if kind == _NORM_BATCH else (tokens, 0b10)
    return _both_passes(
        _native.norm,
        device,
        dtype,
        {"x": shape, "d_y": shape, "weight": (channels,), "bias": (channels,)},
        {"y": shape, "d_x": shape, "d_weight": (channels,), "d_bias": (channels,)},
        row_stats=device.empty("float32", (rows, _ROW_STATS)),
        kind=kind,
        axes=axes,
        epsilon=1e-5,
    )


def _pool(kind: int, dtype: str, device: Device) -> dict[str, Layout]:
    image, pooled = (2, 5, 31, 45), (2, 5, 15, 22)
    inputs, outputs = {"x": image, "d_y": pooled}, {"y": pooled, "d_x": image}
    return _both_passes(
        _native.pool,
        device,
        dtype,
        inputs,
        outputs,
        kind=kind,
        rank=2,
        window=(3, 3),
        stride=(2, 2),
    )


def _linear(rows: int, dtype: str, device: Device) -> dict[str, Layout]:
    features, width = 200, 136
    x, y, weight = (rows, features), (rows, width), (width, features)
    inputs = {"x": x, "d_y": y, "weight": weight, "bias": (width,)}
    outputs = {"y": y, "d_x": x, "d_weight": weight, "d_bias": (width,)}
    return _both_passes(_native.linear, device, dtype, inputs, outputs)


LAYERS: dict[str, Callable[[str, Device], dict[str, Layout]]] = {
    "softmax": partial(_keeping_shape, _native.softmax, (77, 333), axes=0b10),
    "cross-entropy": _cross_entropy,
    "gelu": partial(_keeping_shape, _native.activation, (50021,), kind=_GELU),
    "layer-norm": partial(_norm, _NORM_LAYER),
    "batch-norm": partial(_norm, _NORM_BATCH),
    "max-pool": partial(_pool, _POOL_MAX),
    "mean-pool": partial(_pool, _POOL_MEAN),
    "linear": partial(_linear, 77),
    "linear-few-rows": partial(_linear, 3),
}
