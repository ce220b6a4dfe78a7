"""Turns a disagreement between ranks into an error on all of them, before it can hang one."""

import hashlib
from collections.abc import Iterable

import torch
import torch.distributed as dist

from trueattn import _arguments
from trueattn._arguments import CAUSAL, Inputs, Scalars
from trueattn.torch._kernels import Tensors

_OPTIONAL = {
    "q_offset": _arguments.HAS_Q_OFFSET,
    "window_left": _arguments.HAS_WINDOW_LEFT,
    "window_right": _arguments.HAS_WINDOW_RIGHT,
    "scale": _arguments.HAS_SCALE,
    "softcap": _arguments.HAS_SOFTCAP,
}


def describe_call(inputs: Tensors, scalars: Scalars) -> dict[str, str]:
    """The facts of a call, by the names of its arguments."""
    facts = {"causal": str(bool(scalars.flags & CAUSAL)), "dropout": str(scalars.dropout)}
    facts |= {
        name: str(getattr(scalars, name))
        for name, flag in _OPTIONAL.items()
        if scalars.flags & flag
    }
    for name, tensor in zip(Inputs._fields, inputs, strict=False):
        if tensor is not None:
            dtype = str(tensor.dtype).removeprefix("torch.")
            facts[name] = f"{dtype} of shape {tuple(tensor.shape)}"
    return facts


def check_ranks_agree(
    facts: dict[str, str], groups: Iterable["dist.ProcessGroup"], complaint: str | None = None
) -> None:
    """Raises ValueError on every rank unless all hold the same `facts` and none has a `complaint`.

    With several groups, as on a mesh, news of a disagreement spreads from each to the next.
    """
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return  # Reading the answer would end the capture.
    for group in groups:
        # The CPU if the group can use it, since reading from a GPU waits for it.
        device = dist.distributed_c10d._get_object_coll_device(group)
        state = (complaint, facts)
        digest = hashlib.blake2b(repr(state).encode(), digest_size=7).digest()
        number = int.from_bytes(digest)
        extremes = torch.tensor([number, -number], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        if extremes.tolist() != [number, -number]:
            states = [state] * dist.get_world_size(group)
            dist.all_gather_object(states, state, group)
            earlier = [text for text, _ in states if text is not None]
            complaint = (
                earlier[0]
                if earlier
                else _first_difference([theirs for _, theirs in states], group)
            )
    if complaint is not None:
        raise ValueError(complaint)


def _first_difference(facts: list[dict[str, str]], group: "dist.ProcessGroup") -> str:
    ranks = dist.get_process_group_ranks(group)
    other = next(at for at, theirs in enumerate(facts) if theirs != facts[0])
    ours, theirs = facts[0], facts[other]
    name = next(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return (
        f"{name} is {ours.get(name, 'absent')} on rank {ranks[0]} but "
        f"{theirs.get(name, 'absent')} on rank {ranks[other]}; expected the same on all ranks"
    )
