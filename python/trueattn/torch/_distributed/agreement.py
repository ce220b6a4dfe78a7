"""Turns a mistake on one rank, or a disagreement, into an error on all, before it can hang one.

Every comparison is the same collective, so a rank that has failed can answer whichever one the
others have reached.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from trueattn import _arguments
from trueattn._arguments import CAUSAL, ROW_INVARIANT
from trueattn._operands import INPUTS, Scalars
from trueattn.torch import _private
from trueattn.torch._distributed import process_groups

Description = dict[str, str]
# A rank that leaves its call to PyTorch says so under this name, and describes nothing else.
FALLBACK = "the reason to leave the call to PyTorch"

_IS_ON = os.environ.get("TRUEATTN_COMPARE_RANKS") != "0"
_LONGEST_SHOWN = 16
_OPTIONAL = {
    "q_offset": _arguments.HAS_Q_OFFSET,
    "window_left": _arguments.HAS_WINDOW_LEFT,
    "window_right": _arguments.HAS_WINDOW_RIGHT,
    "scale": _arguments.HAS_SCALE,
    "softcap": _arguments.HAS_SOFTCAP,
}


class _Thread(threading.local):
    comparisons = 0


_thread = _Thread()


def comparisons_so_far() -> int:
    """How many this thread has taken part in."""
    return _thread.comparisons


def describe_call(inputs: Sequence[Tensor | None], scalars: Scalars) -> Description:
    """The options, shapes and types of a call, by the names of its arguments."""
    description = {"causal": str(bool(scalars.flags & CAUSAL)), "dropout": str(scalars.dropout)}
    if scalars.flags & ROW_INVARIANT:
        description["row_invariant"] = "True"
    if scalars.expressions:
        checksum = _digest((*scalars.expressions, *scalars.constants))
        description["score_mod or mask_mod"] = f"a function with checksum {checksum:x}"
    description |= {
        name: str(getattr(scalars, name))
        for name, flag in _OPTIONAL.items()
        if scalars.flags & flag
    }
    for name, tensor in zip(INPUTS, inputs, strict=True):
        if tensor is not None:
            dtype = str(tensor.dtype).removeprefix("torch.")
            description[name] = f"{dtype} of shape {tuple(tensor.shape)}"
    return description


def _describe_value(value: Tensor) -> str:
    if value.numel() <= _LONGEST_SHOWN:
        return str(value.tolist())
    return f"a tensor with checksum {_digest(value.tolist()):x}"


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def check_ranks_agree(
    groups: Iterable["dist.ProcessGroup"],
    q_device: torch.device | None,
    description: Description,
    values: Mapping[str, Tensor] | None = None,
    complaint: str | None = None,
) -> None:
    """Raises ValueError on every rank if any has a `complaint`, or other `description` or `values`.

    With several groups, as on a mesh, news of a disagreement spreads from each to the next.
    """
    _thread.comparisons += 1
    groups = [group for group in groups if group.size() > 1]
    if _IS_ON and groups and not _is_capturing(q_device):
        for name, value in (values or {}).items():
            description = description | {f"the value of {name}": _describe_value(value)}
        for group in groups:
            complaint = _compare(group, q_device, description, complaint)
    if complaint is not None:
        raise ValueError(complaint)


def share_error(
    error: Exception, groups: Iterable["dist.ProcessGroup"], q_device: torch.device | None
) -> None:
    """Stands in for this rank's call, so that the others raise too instead of waiting for it."""
    # A collective cannot read a tensor that was made under `torch.func.grad`.
    with contextlib.suppress(ValueError), _private.outside_transforms():
        check_ranks_agree(groups, q_device, {}, complaint=f"on rank {dist.get_rank()}, {error}")


def _is_capturing(device: torch.device | None) -> bool:
    """Reading the other ranks' answer would end the capture of a CUDA graph."""
    if device is None or device.type != "cuda":
        return False
    with process_groups.made_current(device):
        return torch.cuda.is_current_stream_capturing()


def _compare(
    group: "dist.ProcessGroup",
    q_device: torch.device | None,
    description: Description,
    complaint: str | None,
) -> str | None:
    """The complaint that all of the group's ranks hold afterwards."""
    device, state = process_groups.device_for_messages(group, q_device), (complaint, description)
    number = _digest(state)
    with process_groups.made_current(device):
        extremes = torch.tensor([number, -number], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        if extremes.tolist() == [number, -number]:
            return complaint
        states = [state] * group.size()
        dist.all_gather_object(states, state, group)
    earlier = [text for text, _ in states if text is not None]
    return earlier[0] if earlier else _first_difference([theirs for _, theirs in states], group)


def _first_difference(description: list[Description], group: "dist.ProcessGroup") -> str:
    ranks = dist.get_process_group_ranks(group)
    other = next(at for at, theirs in enumerate(description) if theirs != description[0])
    ours, theirs = description[0], description[other]
    name = next(name for name in (FALLBACK, *ours, *theirs) if ours.get(name) != theirs.get(name))
    return (
        f"{name} is {ours.get(name, 'absent')} on rank {ranks[0]} but "
        f"{theirs.get(name, 'absent')} on rank {ranks[other]}; expected the same on all ranks"
    )
