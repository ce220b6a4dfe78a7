"""What one device computes: its share of a call, given how the call is split."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from trueattn._arrays import Arrays
from trueattn._distributed import ring
from trueattn._distributed.layout import Chunk, Ring, join_dropout_words, place_queries
from trueattn._operands import Scalars, axis_from_end, directions_of, key_count, saved_outputs
from trueattn.jax._backends.protocol import Backend
from trueattn.jax._call import Call, operand_axes, reshaped, result_type
from trueattn.jax._ops import OPS

MeshAxes: TypeAlias = tuple[Hashable, ...]


@dataclass(frozen=True)
class Split:
    """The mesh axes over which a call is split."""

    heads: MeshAxes = ()
    queries: MeshAxes = ()
    # Each device has all key heads, and needs only one of them.
    picks_key_head: bool = False
    # For each gradient, the axes whose devices each hold a part of its sum.
    sums: dict[str, MeshAxes] = field(default_factory=dict)


def run_shard(call: Call, backend: Backend, split: Split, operands: Sequence[Any]) -> list[Any]:
    # The caller's modes must not count here: positions in a long sequence need 64 bits.
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        arrays = call.named(operands)
        key_heads = arrays["k"].shape[-2]
        if split.picks_key_head:
            key_head = _index(split.heads) * key_heads // _size(split.heads)
            for name in filter(_has_key_heads, call.operands):
                axis = axis_from_end(name, "G")
                arrays[name] = lax.dynamic_slice_in_dim(arrays[name], key_head, 1, axis)
        results = _attend(call, backend, split, arrays)
        for name in call.results:
            if split.picks_key_head and _has_key_heads(name):
                mine = (
                    jnp.arange(key_heads).reshape(-1, *[1] * (-1 - axis_from_end(name, "G")))
                    == key_head
                )
                results[name] = jnp.where(mine, results[name], 0)
            if axes := split.sums.get(name):
                results[name] = lax.psum(OPS.widen(results[name]), axes).astype(results[name].dtype)
        return [results[name] for name in call.results]


def _has_key_heads(name: str) -> bool:
    return "G" in operand_axes(name)


def _run(
    call: Call, backend: Backend, arrays: Arrays, scalars: Scalars, wanted: Collection[str]
) -> Arrays:
    """The backward pass if `arrays` holds `d_out`, else the forward pass, or its tangent."""
    avals = {name: jax.typeof(array) for name, array in arrays.items()}
    results = {name: result_type(name, avals, call.separate_axes) for name in wanted}
    is_tangent = bool(directions_of(arrays))
    if "d_out" not in arrays:
        return (backend.tangent if is_tangent else backend.forward)(arrays, scalars, results)
    # Back ends give each pack its own gradient of the keys and values.
    batch = avals["q"].shape[:-3]
    each = {
        name: reshaped(x, (*batch, *x.shape[-3:]), x.dtype)
        for name, x in results.items()
        if name in ("d_k", "d_v") and call.form.packed and x.shape[:-3] != batch
    }
    gradients = (backend.tangent if is_tangent else backend.backward)(
        arrays, scalars, results | each
    )
    for name in each:
        shared = [axis for axis, size in enumerate(batch) if results[name].shape[axis] != size]
        total = OPS.widen(gradients[name]).sum(shared, keepdims=True)
        gradients[name] = total.astype(results[name].dtype)
    return gradients


def _index(axes: MeshAxes) -> Any:
    return lax.axis_index(axes).astype(jnp.int64) if axes else 0


def _size(axes: MeshAxes) -> int:
    return math.prod(map(lax.axis_size, axes))


def _attend(call: Call, backend: Backend, split: Split, arrays: Arrays) -> Arrays:
    q_len, scalars = arrays["q"].shape[-3], call.scalars
    kv_len = key_count(arrays["k"].shape, arrays.get("page_table"))
    if scalars.expressions and split.heads:
        first_head = _index(split.heads) * arrays["q"].shape[-2]
        arrays["head_origin"] = first_head.reshape([1] * arrays["entry_numbers"].ndim)
    if call.ring is not None:
        if directions_of(arrays):
            raise NotImplementedError(ring.NO_TANGENTS)
        device = _RingDevice(functools.partial(_run, call, backend), call.ring, call.ring_axis)
        chunks = (call.ring.chunks(device.rank, length) for length in (q_len, kv_len))
        arrays = _with_dropout_words(call, backend, split, arrays, *chunks)
        if "d_out" in arrays:
            return ring.backward(device, arrays, scalars, call.results)
        return ring.forward(device, arrays, scalars)

    queries = [Chunk(_index(split.queries) * q_len, 0, q_len)]
    arrays = _with_dropout_words(call, backend, split, arrays, queries, [Chunk(0, 0, kv_len)])
    if split.queries:
        arrays, scalars = place_queries(OPS, arrays, scalars, queries)
    return _run(call, backend, arrays, scalars, call.results)


def _with_dropout_words(
    call: Call,
    backend: Backend,
    split: Split,
    arrays: Arrays,
    queries: list[Chunk],
    keys: list[Chunk],
) -> Arrays:
    """Trades the seeds and origins for the words of this device's heads and tokens."""
    if "seeds" not in arrays:
        return arrays
    arrays = dict(arrays)
    seeds, origins = arrays.pop("seeds"), arrays.pop("origins")
    heads = 1 if call.shared_dropout else arrays["q"].shape[-2]
    first_head = 0 if call.shared_dropout else _index(split.heads) * heads
    starts: Arrays = {name: arrays[name] for name in ("q_starts", "kv_starts") if name in arrays}

    def make(query: Chunk, key: Chunk) -> Arrays:
        shift = jnp.array([0, first_head, query.first, key.first]).astype(jnp.uint32)
        shifted = origins + jnp.broadcast_to(shift, origins.shape)
        return backend.dropout_words(seeds, shifted, heads, query.size, key.size, starts)

    return arrays | join_dropout_words(OPS, queries, keys, make)


class _RingDevice:
    """A `ring.Device`. XLA overlaps a permutation with the work that does not depend on it."""

    ops = OPS

    def __init__(self, run: Callable[..., Arrays], layout: Ring, axis: Hashable) -> None:
        self._run, self._axis = run, axis
        self.ring, self.rank = layout, _index((axis,))

    def forward(self, inputs: Arrays, scalars: Scalars) -> Arrays:
        return self._run(inputs, scalars, saved_outputs(inputs["q"]))

    def backward(self, arrays: Arrays, scalars: Scalars, wanted: Collection[str]) -> Arrays:
        return self._run(arrays, scalars, wanted)

    def send(self, arrays: list[Arrays]) -> Callable[[], list[Arrays]]:
        pairs = [(rank, (rank + 1) % self.ring.devices) for rank in range(self.ring.devices)]
        received: list[Arrays] = lax.ppermute(arrays, self._axis, pairs)
        return lambda: received

    def repeat(self, start: int, stop: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        return lax.fori_loop(start, stop, step, state)

    def columns(self, array: Any, start: Any, size: int) -> Any:
        return lax.dynamic_slice_in_dim(array, start, size, -1)

    def with_columns(self, array: Any, start: Any, columns: Any) -> Any:
        return lax.dynamic_update_slice_in_dim(array, columns, start, -1)
