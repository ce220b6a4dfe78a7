"""DTensors in the drop-ins: above all torch_xla's `partition_spec` and `mesh`, as placements."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from trueattn.torch._distributed.agreement import share_error
from trueattn.torch._distributed.dtensor import groups_of


def _mesh_axes(entry: Any, mesh: DeviceMesh) -> list[int]:
    names = list(mesh.mesh_dim_names or ())
    axes = []
    for axis in entry if isinstance(entry, (tuple, list)) else [] if entry is None else [entry]:
        if axis not in names and axis not in range(mesh.ndim):
            raise ValueError(
                f"partition_spec names the axis {axis!r}; expected one of mesh's {names}, "
                f"or an index below {mesh.ndim}"
            )
        axes.append(names.index(axis) if axis in names else axis)
    return axes


def _sharded_dims(partition_spec: Sequence[Any], mesh: DeviceMesh, rank: int) -> dict[int, int]:
    """For each mesh axis of several ranks that the spec names, the axis of q that it shards."""
    if not isinstance(partition_spec, (tuple, list)) or len(partition_spec) != rank:
        raise ValueError(f"partition_spec is {partition_spec!r}; expected {rank} entries, like q")
    pairs = [
        (axis, dim) for dim, entry in enumerate(partition_spec) for axis in _mesh_axes(entry, mesh)
    ]
    if len(dict(pairs)) != len(pairs):
        raise ValueError(f"partition_spec is {partition_spec!r}; expected each mesh axis only once")
    dims = {axis: dim for axis, dim in pairs if mesh.size(axis) > 1}
    if any(dim >= rank - 2 for dim in dims.values()):
        raise NotImplementedError(
            f"partition_spec is {partition_spec!r}, which splits the length or the head size. "
            "torch_xla then lets each shard attend only to itself; for attention over the whole "
            "sequence use trueattn.torch.ring_attention"
        )
    return dims


def _distribute(x: Tensor, mesh: DeviceMesh, dims: dict[int, int], rank: int) -> DTensor:
    """Shards x, whose axes are the last ones of `rank`. An axis that broadcasts stays whole."""
    placements: list[Placement] = [Replicate()] * mesh.ndim
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, list(placements), run_check=False)
    for axis, dim in dims.items():
        own_dim = dim - (rank - x.ndim)
        if own_dim >= 0 and x.shape[own_dim] > 1:
            placements[axis] = Shard(own_dim)
    return x.redistribute(mesh, placements)


def share_with_mesh(error: Exception, mesh: object, q: object) -> None:
    """Makes the other ranks raise too, where they would have met this one in `attention`."""
    mesh = q.device_mesh if isinstance(q, DTensor) else mesh
    if torch.compiler.is_compiling() or not isinstance(mesh, DeviceMesh):
        return
    if mesh.get_coordinate() is not None:
        share_error(error, groups_of(mesh), q.device if isinstance(q, Tensor) else None)


def call_partitioned(
    attend: Callable[..., Tensor],
    tensors: Sequence[Any],
    partition_spec: Sequence[Any],
    mesh: object,
) -> Tensor:
    """Calls `attend` on q, k, v, the bias and two arrays of segment ids, sharded by the spec."""
    q = tensors[0]
    if mesh is None and isinstance(q, DTensor):
        mesh = q.device_mesh
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is {mesh!r}; partition_spec expects a torch.distributed.DeviceMesh")
    try:
        dims = _sharded_dims(partition_spec, mesh, q.ndim)
    except Exception as error:
        share_with_mesh(error, mesh, q)
        raise
    batch_dims = {axis: dim for axis, dim in dims.items() if dim < q.ndim - 3}
    layouts = [(dims, q.ndim)] * 4 + [(batch_dims, q.ndim - 2)] * 2
    sharded = [
        None if x is None else _distribute(x, mesh, *layout)
        for x, layout in zip(tensors, layouts, strict=True)
    ]
    out = _distribute(attend(*sharded), mesh, dims, q.ndim)
    return out if isinstance(q, DTensor) else out.full_tensor()
