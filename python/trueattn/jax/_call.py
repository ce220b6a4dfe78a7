"""What a primitive is told about a call, and the shapes and types of its results.

Arrays go by the C ABI's field names. Every one has all of q's batch axes, of size 1 if shared.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec

from trueattn._arguments import CPU, Layout
from trueattn._distributed.layout import Ring
from trueattn._operands import (
    OUTPUTS,
    PADDED,
    TRAINED,
    Form,
    Scalars,
    axes_of,
    form_of,
    output_shape,
    primal,
)

# The primitives take these in place of the dropout words, which each device makes for itself.
_DROPOUT_AXES = {
    "seeds": "2",  # The high and the low word.
    "origins": "4",  # Each entry's own: its batch index is already added.
}


@dataclass(frozen=True)
class Call:
    scalars: Scalars
    operands: tuple[str, ...]
    results: tuple[str, ...]
    # The name that `use_backend` had set while the call was traced.
    backend: str
    # On this many leading axes a gradient is not summed, even if its input is shared.
    separate_axes: int = 0
    # All heads use the dropout mask of the first.
    shared_dropout: bool = False
    ring: Ring | None = None
    ring_axis: Hashable = None

    @property
    def form(self) -> Form:
        return form_of(self.operands)

    def named(self, operands: Any) -> dict[str, Any]:
        return dict(zip(self.operands, operands, strict=True))


def operand_axes(name: str, form: Form = PADDED) -> str:
    """`axes_of`, for all operands of the primitives."""
    return "N" * form.packed + _DROPOUT_AXES[name] if name in _DROPOUT_AXES else axes_of(name, form)


def layout_of(array: Any, device: tuple[int, int] = (CPU, 0)) -> Layout:
    return Layout(array.dtype.name, array.shape, None, device)


def spec_of(aval: Any) -> tuple[Any, ...]:
    """The explicit mesh axes of each axis."""
    spec = aval.sharding.spec.partitions
    return (*spec, *[None] * (aval.ndim - len(spec)))


def reshaped(aval: Any, shape: tuple[int, ...], dtype: Any, spec: tuple[Any, ...] = ()) -> Any:
    """A type on the same mesh, which varies over the same manual axes."""
    sharding = aval.sharding.update(spec=PartitionSpec(*spec))
    return aval.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=sharding)


def result_type(name: str, avals: Mapping[str, Any], separate_axes: int) -> Any:
    """Outputs are sharded like q, and gradients like their inputs."""
    q = avals["q"]
    if primal(name) in TRAINED:
        source, cut = avals[primal(name)], separate_axes
        shape = q.shape[:cut] + source.shape[cut:]
        if source.sharding.mesh.empty:
            return reshaped(q if cut else source, shape, source.dtype, spec_of(q)[:cut])
        return reshaped(source, shape, source.dtype, spec_of(q)[:cut] + spec_of(source)[cut:])

    splits = {"T": spec_of(q)[-3], "H": spec_of(q)[-2]}
    spec = spec_of(q)[:-3] + tuple(splits.get(axis) for axis in axes_of(name))
    is_narrow_sum = OUTPUTS[primal(name)].types == "sum" and q.dtype != np.float64
    shape = output_shape(name, q.shape, avals["v"].shape)
    return reshaped(q, shape, np.float32 if is_narrow_sum else q.dtype, spec)
