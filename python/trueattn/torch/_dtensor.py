"""Attention on DTensors. Each rank attends for its part of q's batch, heads and queries."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from trueattn._arguments import AXES, HAS_Q_OFFSET, Inputs, Scalars
from trueattn.torch import _dropout, _operators
from trueattn.torch._agreement import check_ranks_agree, describe_call
from trueattn.torch._kernels import Tensors

# Axes are named by the letters of AXES, and batch axes by these.
_BATCH = "abcd"


def _split_axis(placement: Placement, names: str) -> str:
    """The axis that a placement cuts into contiguous parts. Any other, such as a sum, is undone."""
    for dim, name in enumerate(names):
        if type(placement) is Shard and placement.dim == dim:
            return name
    return ""


class _Partition:
    """Which axis of the problem each dimension of the mesh splits, if any."""

    def __init__(self, q: DTensor, kv_heads: int) -> None:
        self.mesh = q.device_mesh
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise ValueError("q's mesh does not hold this rank; expected a call on its ranks alone")
        self.coordinate = list(coordinate)
        self.batch = _BATCH[: q.ndim - 3]
        names = self.batch + AXES.q
        self.sizes = dict(zip(names, q.shape, strict=True))
        self.sizes["G"] = kv_heads
        self.splits = [_split_axis(placement, names[:-1]) for placement in q.placements]
        heads, ranks = self.sizes["H"], self.ranks("H")
        last = [size - 1 for size in self.mesh.shape]
        self.splits_kv_heads = kv_heads % ranks == 0 or (
            kv_heads == heads and self.span("H", last)[1] > 0
        )
        if not self.splits_kv_heads and (ranks % kv_heads or heads % ranks):
            # Some rank would get no head, or parts of two groups.
            self.splits = ["" if axis == "H" else axis for axis in self.splits]

    def ranks(self, axis: str) -> int:
        return math.prod(
            [self.mesh.size(dim) for dim, name in enumerate(self.splits) if name == axis]
        )

    def span(self, axis: str, coordinate: list[int]) -> tuple[int, int]:
        """The start and length of a rank's part of an axis, by the rule of `torch.chunk`."""
        start, length = 0, self.sizes[axis]
        for dim, name in enumerate(self.splits):
            if name == axis:
                step = (length + self.mesh.size(dim) - 1) // self.mesh.size(dim)
                skipped = min(step * coordinate[dim], length)
                start, length = start + skipped, min(step, length - skipped)
        return start, length

    def start(self, axis: str) -> int:
        return self.span(axis, self.coordinate)[0]

    def placements(self, shape: Sequence[int], axes: str) -> list[Placement]:
        """Those that give each rank what it needs of an array with these trailing axes."""
        names = self.batch + (axes.replace("G", "H") if self.splits_kv_heads else axes)
        names = names[len(names) - len(shape) :]
        return [
            Shard(names.index(axis))
            if axis and axis in names and (shape[names.index(axis)] != 1 or self.sizes[axis] == 1)
            else Replicate()
            for axis in self.splits
        ]

    def local(self, tensor: Tensor, axes: str) -> Tensor:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        placements = self.placements(tensor.shape, axes)
        # Ranks that share an array but split the work each hold a part of its gradient.
        of_gradient = [
            Partial() if axis and placement.is_replicate() else placement
            for axis, placement in zip(self.splits, placements, strict=True)
        ]
        local = tensor.redistribute(self.mesh, placements).to_local(grad_placements=of_gradient)
        if "G" in axes and "H" in self.splits and not self.splits_kv_heads:
            local = local.narrow(-2, self.start("H") * self.sizes["G"] // self.sizes["H"], 1)
        return local

    def join(self, local: Tensor, axes: str) -> DTensor:
        names = self.batch + axes
        shape = [self.sizes.get(name, size) for name, size in zip(names, local.shape, strict=True)]
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        placements = self.placements(shape, axes)
        return DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
        )


