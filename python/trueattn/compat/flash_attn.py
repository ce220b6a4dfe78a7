"""The attention calls of flash-attn 2, on any device and with any float type.

Causality, windows and ALiBi put the last query of a sequence at its last key. Results always
repeat, whatever `deterministic` says, and `max_seqlen` is never read. With `return_attn_probs` a
call returns the output, the LSE and a third tensor. As in the original, that is empty without
dropout, and else the softmax, (B, H, L, S), with a minus sign where a weight is dropped.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from trueattn.compat._boundaries import read_starts
from trueattn.compat._flash_kvcache import flash_attn_with_kvcache
from trueattn.compat._flash_options import Options
from trueattn.compat._flash_results import flash_results, of_sequences, signed_weights
from trueattn.compat._packing import lengths_of
from trueattn.compat._pages import check_pools, read_block_table
from trueattn.compat._tensors import check_tensor
from trueattn.torch import attention, packed_attention
from trueattn.torch._distributed.dtensor import errors_reach_all_ranks
from trueattn.torch._runtime import check_devices, is_dtensor

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_NAMES = ("cu_seqlens_q", "cu_seqlens_k")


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


def _batched(given: dict[str, Tensor], options: Options) -> Any:
    with errors_reach_all_ranks(*given.values()):
        q, k, v = _unstack(given, "batch, length")
        keywords = options.translate()
    keywords["q_offset"] = k.shape[1] - q.shape[1]
    return flash_results(partial(attention, q, k, v), partial(signed_weights, q, k), q, keywords)


def _origins_in_pack(q_starts: Tensor, kv_starts: Tensor) -> Tensor:
    """Has dropout count the whole pack as batch entry 0, so that a seed keeps its mask."""
    entries = torch.arange(q_starts.shape[0] - 1, dtype=q_starts.dtype, device=q_starts.device)
    return torch.stack([-entries, torch.zeros_like(entries), q_starts[:-1], kv_starts[:-1]], -1)


def _packed(given: dict[str, Tensor], starts: tuple[Tensor, Tensor], options: Options) -> Any:
    with errors_reach_all_ranks(*given.values()):
        q, k, v = _unstack(given, "tokens")
        if v.shape[0] != k.shape[0]:
            raise ValueError(f"v has {v.shape[0]} tokens; expected k's {k.shape[0]}")
        keywords = options.translate()
        names = ("cu_seqlens",) * 2 if "qkv" in given else _NAMES
        starts = read_starts(names, starts, q, k.shape[0])
        # With slopes of their own, the sequences count as batch entries.
        slopes = keywords["alibi_slopes"]
        if keywords["dropout"] > 0 and (slopes is None or slopes.ndim < 2):
            keywords["dropout_origin"] = _origins_in_pack(*starts)
        return flash_results(
            partial(packed_attention, q, k, v, *starts),
            partial(of_sequences, q, k, starts),
            q,
            keywords,
        )


def _paged(
    q: Tensor, k: Tensor, v: Tensor, starts: tuple[Tensor, Tensor], table: Tensor, options: Options
) -> Any:
    with errors_reach_all_ranks(q, k, v):
        check_tensor("q", q, "(tokens, heads, head size)", 3, 3)
        check_pools(q, {"k": k, "v": v})
        keywords = options.translate()
        q_starts, kv_starts = read_starts(_NAMES, starts, q, None)
        lengths = lengths_of(kv_starts)
        table = read_block_table(table, q, k, _NAMES[1], lengths)
        keywords |= {"page_table": table, "kv_lengths": lengths}
        attend = partial(packed_attention, q, k, v, q_starts, None)
        return flash_results(
            attend, partial(of_sequences, q, k, (q_starts, kv_starts)), q, keywords
        )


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
    options = Options(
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
    options = Options(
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
    options = Options(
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
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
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
    """Attention within packed sequences: q is (tokens, H, D), k and v are (tokens, G, D).

    With `block_table`, (N, P), k and v are (pages, page size, G, D), and have no gradient.
    """
    options = Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    if block_table is not None:
        return _paged(q, k, v, (cu_seqlens_q, cu_seqlens_k), block_table, options)
    return _packed({"q": q, "k": k, "v": v}, (cu_seqlens_q, cu_seqlens_k), options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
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
    options = Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    return _packed({"qkv": qkv}, (cu_seqlens, cu_seqlens), options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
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
    options = Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    return _packed({"q": q, "kv": kv}, (cu_seqlens_q, cu_seqlens_k), options)
