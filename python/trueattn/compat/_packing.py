"""Sequences packed end to end and described by cumulative lengths, as trueattn's arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from trueattn.compat._tensors import check_tensor


class Packing(NamedTuple):
    """`q_positions` puts the last query of each sequence at its last key."""

    q_segment_ids: Tensor
    kv_segment_ids: Tensor
    q_positions: Tensor | None


def check_boundaries(names: tuple[str, str], q_starts: Tensor, kv_starts: Tensor) -> None:
    for name, starts in zip(names, (q_starts, kv_starts), strict=True):
        check_tensor(name, starts, "(sequences + 1,)", 1, 1)
        if starts.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} has type {starts.dtype}; expected int32 or int64")
    if q_starts.shape != kv_starts.shape or q_starts.shape[0] == 0:
        raise ValueError(
            f"{names[0]} and {names[1]} have {len(q_starts)} and {len(kv_starts)} entries; "
            "expected one more than there are sequences in both"
        )


def lengths_of(starts: Tensor) -> Tensor:
    return starts[1:] - starts[:-1]


def sequence_of_each_token(starts: Tensor, total: int, outside: int) -> Tensor:
    """The index of each token's sequence, or `outside` for a token that is in none."""
    # A running count of the starts. ONNX has no `searchsorted`.
    ones = torch.ones_like(starts, dtype=torch.int32)
    begun = ones.new_zeros(total + 1).scatter_add(0, starts.long().clamp(0, total), ones)
    sequence = begun[:total].cumsum(0, dtype=torch.int32) - 1
    return sequence.where((sequence >= 0) & (sequence < starts.shape[0] - 1), outside)


def unpack(q_starts: Tensor, kv_starts: Tensor, q_total: int, kv_total: int) -> Packing:
    """Reads nothing back to the host. Tokens outside every sequence see, and are seen by, none."""
    q_ids = sequence_of_each_token(q_starts, q_total, -1)
    kv_ids = sequence_of_each_token(kv_starts, kv_total, -2)
    if q_starts is kv_starts and q_total == kv_total:
        return Packing(q_ids, kv_ids, None)
    shifts = (kv_starts - q_starts)[q_ids + 1]
    return Packing(q_ids, kv_ids, torch.arange(q_total, device=shifts.device) + shifts)
