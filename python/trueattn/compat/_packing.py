"""Sequences packed end to end and described by cumulative lengths, as trueattn's arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from trueattn.compat._tensors import check_indices
from trueattn.torch._operators.unpacking import sequence_of_each_token as sequence_of_each_token


class Packing(NamedTuple):
    """`q_positions` puts the last query of each sequence at its last key."""

    q_segment_ids: Tensor
    kv_segment_ids: Tensor
    q_positions: Tensor | None


def check_boundaries(names: tuple[str, str], q_starts: Tensor, kv_starts: Tensor) -> None:
    for name, starts in zip(names, (q_starts, kv_starts), strict=True):
        check_indices(name, starts, "(sequences + 1,)", 1)
    if q_starts.shape != kv_starts.shape or q_starts.shape[0] == 0:
        raise ValueError(
            f"{names[0]} and {names[1]} have {len(q_starts)} and {len(kv_starts)} entries; "
            "expected one more than there are sequences in both"
        )


def lengths_of(starts: Tensor) -> Tensor:
    return starts[1:] - starts[:-1]


def unpack(q_starts: Tensor, kv_starts: Tensor, q_total: int, kv_total: int) -> Packing:
    """Reads nothing back to the host. Tokens outside every sequence see, and are seen by, none."""
    q_ids = sequence_of_each_token(q_starts, q_total, -1)
    kv_ids = sequence_of_each_token(kv_starts, kv_total, -2)
    if q_starts is kv_starts and q_total == kv_total:
        return Packing(q_ids, kv_ids, None)
    shifts = (kv_starts - q_starts)[q_ids + 1]
    return Packing(q_ids, kv_ids, torch.arange(q_total, device=shifts.device) + shifts)
