"""flash-attn's call for decoding."""

import functools
from typing import Any

import torch
from torch import Tensor

from trueattn._arguments import read_integer
from trueattn.compat import _rotary
from trueattn.compat._flash_cache import read_cache
from trueattn.compat._flash_options import Options, flash_lse
from trueattn.compat._pages import check_pools
from trueattn.compat._tensors import check_tensor, read_numbers
from trueattn.compat._values import read_truth
from trueattn.torch._assertions import check
from trueattn.torch._conventions import without_autocast
from trueattn.torch._operators.no_backward import without_backward
from trueattn.torch._runtime import check_devices, is_dtensor

_NO_BACKWARD = (
    "flash_attn_with_kvcache has no backward pass, as in flash-attn; train with flash_attn_func"
)


def _like_cache(name: str, x: Tensor, k_cache: Tensor) -> Tensor:
    """Autocast gives way to the cache's type, since it would copy the whole cache."""
    if x.dtype == k_cache.dtype:
        return x
    may_cast = name != "v_cache" and x.is_floating_point() and (x.is_cpu or x.is_cuda)
    if may_cast and torch.is_autocast_enabled(x.device.type):
        return x.to(k_cache.dtype)
    raise TypeError(f"{name} has type {x.dtype}; expected k_cache's {k_cache.dtype}")


def _check_tensors(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any) -> None:
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v)):
        if is_dtensor(x):
            raise NotImplementedError(f"{name} is a DTensor; expected a rank's own, to_local()")
    check_tensor("q", q, "(batch, length, heads, head size)", 4, 4)
    check_pools(q, {"k_cache": k_cache, "v_cache": v_cache})
    _like_cache("v_cache", v_cache, k_cache)
    heads, size = k_cache.shape[2:]
    if size != q.shape[3] or heads == 0 or q.shape[2] % heads:
        raise ValueError(
            f"k_cache has {heads} heads of size {size}; expected a divisor of q's {q.shape[2]}, "
            f"of size {q.shape[3]}"
        )
    if k is None and v is None:
        return
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_tensor(name, new, "(batch, new tokens, heads, head size)", 4, 4)
        check_devices([("q", q), (name, new)])
        expected = (q.shape[0], k.shape[1], *cache.shape[2:])
        if new.shape != expected:
            raise ValueError(f"{name} has shape {tuple(new.shape)}; expected {expected}")
        if any(cache.stride(dim) == 0 and cache.shape[dim] > 1 for dim in range(4)):
            raise ValueError(f"{name}_cache is expanded, so writes would collide; clone it")


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes new keys and values into a cache, and attends over it. There is no backward pass.

    Args:
        q: (B, L, H, D).
        k_cache: (entries, S, G, D), or with `block_table` (pages, any page size, G, D).
        v_cache: Likewise.
        k: (B, new tokens, G, D), written in place from `cache_seqlens` on.
        v: Likewise.
        rotary_cos: (positions, R / 2). Turns the first R features of `k` and `q`, whose token t
            stands at `cache_seqlens` + t. Without `causal` or a window, all of `q` has t = 0.
        rotary_sin: Likewise.
        cache_seqlens: An int or (B): the slots in use before the call, left padding included.
            None means all.
        cache_batch_idx: (B): each sequence's entry in the cache.
        cache_leftpad: (B): the slot of each sequence's first key.
        block_table: (B, P): each sequence's pages.
        softmax_scale: 1 / sqrt(D) by default.
        causal: The last query stands at the last key, also for the window and ALiBi.
        window_size: (left, right) keys around the query; a negative bound is none.
        softcap: Off unless it is positive.
        rotary_interleaved: Pairs feature 2i with 2i + 1, and otherwise i with i + R / 2.
        alibi_slopes: (H) or (B, H).
        num_splits: 1 asks for `row_invariant`. trueattn chooses the splits itself.
        return_softmax_lse: Also return the LSE, (B, H, L), with +inf for a row that sees no key.
    """
    _check_tensors(q, k_cache, v_cache, k, v)
    options = Options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, True, False)
    keywords = options.translate()
    keywords["return_lse"], interleaved = (
        read_truth(name, read_numbers(name, flag))
        for name, flag in (
            ("return_softmax_lse", return_softmax_lse),
            ("rotary_interleaved", rotary_interleaved),
        )
    )
    keywords["row_invariant"] = read_integer("num_splits", num_splits) == 1 and q.is_cuda
    if k is not None and cache_seqlens is None:
        raise ValueError("cache_seqlens is None; expected the places at which to write k and v")
    new_keys = 0 if k is None else k.shape[1]
    cache, conditions = read_cache(
        q, k_cache, v_cache, new_keys, cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    )
    # The call would refuse them only after the cache was written.
    slopes, (batch, _, heads, _) = keywords["alibi_slopes"], q.shape
    if slopes is not None and tuple(slopes.shape) not in ((heads,), (1, heads), (batch, heads)):
        raise ValueError(
            f"alibi_slopes has shape {tuple(slopes.shape)}; expected ({heads},) or {(batch, heads)}"
        )
    turned_queries = q.shape[1] if keywords["causal"] or keywords["window"] is not None else 1
    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise ValueError("rotary_cos or rotary_sin is given without k and v; expected new keys")
        _rotary.check_tables(rotary_cos, rotary_sin, q)
        assert rotary_cos is not None
        fits = cache.filled <= rotary_cos.shape[0] - max(new_keys, turned_queries)
        conditions["rotary_cos has no row for a position that cache_seqlens gives"] = fits.all()
    for fault, holds in conditions.items():
        check(holds, fault)

    def rotate(x: Tensor, tokens: int) -> Tensor:
        if rotary_cos is None or rotary_sin is None:
            return x
        positions = cache.filled[:, None] + torch.arange(tokens, device=x.device)
        positions = positions.clamp(0, rotary_cos.shape[0] - 1)
        return _rotary.rotate(x, positions, rotary_cos, rotary_sin, interleaved)

    with torch.no_grad():
        query = rotate(_like_cache("q", q, k_cache), turned_queries)
        if k is not None and v is not None:
            is_valid = functools.reduce(
                torch.logical_and, conditions.values(), q.new_ones((), dtype=torch.bool)
            )
            key = rotate(_like_cache("k", k, k_cache), new_keys)
            cache.append(key, _like_cache("v", v, k_cache), is_valid)
        with without_autocast(q):
            made = cache.attend(query, keywords)
        results = [made[0], flash_lse(made[1])] if keywords["return_lse"] else [made]
    sources = [q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes]
    results = without_backward(_NO_BACKWARD, results, sources)
    return tuple(results) if keywords["return_lse"] else results[0]
