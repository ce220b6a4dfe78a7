"""A packed call as one long sequence with segment ids, which is how `formula` computes it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn._arguments import HAS_Q_OFFSET
from trueattn._operands import INPUTS, Inputs, Scalars, named

_KNOWN = {
    "q", "k", "v", "q_starts", "kv_starts", "q_offsets", "q_lengths", "kv_lengths", "alibi_slopes",
    "q_dropout_words", "kv_dropout_words",
}  # fmt: skip


def sequence_of_each_token(starts: Tensor, total: int, outside: int) -> Tensor:
    """The index of each token's sequence, or `outside` for a token that is in none."""
    # A running count of the starts. ONNX has no `searchsorted`.
    ones = torch.ones_like(starts, dtype=torch.int32)
    begun = ones.new_zeros(total + 1).scatter_add(0, starts.long().clamp(0, total), ones)
    sequence = begun[:total].cumsum(0, dtype=torch.int32) - 1
    return sequence.where((sequence >= 0) & (sequence < starts.shape[0] - 1), outside)


class _Side(NamedTuple):
    """The queries or the keys."""

    first: Tensor  # (N)
    lengths: Tensor  # (N)
    sequence: Tensor  # (tokens), with N for padding.
    is_ordered: Tensor

    def by_token(self, values: Tensor) -> Tensor:
        """Each token's row of `values`, (N, ...), and zeros for padding."""
        return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[self.sequence]


def _side(starts: Tensor, lengths: Tensor | None, total: int) -> _Side:
    starts, count = starts.long(), starts.shape[0] - 1
    first, stored = starts[:-1], starts[1:] - starts[:-1]
    lengths = stored if lengths is None else stored.minimum(lengths.long().clamp(min=0))
    is_ordered = (starts[0] >= 0) & (starts[-1] <= total) & (stored >= 0).all()
    side = _Side(first, lengths, sequence_of_each_token(starts, total, count).long(), is_ordered)
    is_real = torch.arange(total, device=starts.device) < side.by_token(first + lengths)
    return side._replace(sequence=side.sequence.where(is_real, count))


def unpack(inputs: Inputs[Any], scalars: Scalars, dtype: torch.dtype) -> tuple[Inputs[Any], Tensor]:
    """The inputs without starts, and whether those were in order. ALiBi is a bias of `dtype`."""
    for name in named(INPUTS, inputs).keys() - _KNOWN:
        raise NotImplementedError(
            f"{name} in a packed call cannot be written in PyTorch's own operators"
        )
    q, k, v = inputs.q, inputs.k, inputs.v
    if q.ndim > 3:
        raise NotImplementedError(
            "a packed call with batch axes cannot be written in PyTorch's own operators"
        )
    assert inputs.q_starts is not None and inputs.kv_starts is not None
    queries = _side(inputs.q_starts, inputs.q_lengths, q.shape[0])
    keys = _side(inputs.kv_starts, inputs.kv_lengths, k.shape[0])
    count = queries.first.shape[0]
    offsets: Any = inputs.q_offsets
    if offsets is None:
        is_given = scalars.flags & HAS_Q_OFFSET
        offsets = scalars.q_offset if is_given else keys.lengths - queries.lengths
    shifts = queries.by_token(keys.first - queries.first + offsets)
    positions = torch.arange(q.shape[0], device=q.device) + shifts

    bias = None
    if inputs.alibi_slopes is not None:
        slopes = queries.by_token(inputs.alibi_slopes.to(dtype).expand(count, q.shape[1]))
        distance = positions[:, None] - torch.arange(k.shape[0], device=q.device)
        bias = -slopes.T[:, :, None] * distance.abs().to(dtype)
    # Tokens that take no part may hold NaN, which a weight of 0 would keep.
    has_keys, has_queries = queries.by_token(keys.lengths) > 0, keys.by_token(queries.lengths) > 0
    k, v = (x.where(has_queries[:, None, None], 0) for x in (k, v))
    return Inputs(
        q.where(has_keys[:, None, None], 0), k, v, bias=bias, q_positions=positions,
        q_segment_ids=queries.sequence.where(has_keys, -1), kv_segment_ids=keys.sequence,
        q_dropout_words=inputs.q_dropout_words, kv_dropout_words=inputs.kv_dropout_words,
    ), queries.is_ordered & keys.is_ordered  # fmt: skip
