"""Attention in PyTorch's own operators, with all the scores in memory.

ONNX gets this in place of the kernels, and so do third derivatives under `patch`.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from trueattn._arguments import CAUSAL, HAS_SCALE, HAS_SOFTCAP, HAS_WINDOW_LEFT, HAS_WINDOW_RIGHT
from trueattn._operands import INPUTS, REQUIRED, Inputs, Scalars, named
from trueattn.torch import _private
from trueattn.torch._conventions import score_dtype
from trueattn.torch._operators.unpacking import unpack

# A new row of the operand table raises here until this file handles it.
_KNOWN = {
    "q", "k", "v", "bias", "mask", "q_offsets", "q_positions", "q_lengths", "kv_lengths",
    "q_segment_ids", "kv_segment_ids", "alibi_slopes", "sinks", "q_dropout_words",
    "kv_dropout_words", "scales",
}  # fmt: skip


def attention(inputs: Inputs[Any], scalars: Scalars, *, fuse: bool) -> tuple[Tensor, Tensor]:
    """The output and the LSE.

    With `fuse` the output comes from `scaled_dot_product_attention` if that can give it, which
    exports as ONNX's Attention.
    """
    if inputs.q_starts is not None:
        whole, is_ordered = unpack(inputs, scalars, score_dtype(inputs.q))
        out, lse = attention(whole, scalars, fuse=fuse)
        return out.where(is_ordered, torch.nan), lse.where(is_ordered, torch.nan)
    for name in named(INPUTS, inputs).keys() - _KNOWN:
        raise NotImplementedError(f"{name} cannot be written in PyTorch's own operators")
    q = _heads_first(inputs.q, inputs.q_lengths, inputs.q)
    k = _heads_first(inputs.k, inputs.kv_lengths, inputs.q)
    v = _heads_first(inputs.v, inputs.kv_lengths, inputs.q)
    scale = scalars.scale if scalars.flags & HAS_SCALE else q.shape[-1] ** -0.5
    if inputs.scales is not None:
        q, scale = q * inputs.scales.to(q.dtype)[..., None, None, None], 1.0
    distance = _distance(inputs, scalars)
    terms = _added_terms(inputs, scalars, distance)

    logits = q @ k.transpose(-1, -2) * scale
    if scalars.flags & HAS_SOFTCAP:
        logits = torch.tanh(logits / scalars.softcap) * scalars.softcap
    if terms is not None:
        logits = torch.where(terms == -torch.inf, terms, logits + terms)
    if inputs.sinks is not None:
        sinks = inputs.sinks.to(q.dtype)[..., None, None].expand(*logits.shape[:-1], 1)
        logits = torch.cat([logits, sinks], -1)
    logits, is_empty = _without_empty_rows(logits)
    lse = logits.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf)

    is_standard = not (scalars.flags & HAS_SOFTCAP or scalars.dropout) and inputs.sinks is None
    if fuse and is_standard and q.ndim == 4 and scale > 0:
        out = _fused(q, k, v, None if _is_only_causal(inputs, scalars) else terms, scalars, scale)
    else:
        weights = logits.softmax(-1)[..., : k.shape[-2]].masked_fill(is_empty, 0)
        if scalars.dropout:
            weights = weights * _kept(inputs, scalars.dropout) / (1 - scalars.dropout)
        out = weights @ v
    return out.transpose(-2, -3).to(inputs.q.dtype).contiguous(), lse


def _is_within(lengths: Tensor, size: int) -> Tensor:
    """(B, size)"""
    return torch.arange(size, device=lengths.device) < lengths.long()[..., None]


def _heads_first(x: Tensor, lengths: Tensor | None, q: Tensor) -> Tensor:
    """(B, H, length, size) in the type of the sums, with zeros in place of the padding."""
    x = x.to(score_dtype(q))
    if lengths is not None:
        x = torch.where(_is_within(lengths, x.shape[-3])[..., None, None], x, 0)
    group = q.shape[-2] // x.shape[-2]
    x = x.transpose(-2, -3).unsqueeze(-3)
    return x.expand(*q.shape[:-3], -1, group, -1, -1).flatten(-4, -3)


def _distance(inputs: Inputs[Any], scalars: Scalars) -> Tensor:
    """How far each query stands behind each key: (B, 1, T, S)."""
    queries, keys = (torch.arange(x.shape[-3], device=x.device) for x in (inputs.q, inputs.k))
    if inputs.q_positions is not None:
        positions = inputs.q_positions.long()
    elif inputs.q_offsets is not None:
        positions = queries + inputs.q_offsets.long()[..., None]
    else:
        positions = queries + scalars.q_offset
    return positions[..., None, :, None] - keys  # type: ignore[no-any-return]


def _added_terms(inputs: Inputs[Any], scalars: Scalars, distance: Tensor) -> Tensor | None:
    """The bias and ALiBi's penalty, and -inf for the pairs that are hidden."""
    dtype, (q_len, kv_len) = score_dtype(inputs.q), distance.shape[-2:]
    addends = [] if inputs.bias is None else [inputs.bias.to(dtype)]
    if inputs.alibi_slopes is not None:
        addends.append(-inputs.alibi_slopes.to(dtype)[..., None, None] * distance.abs().to(dtype))

    conditions = [] if inputs.mask is None else [inputs.mask]
    if scalars.flags & CAUSAL:
        conditions.append(distance >= 0)
    if scalars.flags & HAS_WINDOW_LEFT:
        conditions.append(distance <= scalars.window_left)
    if scalars.flags & HAS_WINDOW_RIGHT:
        conditions.append(distance >= -scalars.window_right)
    if inputs.q_lengths is not None:
        conditions.append(_is_within(inputs.q_lengths, q_len)[..., None, :, None])
    if inputs.kv_lengths is not None:
        conditions.append(_is_within(inputs.kv_lengths, kv_len)[..., None, None, :])
    if inputs.q_segment_ids is not None and inputs.kv_segment_ids is not None:
        q_ids, kv_ids = inputs.q_segment_ids.long(), inputs.kv_segment_ids.long()
        conditions.append(q_ids[..., None, :, None] == kv_ids[..., None, None, :])

    if not (addends or conditions):
        return None
    terms = sum(addends, inputs.q.new_zeros((), dtype=dtype))
    if conditions:
        terms = torch.where(functools.reduce(torch.logical_and, conditions), terms, -torch.inf)
    return terms  # type: ignore[no-any-return]


