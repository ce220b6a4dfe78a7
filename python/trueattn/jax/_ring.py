"""Sequences that are split over a mesh axis."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from trueattn._arrays import Arrays, narrow
from trueattn._distributed import layout, merge
from trueattn._distributed.layout import Order, Ring, pad_for_ring
from trueattn._operands import Inputs, axis_from_end
from trueattn.jax import _private
from trueattn.jax._attention import (
    Operand,
    Options,
    as_returned,
    check_keywords,
    results_of,
    run_checked,
)
from trueattn.jax._backends.choice import chosen_name
from trueattn.jax._call import Call, spec_of
from trueattn.jax._inputs import read_arguments, read_array
from trueattn.jax._ops import OPS
from trueattn.jax._validation import validate


@overload
def ring_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    axis_name: Hashable,
    order: Order = "contiguous",
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Array: ...
@overload
def ring_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    axis_name: Hashable,
    order: Order = "contiguous",
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...
def ring_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    axis_name: Hashable,
    order: Order = "contiguous",
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """`attention` over a sequence that is split along a mesh axis, around which the keys travel.

    Inside `shard_map` over that axis, the arrays are this device's shards; a bias or mask has its
    rows and all columns. Elsewhere they are whole, and the mesh is that of `jax.set_mesh`, of q
    or of `with mesh:`.

    Args:
        axis_name: The mesh axis.
        order: How every axis that counts tokens is dealt out. "zigzag", as made by `to_zigzag`,
            gives each device the same causal work.
        options: Those of `attention`. Offsets, positions, lengths and the dropout origin refer to
            the whole sequence in its natural order. If it was padded, pass `kv_lengths`. Whole
            arrays in contiguous order may have any length.

    Returns:
        What `attention` returns, split and ordered like q.
    """
    check_keywords("ring_attention", options)
    arguments = {"q": q, "k": k, "v": v, "return_lse": return_lse, **options}
    return attend_in_ring(arguments, axis_name, order, results_of(arguments))


def attend_in_ring(
    arguments: Mapping[str, Any], axis_name: Hashable, order: Order, results: tuple[str, ...]
) -> Any:
    """`ring_attention`, given its arguments and the C ABI's outputs by name."""
    arrays, scalars = read_arguments(arguments)
    Ring.check_options(arrays.get("page_table"), scalars)
    mesh = mesh_with_axis("axis_name", axis_name, arrays["q"])
    if isinstance(mesh, Mesh):
        arrays["q"] = _placed_on(mesh, arrays["q"])
    ring = Ring(mesh.shape[axis_name], order)
    call = Call(scalars, (), results, chosen_name(), ring=ring, ring_axis=axis_name)
    run = _on_shards if axis_name in mesh.manual_axes else _on_whole
    return as_returned(run(arrays, call, ring), call)


def mesh_with_axis(name: str, axis: Hashable, q: Any) -> Mesh | AbstractMesh:
    """The mesh of `shard_map` or `jax.set_mesh`, else of q, else of the older `with mesh:`."""
    meshes = [jax.sharding.get_abstract_mesh(), jax.typeof(q).sharding.mesh]
    meshes += _private.legacy_meshes()
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    if axis not in mesh.axis_names:
        raise ValueError(
            f"{name} is {axis!r}; expected an axis of the mesh of shard_map, jax.set_mesh, q or"
            f" `with mesh:`, which has {mesh.axis_names}"
        )
    return mesh


def _placed_on(mesh: Mesh, q: Any) -> Any:
    """`with mesh:` alone gives a program neither its devices nor its arrays a mesh."""
    if mesh.explicit_axes or not isinstance(q, jax.core.Tracer):
        return jax.device_put(q, NamedSharding(mesh, PartitionSpec()))
    anywhere = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * q.ndim)
    return jax.lax.with_sharding_constraint(q, NamedSharding(mesh, anywhere))


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _on_shards(arrays: Arrays, call: Call, ring: Ring) -> Arrays:
    validate(arrays, call.scalars, ring)
    return run_checked(arrays, call)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _on_whole(arrays: Arrays, call: Call, ring: Ring) -> Arrays:
    validate(arrays, call.scalars)
    q_len, kv_len = arrays["q"].shape[-3], arrays["k"].shape[-3]
    for name, length in (("q", q_len), ("k", kv_len)):
        if ring.order == "zigzag" and length % (2 * ring.devices):
            raise ValueError(
                f"{name} has {length} tokens; zigzag order on {ring.devices} devices expects a"
                f" multiple of {2 * ring.devices}, as to_zigzag gives"
            )
    if ring.devices == 1:
        return run_checked(arrays, replace(call, ring=None, ring_axis=None))

    inputs = {name: x for name, x in arrays.items() if name in Inputs._fields}
    padded = pad_for_ring(OPS, inputs, ring.devices)
    results = run_checked(arrays | padded, call)
    return {name: narrow(x, axis_from_end(name, "T"), 0, q_len) for name, x in results.items()}


def merge_attention(outs: Sequence[Operand], lses: Sequence[Operand]) -> tuple[Array, Array]:
    """Joins attentions of the same queries over disjoint keys into the one over all of them.

    It is differentiable, and works in float32, or in float64 for float64. Give `sinks` to only one
    of the calls.

    Args:
        outs: Each call's output, (B, T, H, E).
        lses: Each call's LSE, (B, H, T).

    Returns:
        The output and the LSE.
    """
    parts = [
        [jnp.asarray(read_array(f"{name}[{index}]", x)) for index, x in enumerate(arrays)]
        for name, arrays in (("outs", outs), ("lses", lses))
    ]
    return merge.merge_attention(OPS, *parts)


def to_zigzag(x: Operand, devices: int, *, axis: int) -> Array:
    """Reorders an axis of tokens so that its equal shards have equal causal work.

    The axis is padded with zeros to a multiple of `2 * devices` and cut into that many chunks.
    Shard r gets the r-th chunk from the start and the r-th from the end.
    """
    return _reorder(lambda x: layout.to_zigzag(OPS, x, devices, axis), x, axis)


def from_zigzag(x: Operand, devices: int, *, axis: int, length: int | None = None) -> Array:
    """Undoes `to_zigzag`. `length`, the original one, drops the padding."""
    return _reorder(lambda x: layout.from_zigzag(OPS, x, devices, axis, length), x, axis)


def _reorder(reorder: Callable[[Array], Array], x: Operand, axis: int) -> Array:
    """An axis that is explicitly sharded cannot be sliced, so XLA is left to move its tokens."""
    array = jnp.asarray(read_array("x", x))
    aval = jax.typeof(array)
    spec = list(spec_of(aval))
    if not any(spec):
        return reorder(array)
    length = jax.eval_shape(reorder, jax.ShapeDtypeStruct(aval.shape, aval.dtype)).shape[axis]
    if length * aval.sharding.shard_shape(aval.shape)[axis] % max(aval.shape[axis], 1) == 0:
        reorder = jax.sharding.auto_axes(reorder, out_sharding=aval.sharding)
    else:
        # The devices do not divide the new length.
        spec[axis] = None
        array = jax.reshard(array, NamedSharding(aval.sharding.mesh, PartitionSpec(*spec)))
    return reorder(array)
