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

from trueattn._arrays import Arrays
from trueattn._distributed.layout import Chunk, Order, Ring, pad_for_ring, place_queries
from trueattn._operands import INPUTS, TABLES, Inputs, Scalars, axes_of, form_of_inputs, named
from trueattn.torch._distributed import agreement, comparison, ring_operators
from trueattn.torch._distributed.comparison import Dropout
from trueattn.torch._functions.tracing import entry_numbers
from trueattn.torch._operators import dropout_words
from trueattn.torch._operators.attention import attend_locally
from trueattn.torch._operators.inputs import refuse_dtensors, refuse_transforms
from trueattn.torch._ops import ARRAY_OPS
from trueattn.torch._runtime import is_dtensor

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


def attend(
    inputs: Inputs[Any], scalars: Scalars, seed: Any, origin: Any, lse: bool
) -> list[Tensor]:
    """The output and, on request, the LSE."""
    try:
        partition, dropout = _read(inputs, scalars, seed, origin, None)
    except Exception as error:
        return fail(error, inputs.q, inputs.k, inputs.v)
    local = _local_inputs(partition, inputs, scalars, dropout, None)
    q, first = local["q"], partition.start("T")
    if "T" in partition.splits:
        local, scalars = place_queries(ARRAY_OPS, local, scalars, [Chunk(first, 0, q.shape[-3])])
    if dropout is not None:
        seed = _common_seed(partition, dropout.seed, q.device)
        origin = _local_origin(partition, dropout.origin, q, first, inputs.q_starts)
        local.update(dropout_words.words_of(Inputs(**local), seed, origin))
    return _join(partition, attend_locally(Inputs(**local), scalars, lse), lse)


def attend_in_ring(
    inputs: Inputs[Any], scalars: Scalars, seed: Any, origin: Any, lse: bool, order: Order
) -> list[Tensor]:
    """The same, with the keys going around the mesh dimension that splits the queries."""
    try:
        Ring(1, order)
        partition, dropout = _read(inputs, scalars, seed, origin, order)
    except Exception as error:
        return fail(error, inputs.q, inputs.k, inputs.v)
    local = _local_inputs(partition, inputs, scalars, dropout, order)
    real_queries = local["q"].shape[-3]
    if order == "contiguous":
        local = pad_for_ring(ARRAY_OPS, named(INPUTS, inputs), partition.ranks("T"), local)
    if dropout is not None:
        seed = _common_seed(partition, dropout.seed, local["q"].device)
        origin = _local_origin(partition, dropout.origin, local["q"], 0)
    group = partition.mesh.get_group(partition.splits.index("T"))
    out, log_sums = ring_operators.attend(Inputs(**local), scalars, seed, origin, group, order)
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
    return comparison.compare(groups, q.device, Scalars(), None, notes=notes)


def groups_of(mesh: DeviceMesh) -> list[dist.ProcessGroup]:
    return [mesh.get_group(dim) for dim in range(mesh.ndim)]


def _read(
    inputs: Inputs[Any], scalars: Scalars, seed: Any, origin: Any, order: Order | None
) -> tuple[Partition, Dropout | None]:
    """Makes the checks that need no other rank. `order` is None outside a ring."""
    from trueattn.torch._distributed.placements import Partition

    q, k = inputs.q, inputs.k
    if not is_dtensor(q):
        refuse_dtensors(inputs)
    refuse_transforms(inputs)
    partition = Partition(q, k, order is not None, form_of_inputs(inputs))
    if order is not None and partition.splits.count("T") != 1:
        raise ValueError(
            f"q is placed as {q.placements}; expected one mesh dimension to shard its tokens"
        )
    for name, tensor in named(INPUTS, inputs).items():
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
    seed, origin = _whole(seed), _whole(origin)
    return partition, comparison.read_dropout(scalars, seed, origin, q.device, inputs.q_starts)


def _local_inputs(
    partition: Partition,
    inputs: Inputs[Any],
    scalars: Scalars,
    dropout: Dropout | None,
    order: Order | None,
) -> Arrays:
    """This rank's part of each input, once all ranks are known to make the same valid call."""
    from trueattn.torch._distributed.placements import describe_placements

    problem = named(INPUTS, inputs)
    notes, values = {"order": str(order)}, {}
    for name, tensor in problem.items():
        is_replicated = True
        if is_dtensor(tensor):
            notes[f"the placement of {name}"] = describe_placements(tensor)
            is_replicated = all(placement.is_replicate() for placement in tensor.placements)
        if tensor.requires_grad and torch.is_grad_enabled():
            notes[f"the need for a gradient of {name}"] = "True"
        # Tables, and those with more axes, would take as long to compare as to use.
        if is_replicated and len(axes_of(name)) <= 1 and name not in TABLES:
            values[name] = tensor.to_local() if is_dtensor(tensor) else tensor
    agreed = comparison.compare(
        groups_of(partition.mesh), inputs.q.device, scalars, dropout, problem, values, notes
    )
    local = {name: partition.local(name, tensor) for name, tensor in problem.items()}
    if scalars.expressions:
        q, starts = inputs.q, inputs.q_starts
        batch = [*q.shape[:-3], *([] if starts is None else [starts.shape[-1] - 1])]
        local["entry_numbers"] = partition.local("entry_numbers", entry_numbers(batch, q.device))
        local["head_origin"] = torch.full((), partition.start("H"), device=q.device)
    if torch.compiler.is_compiling():
        local["q"] = local["q"] * agreed
    return local


def _join(partition: Partition, results: Sequence[Tensor], lse: bool) -> list[Tensor]:
    out = partition.join("out", results[0])
    return [out, partition.join("lse", results[1])] if lse else [out]


def _whole(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_whole(item) for item in value]
    return value.full_tensor() if is_dtensor(value) else value


def _common_seed(partition: Partition, seed: int | Tensor | None, device: torch.device) -> Any:
    if seed is not None:
        return seed
    own: Any = dropout_words.check_seed(None, device)
    # Every rank draws, so that equal generators stay equal.
    return partition.first_ranks(own)


def _local_origin(
    partition: Partition, origin: Any, q: Tensor, first_query: int, q_starts: Tensor | None = None
) -> tuple[int, ...] | Tensor:
    # The mask counts batch entries in row-major order. If an inner batch axis is split, the
    # distance from a local entry's number to its global one differs from entry to entry.
    shift: Any = 0
    local_stride = whole_stride = 1 if q_starts is None else q_starts.shape[-1] - 1
    entry_axes = q.ndim - 3 + (q_starts is not None)
    for dim in reversed(range(len(partition.batch))):
        axis = partition.batch[dim]
        shift = shift + partition.start(axis) * whole_stride
        if any(inner in partition.splits for inner in partition.batch[dim + 1 :]):
            index = torch.arange(q.shape[dim], device=q.device).view(
                -1, *[1] * (entry_axes - 1 - dim)
            )
            shift = shift + index * (whole_stride - local_stride)
        local_stride *= q.shape[dim]
        whole_stride *= partition.sizes[axis]
    return dropout_words.shift_origin(
        origin, (shift, partition.start("H"), first_query, 0), q.device
    )
