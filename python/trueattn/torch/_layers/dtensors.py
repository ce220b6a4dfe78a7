"""The layers on DTensors.

The input stays sharded along the axes whose parts are independent, and is gathered along the
others. Plain tensors among the arguments count as replicated.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from trueattn._operands import replaced
from trueattn.torch._conventions import score_dtype
from trueattn.torch._distributed.joining import from_local, replicated
from trueattn.torch._distributed.placements import fix_sizes_of_static_shards
from trueattn.torch._layers import cross_entropy
from trueattn.torch._layers.base import Layer, Sharding, selected_axes


def run(layer: Layer[Any], call: Any) -> list[Any]:
    mesh, wholes = _check(layer, call)
    sharding = layer.sharding(call)
    splits = [_split(call, sharding, dim) for dim in range(mesh.ndim)]
    local = [
        None if tensor is None else _local(replicated(tensor, mesh), splits, axes)
        for tensor, axes in zip(call, sharding.tensors, strict=False)
    ]
    outputs = layer(layer.arguments(*local, *call[len(local) :]))
    return [
        None if axes is None else _joined(output, whole.shape, mesh, _placements(splits, axes))
        for output, whole, axes in zip(outputs, wholes, sharding.outputs, strict=True)
    ]


def run_cross_entropy(layer: Layer[cross_entropy.Call], call: cross_entropy.Call) -> list[Any]:
    """Each rank's rows give their losses, which are reduced in the type of the sums."""
    mesh, _ = _check(layer, call)
    dense = call.target.is_floating_point()
    if not dense:
        call = replaced(call, target=_whole(call.target))
        _check_classes(call)
    each = replaced(
        call, input=replicated(call.input, mesh), reduction=cross_entropy.NONE, wide_loss=True
    )
    loss, _ = run(layer, each)
    if call.reduction != cross_entropy.NONE:
        total = loss.sum().redistribute(mesh, [Replicate()] * mesh.ndim)
        if call.reduction == cross_entropy.MEAN:
            total = total / (loss.numel() if dense else replicated(_total_weight(call), mesh))
        loss = total
    return [loss.to(cross_entropy.loss_type(call)), None]


def _split(call: Any, sharding: Sharding, mesh_dim: int) -> int | None:
    """The axis that a dimension of the mesh splits: the input's, or else one that it lacks."""
    of_input = sharding.tensors[0]
    for index, (tensor, axes) in enumerate(zip(call, sharding.tensors, strict=False)):
        part = tensor.placements[mesh_dim] if isinstance(tensor, DTensor) else None
        if type(part) is Shard:
            axis = axes[part.dim]
            if axis in sharding.independent and (index == 0 or axis not in of_input):
                return axis
    return None


def _total_weight(call: cross_entropy.Call) -> Tensor:
    counts, dtype = call.target != call.ignore_index, score_dtype(call.input)
    if call.weight is None:
        return counts.sum(dtype=dtype)
    weight = _whole(call.weight).detach().to(dtype)
    return torch.where(counts, weight[call.target.clamp(0, len(weight) - 1)], 0).sum()


def _check_classes(call: cross_entropy.Call) -> None:
    """Raises on all ranks what the CPU's kernel would raise on one, while the others waited."""
    if torch.compiler.is_compiling() or not call.target.is_cpu:
        return
    classes = math.prod(call.input.shape[axis] for axis in selected_axes(call.input, call.axes))
    target = call.target
    wrong = target[((target < 0) | (target >= classes)) & (target != call.ignore_index)]
    if wrong.numel():
        raise ValueError(
            f"target holds {int(wrong[0])}; expected a class in [0, {classes}), or ignore_index"
        )


def _check(layer: Layer[Any], call: Any) -> tuple[DeviceMesh, Sequence[Tensor]]:
    """Validates the whole call, and gives its mesh and meta tensors like its outputs."""
    tensors = dict(zip(layer.tensors, call, strict=False))
    (first, mesh), *others = [
        (name, x.device_mesh) for name, x in tensors.items() if isinstance(x, DTensor)
    ]
    for name, other in others:
        if other != mesh:
            raise ValueError(f"{name} is on {other}; expected {first}'s {mesh}")
    device = tensors[first].device
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor) and torch.compiler.is_compiling():
            fix_sizes_of_static_shards(tensor)
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; expected {first}'s {device}")
    shapes = [
        None if x is None else torch.empty(x.shape, dtype=x.dtype, device="meta")
        for x in tensors.values()
    ]
    return mesh, layer(layer.arguments(*shapes, *call[len(shapes) :]))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _placements(splits: Sequence[int | None], axes: Sequence[int]) -> list[Placement]:
    return [
        Shard(axes.index(axis)) if axis is not None and axis in axes else Replicate()
        for axis in splits
    ]


def _local(tensor: DTensor, splits: Sequence[int | None], axes: Sequence[int]) -> Tensor:
    placements = _placements(splits, axes)
    # Ranks that share a tensor but split the work each hold a part of its gradient.
    of_gradient = [
        Partial() if axis is not None and placement.is_replicate() else placement
        for axis, placement in zip(splits, placements, strict=True)
    ]
    return tensor.redistribute(placements=placements).to_local(grad_placements=of_gradient)


def _joined(
    local: Tensor, shape: torch.Size, mesh: DeviceMesh, placements: Sequence[Placement]
) -> DTensor:
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return from_local(local.contiguous(), mesh, placements, shape=shape, stride=strides)
