"""Splits a call over a mesh by batch, heads and queries.

Axes that must be split alike share a *factor*: "b0", "b1" and so on for the batch axes, and "H",
"G", "T" and "S". Keys are split only in a ring, and packed tokens never.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from trueattn._distributed.layout import PAIRWISE
from trueattn._operands import TRAINED, primal
from trueattn.jax import _private
from trueattn.jax._backends.protocol import Backend
from trueattn.jax._call import Call, operand_axes, spec_of
from trueattn.jax._distributed.local import MeshAxes, Split, run_shard


def run(call: Call, backend: Backend, devices: int, result_avals: Any, *operands: Any) -> list[Any]:
    """The body of a primitive, in a program for this many devices."""
    avals = [*map(jax.typeof, operands), *result_avals]
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    if call.ring is not None and devices < call.ring.devices:
        raise ValueError(
            f"the ring has {call.ring.devices} devices, but the program has {devices}; expected"
            " arrays on its mesh"
        )
    if mesh.are_all_axes_manual or (devices == 1 and mesh.empty):
        return run_shard(call, backend, Split(), operands)
    factors = _Factors(call, avals)
    # Within shard_map, XLA tells how an array is tiled but not by which mesh axes. That is clear
    # only if one is left.
    ambiguous = mesh.manual_axes and len(_free_axes(mesh)) != 1
    # One device needs no partitioner, but Pallas and types with a mesh need manual axes.
    if devices == 1 or ambiguous or (mesh.explicit_axes and not mesh.auto_axes):
        return _run_by_types(factors, backend, mesh, avals, operands)
    return _run_by_partitioner(factors, backend, mesh, result_avals, operands)


class _Factors:
    def __init__(self, call: Call, avals: Sequence[Any]) -> None:
        self.call, self.names = call, (*call.operands, *call.results)
        q, k = (avals[self.names.index(name)].shape for name in "qk")
        self._batch = [f"b{axis}" for axis in range(len(q) - 3)]
        self.sizes: dict[str, int] = dict(zip((*self._batch, "T", "H"), q, strict=False))
        self.sizes |= {"G": k[-2]} | ({} if call.ring is None else {"S": k[-3]})
        if call.form.packed:
            del self.sizes["T"]
        # For each array, the factor of each axis; None where the axis stays whole.
        self.of_arrays = [
            self._of_array(name, aval.shape) for name, aval in zip(self.names, avals, strict=True)
        ]

    def _of_array(self, name: str, shape: Sequence[int]) -> list[str | None]:
        axes = operand_axes(name, self.call.form)
        axes = axes.replace("S", "_") if primal(name) in PAIRWISE else axes
        return [
            factor if size == self.sizes.get(factor) and size > 1 else None
            for factor, size in zip((*self._batch, *axes), shape, strict=True)
        ]

    def rule(self, mesh: Any) -> tuple[str, dict[str, Any]]:
        """The factors in the notation of Shardy, which propagates shardings along them."""
        heads, groups = self.sizes["H"], self.sizes["G"]
        words, options = {}, {}
        if groups == heads:
            words = {"G": "H"}
        # Left to follow the heads, the key heads could end up on a part of a mesh axis.
        elif groups > 1 and all(groups % n == 0 for n in mesh.axis_sizes if heads % n == 0):
            words, options = {"H": "(G R)"}, {"R": heads // groups}
        terms = [
            " ".join(
                words.get(factor, factor) if factor else f"whole{array}_{axis}"
                for axis, factor in enumerate(factors)
            )
            for array, factors in enumerate(self.of_arrays)
        ]
        count = len(self.call.operands)
        return f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}", options

    def plan(
        self, mesh: Any, given: Sequence[Sequence[MeshAxes]]
    ) -> tuple[list[PartitionSpec], Split]:
        """How each operand and result is to be sharded, to move the least of what is `given`."""
        chosen = self._choose(mesh, given)
        heads = chosen.get("H", ())
        picks_key_head = False
        if self.sizes["G"] % _devices(mesh, heads) == 0:
            chosen["G"] = heads
        else:
            picks_key_head = self.sizes["G"] > 1

        specs, sums = [], {}
        for name, factors in zip(self.names, self.of_arrays, strict=True):
            splits = [chosen.get(factor or "", ()) for factor in factors]
            specs.append(PartitionSpec(*(axes or None for axes in splits)))
            if name in self.call.results and primal(name) in TRAINED:
                lacking = set().union(*chosen.values()).difference(*splits)
                sums[name] = tuple(axis for axis in mesh.axis_names if axis in lacking)
        return specs, Split(heads, chosen.get("T", ()), picks_key_head, sums)

    def _choose(self, mesh: Any, given: Sequence[Sequence[MeshAxes]]) -> dict[str, MeshAxes]:
        """Each factor follows the first array that splits it in a way that can be kept."""
        chosen: dict[str, MeshAxes] = {}
        if self.call.ring is not None:
            ring = () if self.call.ring_axis in mesh.manual_axes else (self.call.ring_axis,)
            chosen = {"T": ring, "S": ring}
        for factors, splits in zip(self.of_arrays, given, strict=True):
            for factor, axes in zip(factors, splits, strict=True):
                factor = "H" if factor == "G" else factor
                if factor is None or factor in chosen:
                    continue
                taken = set().union(*chosen.values())
                axes = tuple(axis for axis in axes if axis not in taken)
                while axes and not self._can_split(factor, _devices(mesh, axes)):
                    axes = axes[:-1]
                if axes:
                    chosen[factor] = axes
        return chosen

    def _can_split(self, factor: str, parts: int) -> bool:
        groups = self.sizes["G"]
        # A device must get whole groups of heads, or heads of one group.
        if factor == "H" and groups % parts and parts % groups:
            return False
        return self.sizes[factor] % parts == 0


def _free_axes(mesh: Any) -> dict[str, int]:
    """The sizes of the mesh axes that no enclosing shard_map has split."""
    return {axis: n for axis, n in mesh.shape.items() if n > 1 and axis not in mesh.manual_axes}


def _devices(mesh: Any, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _run_by_types(
    factors: _Factors, backend: Backend, mesh: Any, avals: Sequence[Any], operands: Sequence[Any]
) -> list[Any]:
    """Types tell how arrays are sharded over explicit mesh axes. Other axes are gathered."""
    given = [[_as_axes(entry) for entry in spec_of(aval)] for aval in avals]
    specs, split = factors.plan(mesh, given)
    count = len(operands)

    def reshard(arrays: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
        explicit = [
            PartitionSpec(
                *(tuple(x for x in _as_axes(entry) if x in mesh.explicit_axes) for entry in spec)
            )
            for spec in specs
        ]
        return list(jax.reshard(list(arrays), explicit) if mesh.explicit_axes else arrays)

    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.shard_map(
            functools.partial(run_shard, factors.call, backend, split),
            in_specs=(specs[:count],),
            out_specs=specs[count:],
            axis_names={*mesh.explicit_axes, *mesh.auto_axes},
            check_vma=False,
        )(reshard(operands, specs[:count]))
        return reshard(results, [spec_of(aval) for aval in avals[count:]])


def _as_axes(entry: Any) -> MeshAxes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _run_by_partitioner(
    factors: _Factors, backend: Backend, typed_mesh: Any, result_avals: Any, operands: Sequence[Any]
) -> list[Any]:
    """With automatic mesh axes, XLA settles the shardings and calls back while it compiles."""
    count = len(operands)

    def partition(program_mesh: Any, operand_types: Any, result_types: Any) -> Any:
        # JAX does not pass the mesh on from an enclosing shard_map.
        mesh = typed_mesh if program_mesh.empty else program_mesh
        free = mesh
        if mesh.manual_axes:
            free = AbstractMesh(tuple(_free_axes(mesh).values()), tuple(_free_axes(mesh)))
        given = [_decode(free, x.sharding, x.ndim) for x in (*operand_types, *result_types)]
        specs, split = factors.plan(mesh, given)
        shardings = [NamedSharding(free, spec) for spec in specs]

        def shard(*operands: Any) -> list[Any]:
            return run_shard(factors.call, backend, split, operands)

        return mesh, shard, shardings[count:], tuple(shardings[:count])

    def unpartitioned(*operands: Any) -> Any:
        """Only tells the results' types: no such target exists."""
        return jax.ffi.ffi_call("trueattn_unpartitioned", list(result_avals))(*operands)

    partitioned = custom_partitioning(unpartitioned)
    partitioned.def_partition(
        partition, decode_shardings=False, sharding_rule=lambda *_: factors.rule(typed_mesh)
    )
    return list(partitioned(*operands))


def _decode(mesh: Any, sharding: Any, rank: int) -> list[MeshAxes]:
    """The mesh axes of each axis.

    XLA may split by a part of a mesh axis, on which JAX's own decoding raises. Such an axis is
    left out.
    """
    tiling = _private.hlo_sharding(sharding, rank)
    if not tiling.is_tiled():
        return [()] * rank
    places = np.argsort(tiling.tile_assignment_devices()).reshape(mesh.axis_sizes)
    decoded = []
    for tiles in np.unravel_index(places, tiling.tile_assignment_dimensions())[:rank]:
        steps: dict[Hashable, int] = {}
        for index, name in enumerate(mesh.axis_names):
            differences = np.unique(np.diff(tiles, axis=index))
            if len(differences) == 1 and differences[0] > 0:
                steps[name] = differences[0]
        decoded.append(tuple(sorted(steps, key=steps.__getitem__, reverse=True)))
    return decoded
