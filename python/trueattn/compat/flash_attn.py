"""The six `flash_attn_*_func` calls of flash-attn 2, on CPU and CUDA tensors of any float type.

Causality, windows and ALiBi put the last query of a sequence at its last key. Results always
repeat, whatever `deterministic` says. With `return_attn_probs` a call returns the output, the LSE
and an empty tensor, as the original does without dropout; with dropout that raises, because the
third result would be the weights.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn._arguments import read_integer, read_real
from trueattn.compat import _packing
from trueattn.compat._boundaries import check_order, may_have_gaps, used_tokens
from trueattn.compat._window import read_window_size, unwrap
from trueattn.torch import attention
from trueattn.torch._conventions import check_rank
from trueattn.torch._private import assert_on_device

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]


class _Options(NamedTuple):
    """The arguments that all six calls end with."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None
    deterministic: bool
    return_attn_probs: bool

    def translate(self) -> dict[str, Any]:
        # The original's operators also take each number as a tensor.
        dropout = read_real("dropout_p", unwrap(self.dropout_p))
        softcap = read_real("softcap", unwrap(self.softcap))
        if self.return_attn_probs and dropout > 0:
            raise NotImplementedError(
                "return_attn_probs with dropout asks for the weights, which trueattn never stores"
            )
        return {
            "dropout": dropout,
            "scale": unwrap(self.softmax_scale),
            "causal": unwrap(self.causal),
            "window": read_window_size(self.window_size),
            "softcap": None if softcap <= 0 else softcap,
            "alibi_slopes": self.alibi_slopes,
        }


def _with_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The original marks a row that sees no key by +inf.
    return out, lse.masked_fill(lse == -torch.inf, torch.inf), out.new_empty(0)


def _attend(q: Tensor, k: Tensor, v: Tensor, options: _Options, **layout: Any) -> Any:
    if options.return_attn_probs:
        return _with_lse(*attention(q, k, v, **options.translate(), **layout, return_lse=True))
    return attention(q, k, v, **options.translate(), **layout)


def _split(name: str, packed: Tensor, count: int, tokens: str) -> tuple[Tensor, ...]:
    rank, axes = len(tokens.split()) + 3, f"({tokens}, {count}, heads, head size)"
    check_rank(name, packed, axes, rank, rank)
    if packed.shape[-3] != count:
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; expected {axes}")
    return packed.unbind(-3)


def _batched(q: Tensor, k: Tensor, v: Tensor, options: _Options) -> Any:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, "(batch, length, heads, head size)", 4, 4)
    return _attend(q, k, v, options, q_offset=k.shape[1] - q.shape[1])


def _pad(name: str, x: Tensor, starts: Tensor, longest: int) -> Tensor:
    """Packed tokens as (sequences, longest, ...). The padding holds other tokens."""
    longest = read_integer(name, unwrap(longest), 0)
    assert_on_device((starts.diff() <= longest).all(), f"{name} is shorter than a sequence")
    tokens = starts[:-1, None] + torch.arange(min(longest, len(x)), device=x.device)
    return x[tokens.clamp(max=len(x) - 1)]


def _as_padded_batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    options: _Options,
) -> Any:
    """Slopes belong to batch entries, so sequences with slopes of their own each become one."""
    q_lengths, kv_lengths = starts[0].diff(), starts[1].diff()
    padded_q = _pad("max_seqlen_q", q, starts[0], longest[0])
    k, v = (_pad("max_seqlen_k", x, starts[1], longest[1]) for x in (k, v))
    layout = {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "q_offset": kv_lengths - q_lengths}
    arguments: dict[str, Any] = options.translate() | layout
    out, lse = attention(padded_q, k, v, **arguments, return_lse=True)

    sequence = _packing.sequence_of_each_token(starts[0], len(q), -1)
    is_real = sequence >= 0
    token = (torch.arange(len(q), device=q.device) - starts[0][sequence]).where(is_real, 0)
    out = out[sequence, token].where(is_real[:, None, None], 0)
    if options.return_attn_probs:
        return _with_lse(out, lse[sequence, :, token].T.where(is_real, -torch.inf))
    return out


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    options: _Options,
) -> Any:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, "(tokens, heads, head size)", 3, 3)
    _packing.check_boundaries(("cu_seqlens_q", "cu_seqlens_k"), *starts)
    check_order("cu_seqlens_q", starts[0], len(q))
    check_order("cu_seqlens_k", starts[1], len(k))
    has_gaps = may_have_gaps(*starts)
    if starts[0].is_cpu and starts[1].is_cpu and not q.is_cpu:
        q_starts, kv_starts = (x.to(q.device, non_blocking=True) for x in starts)
        starts = q_starts, q_starts if starts[0] is starts[1] else kv_starts
    if not has_gaps:
        return _attend_packed(q, k, v, starts, longest, options)

    # Unused tokens may hold NaN, and so may their gradients, which a weight of 0 would keep.
    used_queries = used_tokens(starts[0], starts[1], len(q))[:, None, None]
    used_keys = used_tokens(starts[1], starts[0], len(k))[:, None, None]
    if len(v) != len(k):
        raise ValueError(f"v has {len(v)} tokens; expected k's {len(k)}")
    q, k, v = q.where(used_queries, 0), k.where(used_keys, 0), v.where(used_keys, 0)
    results = _attend_packed(q, k, v, starts, longest, options)
    if options.return_attn_probs:
        return results[0].where(used_queries, 0), *results[1:]
    return results.where(used_queries, 0)


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    options: _Options,
) -> Any:
    if options.alibi_slopes is not None and options.alibi_slopes.ndim == 2:
        return _as_padded_batch(q, k, v, starts, longest, options)
    packing = _packing.unpack(*starts, len(q), len(k))
    # Tokens past the last sequence are padding, which may hold anything.
    lengths = {"q_lengths": starts[0][-1], "kv_lengths": starts[1][-1]}
    return _attend(q, k, v, options, **packing._asdict(), **lengths)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q, (B, L, H, D), over k and v, (B, S, G, D)."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    return _batched(q, k, v, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Self-attention of qkv, (B, L, 3, H, D)."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    q, k, v = _split("qkv", qkv, 3, "batch, length")
    return _batched(q, k, v, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q, (B, L, H, D), over kv, (B, S, 2, G, D)."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    k, v = _split("kv", kv, 2, "batch, length")
    return _batched(q, k, v, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within packed sequences: q is (tokens, H, D), k and v are (tokens, G, D)."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    if block_table is not None:
        raise NotImplementedError("block_table asks for a paged cache, which trueattn cannot read")
    return _packed(q, k, v, (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k), options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Self-attention within the packed sequences of qkv, (tokens, 3, H, D)."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    q, k, v = _split("qkv", qkv, 3, "tokens")
    return _packed(q, k, v, (cu_seqlens, cu_seqlens), (max_seqlen, max_seqlen), options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention within packed sequences: q is (tokens, H, D), kv is (tokens, 2, G, D)."""
    options = _Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    k, v = _split("kv", kv, 2, "tokens")
    return _packed(q, k, v, (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k), options)