def attend(tensors: Tensors, scalars: Scalars, seed: Any, origin: Any, lse: bool) -> list[Tensor]:
    """The output and, on request, the LSE. Plain tensors count as replicated."""
    q, k = tensors[:2]
    partition = _Partition(q, max(k.shape[-2], 1))
    if not torch.compiler.is_compiling():
        _check_mesh(partition, tensors, scalars)
    _check_whole(tensors, scalars)
    local = [
        None if tensor is None else partition.local(tensor, axes or "")
        for tensor, axes in zip(tensors, AXES, strict=False)
    ]
    inputs: Inputs[Any] = Inputs(*local)
    if "T" in partition.splits:
        inputs, scalars = _from_query(partition.start("T"), inputs, scalars)
    words: Sequence[Tensor | None] = (None, None)
    if scalars.dropout > 0:
        seed = _common_seed(partition, seed, q.device)
        origin = _local_origin(partition, _dropout.check_origin(_whole(origin), q.device), inputs.q)
        words = _dropout.words(inputs.q, k.shape[-3], seed, origin)
    results = _operators.attend((*inputs[:-2], *words), scalars, lse)
    out = partition.join(results[0], "THE")
    return [out, partition.join(results[1], "HT")] if lse else [out]


def _check_mesh(partition: _Partition, tensors: Tensors, scalars: Scalars) -> None:
    """If any input must travel, first makes sure that the ranks agree on what they hold."""
    facts, travels = describe_call(tensors, scalars), False
    for name, axes, tensor in zip(Inputs._fields, AXES, tensors, strict=False):
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != partition.mesh:
                raise ValueError(
                    f"{name} is on {tensor.device_mesh}; expected q's {partition.mesh}"
                )
            facts[name] += f" placed as {tensor.placements}"
            pairs = zip(
                tensor.placements, partition.placements(tensor.shape, axes or ""), strict=True
            )
            travels |= any(not have.is_replicate() and have != need for have, need in pairs)
    if travels:
        check_ranks_agree(facts, partition.mesh.get_all_groups())


def _check_whole(tensors: Tensors, scalars: Scalars) -> None:
    """Validates the whole problem: a part can be right where the whole is wrong."""
    shapes = [
        None if x is None else torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors
    ]
    _operators.attend((*shapes, None, None), scalars._replace(dropout=0.0), False)


def _from_query(first: int, inputs: Inputs[Any], scalars: Scalars) -> tuple[Inputs[Any], Scalars]:
    """The arguments of a call whose query 0 is the whole problem's query `first`."""
    if inputs.q_lengths is not None:
        inputs = inputs._replace(q_lengths=inputs.q_lengths.long().clamp(min=first) - first)
    if inputs.q_offsets is not None:
        inputs = inputs._replace(q_offsets=inputs.q_offsets.long() + first)
    elif inputs.q_positions is None:
        scalars = scalars._replace(
            flags=scalars.flags | HAS_Q_OFFSET, q_offset=scalars.q_offset + first
        )
    return inputs, scalars


def _whole(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_whole(item) for item in value]
    return value.full_tensor() if isinstance(value, DTensor) else value


def _common_seed(partition: _Partition, seed: Any, device: torch.device) -> Any:
    own: Any = _dropout.check_seed(_whole(seed), device)
    if seed is not None:
        return own
    # Every rank draws, so that equal generators stay equal, and the first one's draw counts.
    share = own * int(sum(partition.coordinate) == 0)
    return DTensor.from_local(
        share, partition.mesh, [Partial()] * partition.mesh.ndim
    ).full_tensor()


def _local_origin(partition: _Partition, origin: Any, q: Tensor) -> tuple[int, ...] | Tensor:
    # The mask counts batch entries in row-major order. If an inner batch axis is split, the
    # distance from a local entry's number to its global one differs from entry to entry.
    shift: Any = 0
    local_stride = whole_stride = 1
    for dim in reversed(range(len(partition.batch))):
        axis = partition.batch[dim]
        shift = shift + partition.start(axis) * whole_stride
        if any(inner in partition.splits for inner in partition.batch[dim + 1 :]):
            index = torch.arange(q.shape[dim], device=q.device).view(-1, *[1] * (q.ndim - 4 - dim))
            shift = shift + index * (whole_stride - local_stride)
        local_stride, whole_stride = (
            local_stride * q.shape[dim],
            whole_stride * partition.sizes[axis],
        )
    return _dropout.shift_origin(
        origin, (shift, partition.start("H"), partition.start("T"), 0), q.device
    )
