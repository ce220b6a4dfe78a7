"""Attention on DTensors. Each rank attends for its part of q's batch, heads and queries.

Plain tensors among the inputs count as replicated. Importing this module does not import
`torch.distributed.tensor`, which is slow, and which some builds lack.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from trueattn._arguments import AXES, HAS_Q_OFFSET, Inputs, Scalars
from trueattn._distributed.layout import FARTHEST, PAIRWISE, Order, Ring, token_axis
from trueattn.torch._distributed import agreement, comparison, ring_operators
from trueattn.torch._distributed.comparison import Dropout
from trueattn.torch._operators import attention as _operators
from trueattn.torch._operators import dropout as _dropout
from trueattn.torch._operators.inputs import is_dtensor, refuse_dtensors
from trueattn.torch._operators.kernels import Tensors

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from trueattn.torch._distributed.placements import Partition

_NOTHING = contextlib.nullcontext()


def errors_reach_all_ranks(*tensors: Any) -> contextlib.AbstractContextManager[None]:
    """For a drop-in's own checks, which come before `attention` compares the ranks' calls.

    If one of `tensors` is a DTensor, an error in the block raises on all ranks of its mesh. The
    block may hold the call of `attention`, but no collective before it. It may be nested.
    """
    for tensor in tensors:
        if type(tensor) is not Tensor and is_dtensor(tensor):
            return _NOTHING if torch.compiler.is_compiling() else _sharing_errors(tensor)
    return _NOTHING


@contextlib.contextmanager
def _sharing_errors(tensor: Any) -> Iterator[None]:
    before = agreement.comparisons_so_far()
    try:
        yield
    except Exception as error:
        if agreement.comparisons_so_far() == before:  # Else the others no longer wait.
            fail(error, tensor, None, None)
        raise


def attend(tensors: Tensors, scalars: Scalars, seed: Any, origin: Any, lse: bool) -> list[Tensor]:
    """The output and, on request, the LSE."""
    try:
        partition, dropout = _read(tensors, scalars, seed, origin, None)
    except Exception as error:
        return fail(error, *tensors[:3])
    inputs = _local_inputs(partition, tensors, scalars, dropout, None)
    first = partition.start("T")
    if "T" in partition.splits:
        inputs, scalars = _from_query(first, inputs, scalars)
    words: Sequence[Tensor | None] = (None, None)
    if dropout is not None:
        seed = _common_seed(partition, dropout.seed, inputs.q.device)
        origin = _local_origin(partition, dropout.origin, inputs.q, first)
        words = _dropout.words(inputs.q, inputs.k.shape[-3], seed, origin)
    return _join(partition, _operators.attend((*inputs[:-2], *words), scalars, lse), lse)


def attend_in_ring(
    tensors: Tensors, scalars: Scalars, seed: Any, origin: Any, lse: bool, order: Order
) -> list[Tensor]:
    """The same, with the keys going around the mesh dimension that splits the queries."""
    try:
        Ring(1, order)
        partition, dropout = _read(tensors, scalars, seed, origin, order)
    except Exception as error:
        return fail(error, *tensors[:3])
    inputs = _local_inputs(partition, tensors, scalars, dropout, order)
    real_queries = inputs.q.shape[-3]
    if order == "contiguous":
        inputs = _pad_shards(inputs, Inputs(*tensors), partition.ranks("T"))
        inputs, scalars = _from_query(0, inputs, scalars)
    if dropout is not None:
        seed = _common_seed(partition, dropout.seed, inputs.q.device)
        origin = _local_origin(partition, dropout.origin, inputs.q, 0)
    group = partition.mesh.get_group(partition.splits.index("T"))
    out, log_sums = ring_operators.attend(inputs[:-2], scalars, seed, origin, group, order)
    return _join(partition, [out[..., :real_queries, :, :], log_sums[..., :real_queries]], lse)


def fail(error: Exception, q: Any, k: Any, v: Any) -> list[Tensor]:
    """`comparison.fail` for the ranks of the mesh of q, or else of k or v."""
    meshes = [x.device_mesh for x in (q, k, v) if is_dtensor(x)]
    if not meshes or meshes[0].get_coordinate() is None:
        raise error
    return comparison.fail(error, groups_of(meshes[0]), q, v)


def agree_on_fallback(q: Any, reason: str) -> Tensor:
    """Meets any rank that serves the call which this one cannot. The result is `compare`'s."""
    mesh, notes = q.device_mesh, {agreement.FALLBACK: reason}
    groups = [] if mesh.get_coordinate() is None else groups_of(mesh)
    return comparison.compare(groups, q.device, comparison.NO_SCALARS, None, notes=notes)


def groups_of(mesh: DeviceMesh) -> list[dist.ProcessGroup]:
    return [mesh.get_group(dim) for dim in range(mesh.ndim)]