def _without_empty_rows(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Zeros in the rows that are all -inf, whose softmax would be NaN, and which rows those are."""
    is_empty = (logits == -torch.inf).all(-1, keepdim=True)
    return logits.masked_fill(is_empty, 0), is_empty


def _is_only_causal(inputs: Inputs[Any], scalars: Scalars) -> bool:
    """Whether PyTorch's `is_causal` says all that is added to the scores."""
    has_operands = named(INPUTS, inputs).keys() - {*REQUIRED, "scales"}
    has_window = scalars.flags & (HAS_WINDOW_LEFT | HAS_WINDOW_RIGHT)
    starts_align = type(scalars.q_offset) is int and scalars.q_offset == 0
    return starts_align and not (has_operands or has_window)


def _fused(
    q: Tensor, k: Tensor, v: Tensor, terms: Tensor | None, scalars: Scalars, scale: float
) -> Tensor:
    if terms is None:
        is_causal = bool(scalars.flags & CAUSAL)
        return _private.pytorch_attention(q, k, v, is_causal=is_causal, scale=scale)
    terms = terms[(None,) * (q.ndim - terms.ndim)].expand(-1, -1, q.shape[-2], k.shape[-2])
    terms, is_empty = _without_empty_rows(terms)
    return _private.pytorch_attention(q, k, v, terms, scale=scale).masked_fill(is_empty, 0)


def _kept(inputs: Inputs[Any], dropout: float) -> Tensor:
    """The mask that docs/attention.md defines. The words are signed, which mod 2^32 undoes."""
    assert inputs.q_dropout_words is not None and inputs.kv_dropout_words is not None
    a, b = inputs.q_dropout_words.long()[..., :, None, :].unbind(-1)
    c, d = inputs.kv_dropout_words.long()[..., None, :, :].unbind(-1)
    return (a * c % 2**32 + b * d % 2**32) % 2**32 >= int(dropout * 2**32)  # type: ignore[no-any-return]
