"""The six `flash_attn_*_func` calls of flash-attn 2, on any device and with any float type.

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
from trueattn.compat._boundaries import check_order, may_have_gaps, require, used_tokens
from trueattn.compat._tensors import check_tensor, read_numbers
from trueattn.compat._values import read_truth
from trueattn.compat._window import read_window_size
from trueattn.torch import attention
from trueattn.torch._distributed.dtensor import errors_reach_all_ranks
from trueattn.torch._runtime import check_devices, is_dtensor

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]


# The name and value of the queries' `max_seqlen`, and of the keys'.
_Longest = list[tuple[str, int]]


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
        """The keywords of `attention`."""

        def plain(name: str) -> Any:
            # The original's operators also take each number as a tensor.
            return read_numbers(name, getattr(self, name))

        dropout = read_real("dropout_p", plain("dropout_p"))
        softcap = read_real("softcap", plain("softcap"))
        return_lse = read_truth("return_attn_probs", plain("return_attn_probs"))
        if return_lse and dropout > 0:
            raise NotImplementedError(
                "return_attn_probs with dropout asks for the weights, which trueattn never stores"
            )
        if self.alibi_slopes is not None:
            check_tensor("alibi_slopes", self.alibi_slopes, "(heads,) or (batch, heads)", 0, 2)
        return {
            "dropout": dropout,
            "scale": plain("softmax_scale"),
            "causal": read_truth("causal", plain("causal")),
            "window": read_window_size(plain("window_size")),
            "softcap": None if softcap <= 0 else softcap,
            "alibi_slopes": self.alibi_slopes,
            "return_lse": return_lse,
        }


def _with_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The original marks a row that sees no key by +inf.
    return out, lse.masked_fill(lse == -torch.inf, torch.inf), out.new_empty(0)


def _attend(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> Any:
    results = attention(q, k, v, **keywords)
    return _with_lse(*results) if keywords["return_lse"] else results


def _unstack(given: dict[str, Tensor], tokens: str) -> list[Tensor]:
    """q, k and v. Each name in `given` has a letter for each of them that its tensor holds."""
    parts: list[Tensor] = []
    for name, tensor in given.items():
        count = len(name)
        stack = [str(count)] if count > 1 else []
        names = [*tokens.split(", "), *stack, "heads", "head size"]
        axes = f"({', '.join(names)})"
        check_tensor(name, tensor, axes, len(names), len(names))
        if stack and tensor.shape[-3] != count:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {axes}")
        parts += tensor.unbind(-3) if stack else [tensor]
    if not is_dtensor(parts[0]):  # Beside a DTensor, plain tensors are moved to its device.
        check_devices(given.items())
    return parts


def _batched(given: dict[str, Tensor], options: _Options) -> Any:
    with errors_reach_all_ranks(*given.values()):
        q, k, v = _unstack(given, "batch, length")
        keywords = options.translate() | {"q_offset": k.shape[1] - q.shape[1]}
    return _attend(q, k, v, keywords)


def _pad(x: Tensor, starts: Tensor, name: str, longest: int) -> Tensor:
    """Packed tokens as (sequences, longest, ...). The padding holds other tokens."""
    longest, total = read_integer(name, read_numbers(name, longest), 0), x.shape[0]
    require((_packing.lengths_of(starts) <= longest).all(), f"{name} is shorter than a sequence")
    tokens = starts[:-1, None] + torch.arange(min(longest, total), device=x.device)
    return x[tokens.clamp(max=total - 1)]


def _unpad(padded: Tensor, starts: Tensor, total: int, filling: float) -> Tensor:
    """Undoes `_pad`. Tokens that are in no sequence get `filling`, from a row after the last."""
    sequence = _packing.sequence_of_each_token(starts, total, -1).long()
    token = torch.arange(total, device=padded.device) - starts[sequence]
    rows = torch.cat([padded.flatten(0, 1), padded.new_full((1, *padded.shape[2:]), filling)])
    return rows[(sequence * padded.shape[1] + token).where(sequence >= 0, rows.shape[0] - 1)]


def _as_padded_batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: _Longest,
    keywords: dict[str, Any],
) -> Any:
    """Slopes belong to batch entries, so sequences with slopes of their own each become one."""
    q_lengths, kv_lengths = (_packing.lengths_of(x) for x in starts)
    padded_q = _pad(q, starts[0], *longest[0])
    k, v = (_pad(x, starts[1], *longest[1]) for x in (k, v))
    layout = {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "q_offset": kv_lengths - q_lengths}
    arguments: dict[str, Any] = keywords | layout | {"return_lse": True}
    out, lse = attention(padded_q, k, v, **arguments)
    out = _unpad(out, starts[0], q.shape[0], 0)
    if keywords["return_lse"]:
        return _with_lse(out, _unpad(lse.transpose(1, 2), starts[0], q.shape[0], -torch.inf).T)
    return out


def _packed(
    given: dict[str, Tensor],
    starts: tuple[Tensor, Tensor],
    max_seqlens: tuple[int, int],
    options: _Options,
    block_table: Tensor | None = None,
) -> Any:
    with errors_reach_all_ranks(*given.values()):
        if block_table is not None:
            raise NotImplementedError(
                "block_table asks for a paged cache, which trueattn cannot read"
            )
        q, k, v = _unstack(given, "tokens")
        if v.shape[0] != k.shape[0]:
            raise ValueError(f"v has {v.shape[0]} tokens; expected k's {k.shape[0]}")
        keywords = options.translate()
        sides = ("", "") if "qkv" in given else ("_q", "_k")
        names = f"cu_seqlens{sides[0]}", f"cu_seqlens{sides[1]}"
        longest = [(f"max_seqlen{side}", x) for side, x in zip(sides, max_seqlens, strict=True)]
        _packing.check_boundaries(names, *starts)
        for name, own_starts, tokens in zip(names, starts, (q, k), strict=True):
            if not own_starts.is_cpu:
                check_devices([("q", q), (name, own_starts)])
            check_order(name, own_starts, tokens.shape[0])
        attend = _attend_around_gaps if may_have_gaps(*starts) else _attend_packed
        q_starts = starts[0].to(q.device, non_blocking=True)
        is_shared = starts[0] is starts[1]
        kv_starts = q_starts if is_shared else starts[1].to(q.device, non_blocking=True)
        return attend(q, k, v, (q_starts, kv_starts), longest, keywords)


def _keep(x: Tensor, is_used: Tensor) -> Tensor:
    if is_dtensor(x):
        from trueattn.compat._partition_spec import replicated_beside

        is_used = replicated_beside(x, is_used)
    return x.where(is_used, 0)


def _attend_around_gaps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: _Longest,
    keywords: dict[str, Any],
) -> Any:
    """Unused tokens may hold NaN, and so may their gradients, which a weight of 0 would keep."""
    used_queries = used_tokens(starts[0], starts[1], q.shape[0])[:, None, None]
    used_keys = used_tokens(starts[1], starts[0], k.shape[0])[:, None, None]
    q, k, v = _keep(q, used_queries), _keep(k, used_keys), _keep(v, used_keys)
    results = _attend_packed(q, k, v, starts, longest, keywords)
    if keywords["return_lse"]:
        return _keep(results[0], used_queries), *results[1:]
    return _keep(results, used_queries)


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: _Longest,
    keywords: dict[str, Any],
) -> Any:
    slopes = keywords["alibi_slopes"]
    if slopes is not None and slopes.ndim == 2:
        return _as_padded_batch(q, k, v, starts, longest, keywords)
    packing = _packing.unpack(*starts, q.shape[0], k.shape[0])
    # Tokens past the last sequence are padding, which may hold anything.
    lengths = {"q_lengths": starts[0][-1], "kv_lengths": starts[1][-1]}
    return _attend(q, k, v, keywords | packing._asdict() | lengths)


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
    return _batched({"q": q, "k": k, "v": v}, options)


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
    return _batched({"qkv": qkv}, options)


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
    return _batched({"q": q, "kv": kv}, options)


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
    starts, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return _packed({"q": q, "k": k, "v": v}, starts, longest, options, block_table)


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
    return _packed({"qkv": qkv}, (cu_seqlens, cu_seqlens), (max_seqlen, max_seqlen), options)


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
    starts, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return _packed({"q": q, "kv": kv}, starts, longest, options)
