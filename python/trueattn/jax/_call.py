"""What a primitive is told about a call, and the shapes and types of its results.

Arrays go by the C ABI's field names. Every one has all of q's batch axes, of size 1 if shared.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from trueattn._arguments import AXES, CPU, Layout, Scalars
from trueattn._distributed.layout import Ring

TRAINABLE = ("q", "k", "v", "bias", "sinks")
OUTPUTS = ("out", "out_residue", "lse", "row_stats")

_AXES = AXES._asdict() | {
    "seeds": "2",  # The high and the low word.
    "origins": "4",  # Each entry's own: its batch index is already added.
    "out": "THE",
    "out_residue": "THE",
    "lse": "HT",
    "row_stats": "HT2",
}


@dataclass(frozen=True)
class Call:
    scalars: Scalars
    operands: tuple[str, ...]
    results: tuple[str, ...]
    # On this many leading axes a gradient is not summed, even if its input is shared.
    separate_axes: int = 0
    # All heads use the dropout mask of the first.
    shared_dropout: bool = False
    ring: Ring | None = None
    ring_axis: Hashable = None

    def named(self, operands: Any) -> dict[str, Any]:
        return dict(zip(self.operands, operands, strict=True))


def primal(name: str) -> str:
    """The array of which this is the gradient, or else the array itself."""
    return name.removeprefix("d_")


def axes_of(name: str) -> str:
    """A letter for each axis after the batch axes."""
    axes: str = _AXES[primal(name)]
    return axes


def layout_of(name: str, array: Any, device: tuple[int, int] = (CPU, 0)) -> Layout:
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise TypeError(f"{name} has shape {array.shape}; expected sizes that are not symbolic")
    return Layout(array.dtype.name, array.shape, None, device)


def saved_outputs(q: Any) -> tuple[str, ...]:
    """What the backward pass needs from the forward pass."""
    return ("out", "out_residue", "row_stats") if q.dtype.itemsize == 2 else ("out", "row_stats")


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
    if primal(name) in TRAINABLE:
        source, cut = avals[primal(name)], separate_axes
        shape = q.shape[:cut] + source.shape[cut:]
        if source.sharding.mesh.empty:
            return reshaped(q if cut else source, shape, source.dtype, spec_of(q)[:cut])
        return reshaped(source, shape, source.dtype, spec_of(q)[:cut] + spec_of(source)[cut:])

    sizes = {"T": q.shape[-3], "H": q.shape[-2], "E": avals["v"].shape[-1], "2": 2}
    splits = {"T": spec_of(q)[-3], "H": spec_of(q)[-2]}
    axes = axes_of(name)
    shape = q.shape[:-3] + tuple(sizes[axis] for axis in axes)
    spec = spec_of(q)[:-3] + tuple(splits.get(axis) for axis in axes)
    dtype = q.dtype if "E" in axes or q.dtype == np.float64 else np.float32
    return reshaped(q, shape, dtype, spec)