def _read(
    tensors: Tensors, scalars: Scalars, seed: Any, origin: Any, order: Order | None
) -> tuple[Partition, Dropout | None]:
    """Makes the checks that need no other rank. `order` is None outside a ring."""
    from trueattn.torch._distributed.placements import Partition

    q, k = tensors[:2]
    if not is_dtensor(q):
        refuse_dtensors(tensors)
    partition = Partition(q, k, ring=order is not None)
    if order is not None and partition.splits.count("T") != 1:
        raise ValueError(
            f"q is placed as {q.placements}; expected one mesh dimension to shard its tokens"
        )
    for name, tensor in zip(Inputs._fields, tensors, strict=False):
        if tensor is None:
            continue
        if is_dtensor(tensor) and tensor.device_mesh != partition.mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh}; expected q's {partition.mesh}")
        if not torch.compiler.is_compiling():
            with torch.no_grad():
                own = tensor.to_local() if is_dtensor(tensor) else tensor
            ring_operators.check_readable(name, own)
        # A plain tensor on another kind of device is moved to the mesh's.
        if tensor.device != q.device and (tensor.device.type in (q.device.type, "meta")):
            raise ValueError(f"{name} is on {tensor.device}; expected q's {q.device}")
    if not scalars.dropout > 0:
        return partition, None
    return partition, comparison.read_dropout(scalars, _whole(seed), _whole(origin), q.device)


def _local_inputs(
    partition: Partition,
    tensors: Tensors,
    scalars: Scalars,
    dropout: Dropout | None,
    order: Order | None,
) -> Inputs[Any]:
    """This rank's part of each input, once all ranks are known to make the same valid call."""
    from trueattn.torch._distributed.placements import describe_placements

    problem = {n: x for n, x in zip(Inputs._fields, tensors, strict=False) if x is not None}
    notes, values = {"order": str(order)}, {}
    for name, tensor in problem.items():
        is_replicated = True
        if is_dtensor(tensor):
            notes[f"the placement of {name}"] = describe_placements(tensor)
            is_replicated = all(placement.is_replicate() for placement in tensor.placements)
        if tensor.requires_grad and torch.is_grad_enabled():
            notes[f"the need for a gradient of {name}"] = "True"
        # Those with more axes would take as long to compare as to use.
        if is_replicated and len(getattr(AXES, name)) <= 1:
            values[name] = tensor.to_local() if is_dtensor(tensor) else tensor
    agreed = comparison.compare(
        groups_of(partition.mesh), tensors[0].device, scalars, dropout, problem, values, notes
    )
    local = [
        None if tensor is None else partition.local(tensor, axes or "")
        for tensor, axes in zip(tensors, AXES, strict=False)
    ]
    inputs: Inputs[Any] = Inputs(*local)
    return inputs._replace(q=inputs.q * agreed) if torch.compiler.is_compiling() else inputs


def _join(partition: Partition, results: Sequence[Tensor], lse: bool) -> list[Tensor]:
    out = partition.join(results[0], "THE")
    return [out, partition.join(results[1], "HT")] if lse else [out]


def _pad_shards(inputs: Inputs[Any], whole: Inputs[Any], ranks: int) -> Inputs[Any]:
    """Makes the shards equally long. Only the last ones are short, so all padding comes last."""
    q_len, kv_len = whole.q.shape[-3], whole.k.shape[-3]
    if q_len % ranks == 0 and kv_len % ranks == 0:
        return inputs
    queries, keys = (q_len + ranks - 1) // ranks, (kv_len + ranks - 1) // ranks

    def pad(tensor: Tensor, axis: int, size: int) -> Tensor:
        missing = size - tensor.shape[axis]
        return (
            torch.nn.functional.pad(tensor, (0, 0) * (-1 - axis) + (0, missing))
            if missing
            else tensor
        )

    padded = []
    for name, axes, tensor in zip(Inputs._fields, AXES, inputs, strict=True):
        axis = token_axis(name)
        if name in ("q_lengths", "kv_lengths"):
            limit = q_len if name == "q_lengths" else kv_len
            default = torch.full((), limit, device=inputs.q.device)
            tensor = default if tensor is None else tensor.clamp(max=limit)
        elif tensor is not None and name in PAIRWISE:
            rows, columns = [-1, -1, *getattr(whole, name).shape][-2:]
            tensor = pad(tensor, -2, queries) if rows == q_len else tensor
            tensor = pad(tensor, -1, keys * ranks) if columns > 1 else tensor
        elif tensor is not None and axis is not None:
            tensor = pad(tensor, axis, queries if "T" in (axes or "") else keys)
        padded.append(tensor)
    return Inputs(*padded)


def _from_query(first: int, inputs: Inputs[Any], scalars: Scalars) -> tuple[Inputs[Any], Scalars]:
    """The arguments of a call whose query 0 is the whole problem's query `first`."""
    if inputs.q_lengths is not None:
        inputs = inputs._replace(q_lengths=inputs.q_lengths.long().clamp(min=first) - first)
    if inputs.q_offsets is not None:
        inputs = inputs._replace(q_offsets=inputs.q_offsets.long().clamp(max=FARTHEST) + first)
    elif inputs.q_positions is None:
        scalars = scalars._replace(
            flags=scalars.flags | HAS_Q_OFFSET, q_offset=min(scalars.q_offset, FARTHEST) + first
        )
    return inputs, scalars


def _whole(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_whole(item) for item in value]
    return value.full_tensor() if is_dtensor(value) else value


def _common_seed(partition: Partition, seed: int | Tensor | None, device: torch.device) -> Any:
    if seed is not None:
        return seed
    own: Any = _dropout.check_seed(None, device)
    # Every rank draws, so that equal generators stay equal.
    return partition.first_ranks(own)


def _local_origin(
    partition: Partition, origin: Any, q: Tensor, first_query: int
) -> tuple[int, ...] | Tensor:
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
        local_stride *= q.shape[dim]
        whole_stride *= partition.sizes[axis]
    return _dropout.shift_origin(origin, (shift, partition.start("H"), first_query, 0), q.device)
