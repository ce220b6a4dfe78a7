"""The twin of `torch.nn.functional.scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from trueattn._arguments import MAX_BATCH_AXES, read_flag, read_real
from trueattn.torch._attention import attention
from trueattn.torch._conventions import check_rank, heads_first, mask_or_bias


def _causal_bias_offset(causal_bias: Any, q_len: int, kv_len: int) -> int:
    lengths = causal_bias.seq_len_q, causal_bias.seq_len_kv
    if lengths != (q_len, kv_len):
        raise ValueError(f"attn_mask is a CausalBias of size {lengths}; expected {(q_len, kv_len)}")
    return kv_len - q_len if causal_bias.variant.name == "LOWER_RIGHT" else 0


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    if x.shape[-3] == 1:
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _match_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    """Gives k and v one head count, which divides q's."""
    counts = q.shape[-3], k.shape[-3], v.shape[-3]
    if counts[0] == counts[1] == counts[2]:
        return q, k, v
    heads = counts[0] if enable_gqa or counts[0] != 1 else max(counts)
    for name, count in (("key", counts[1]), ("value", counts[2])):
        if enable_gqa and (count == 0 or heads % count):
            raise ValueError(f"{name} has {count} heads; expected a divisor of query's {heads}")
        if not enable_gqa and count not in (1, heads):
            raise ValueError(f"{name} has {count} heads; expected 1 or {heads}, or enable_gqa=True")
    kv_heads = counts[1] if counts[1] == counts[2] else math.lcm(int(counts[1]), int(counts[2]))
    return _with_heads(q, heads), _with_heads(k, kv_heads), _with_heads(v, kv_heads)


def _batch_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    shapes = [tuple(x.shape[:-3]) for x in (q, k, v)]
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(
            f"query, key and value have the leading dimensions {shapes}; expected them to broadcast"
        ) from None


def _merge_leading_axes(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Merges the first batch axes, so that MAX_BATCH_AXES remain."""
    merged = len(batch) - MAX_BATCH_AXES + 1
    x = x[(None,) * (len(batch) + 3 - x.ndim)]
    if math.prod(x.shape[:merged]) != 1:
        x = x.expand(*batch[:merged], *x.shape[merged:])
    return x.flatten(0, merged - 1)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's call of this name, computed by trueattn.

    Args:
        query: (..., H, L, D). The leading dimensions of the three tensors broadcast.
        key: (..., H, S, D).
        value: (..., H, S, E).
        attn_mask: Broadcasts to (..., H, L, S): boolean, where True means visible, or added to the
            scores and trainable. Or a `torch.nn.attention.bias.CausalBias`.
        dropout_p: The probability of dropping a weight. There is no training switch.
        is_causal: Query i sees the keys up to i. It applies together with `attn_mask`.
        scale: 1 / sqrt(D) by default.
        enable_gqa: Key and value may have head counts that divide H.

    Returns:
        (..., H, L, E), with zeros in rows that see no key.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_rank(name, tensor, "(..., length, head size)", 2, None)
    causal, q_offset = read_flag("is_causal", is_causal), 0
    # Known by its attribute, because importing CausalBias loads the whole compiler.
    if attn_mask is not None and hasattr(attn_mask, "seq_len_kv"):
        if causal:
            raise ValueError("is_causal is True; expected False, since attn_mask is a CausalBias")
        q_offset = _causal_bias_offset(attn_mask, query.shape[-2], key.shape[-2])
        attn_mask, causal = None, True
    dropout = read_real("dropout_p", dropout_p)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout_p is {dropout}; expected a probability in [0, 1]")

    q, k, v = (x if x.ndim > 2 else x[None] for x in (query, key, value))
    q, k, v = _match_heads(q, k, v, read_flag("enable_gqa", enable_gqa))
    batch = _batch_shape(q, k, v)
    if q.shape[:-3] != batch:
        q = q.expand(*batch, -1, -1, -1)
    if attn_mask is not None:
        check_rank("attn_mask", attn_mask, "no more dimensions than the scores", 0, q.ndim)
    if len(batch) > MAX_BATCH_AXES:
        q, k, v = (_merge_leading_axes(x, batch) for x in (q, k, v))
        attn_mask = None if attn_mask is None else _merge_leading_axes(attn_mask, batch)
    mask, bias = mask_or_bias("attn_mask", attn_mask, q)

    out = attention(
        q.transpose(-2, -3),
        k.transpose(-2, -3),
        v.transpose(-2, -3),
        bias=bias,
        mask=mask,
        causal=causal,
        q_offset=q_offset if causal else None,
        scale=scale,
        dropout=dropout if dropout < 1 else 0.0,
    )
    out = heads_first(out if dropout < 1 else out * 0, query)
    if len(batch) > MAX_BATCH_AXES:
        return out.reshape(*batch, *out.shape[-3:])
    return out if max(query.ndim, key.ndim, value.ndim) > 2 else out[0]
