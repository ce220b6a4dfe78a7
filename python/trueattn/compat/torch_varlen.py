"""`torch.nn.attention.varlen`, on any device and with any float type.

The calls take the arguments of PyTorch 2.16, and `is_causal` of PyTorch 2.10.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn._arguments import read_integer
from trueattn.compat._boundaries import read_starts
from trueattn.compat._flash_options import flash_lse
from trueattn.compat._packing import lengths_of
from trueattn.compat._pages import check_pools, read_block_table
from trueattn.compat._tensors import beside, check_rows, check_tensor, read_numbers, read_scale
from trueattn.compat._values import read_truth
from trueattn.compat._window import read_window_size
from trueattn.torch import packed_attention
from trueattn.torch._assertions import check
from trueattn.torch._conventions import without_autocast
from trueattn.torch._distributed.dtensor import errors_reach_all_ranks
from trueattn.torch._runtime import check_devices

__all__ = ["AuxRequest", "varlen_attn", "varlen_attn_out"]


class AuxRequest(NamedTuple):
    """What to return beside the output. PyTorch's class of this name works too."""

    lse: bool = False


def _layout(
    query: Tensor, key: Tensor, value: Tensor, cu_seq_q: Any, cu_seq_k: Any, used: Any, table: Any
) -> dict[str, Any]:
    """The keywords of `packed_attention` that say where the tokens lie."""
    if table is None:
        for name, tensor in (("key", key), ("value", value)):
            check_tensor(name, tensor, "(tokens, heads, head size)", 3, 3)
        names = ("cu_seq_q", "cu_seq_k")
        q_starts, kv_starts = read_starts(names, (cu_seq_q, cu_seq_k), query, key.shape[0])
    else:
        check_pools(query, {"key": key, "value": value})
        if used is None:
            raise ValueError("seqused_k is None; expected each sequence's keys, with block_table")
        q_starts, kv_starts = read_starts(("cu_seq_q",) * 2, (cu_seq_q,) * 2, query, None)[0], None
    if used is not None:
        check_rows("seqused_k", used, q_starts.shape[0] - 1)
        used = beside(query, "seqused_k", used)
        if kv_starts is None:
            table = read_block_table(table, query, key, "seqused_k", used)
        else:
            fits = ((used >= 0) & (used <= lengths_of(kv_starts))).all()
            check(fits, "seqused_k is negative, or more than cu_seq_k gives its sequence")
    return {"q_starts": q_starts, "kv_starts": kv_starts, "kv_lengths": used, "page_table": table}


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int | Tensor,
    max_k: int | Tensor,
    is_causal: bool = False,
    return_aux: Any = None,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """Attention within packed sequences, whose last query stands at their last key.

    Args:
        query: (tokens, H, D). As in PyTorch, autocast changes no type.
        key: (key tokens, G, D), or with `block_table` (pages, any page size, G, D).
        value: Likewise, with a head size of its own.
        cu_seq_q: N + 1 cumulative counts.
        cu_seq_k: The same for the keys. It is not read if there is a `block_table`.
        max_q: Never read.
        max_k: Never read.
        is_causal: Sets the window's right bound to 0.
        return_aux: An `AuxRequest`.
        scale: 1 / sqrt(D) by default.
        window_size: (left, right) keys around the query; a negative bound is none.
        enable_gqa: G may be a divisor of H.
        seqused_k: (N): how many of each sequence's keys count.
        block_table: (N, P): each sequence's pages, which have no gradient. Needs `seqused_k`.
        num_splits: 1 asks for `row_invariant`. trueattn chooses the splits itself.

    Returns:
        (tokens, H, E), and on request the LSE, (H, tokens), with +inf for a row that sees no key.
    """
    with errors_reach_all_ranks(query, key, value):
        check_tensor("query", query, "(tokens, heads, head size)", 3, 3)
        options = _layout(query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table)
        if not read_truth("enable_gqa", enable_gqa) and key.shape[-2] != query.shape[1]:
            raise ValueError(
                f"key has {key.shape[-2]} heads; expected query's {query.shape[1]}, or "
                "enable_gqa=True"
            )
        if return_aux is not None and not hasattr(return_aux, "lse"):
            raise TypeError(f"return_aux is {return_aux!r}; expected an AuxRequest")
        return_lse = return_aux is not None and read_truth("return_aux.lse", return_aux.lse)
        options["causal"] = read_truth("is_causal", is_causal)
        options["window"] = read_window_size(read_numbers("window_size", window_size))
        if options["window"] == (None, 0):  # The kernels have a faster form for this.
            options |= {"causal": True, "window": None}
        options["scale"] = read_scale("scale", scale)
        is_unsplit = num_splits is not None and read_integer("num_splits", num_splits) == 1
        options["row_invariant"] = is_unsplit and query.is_cuda
        with without_autocast(query):
            results = packed_attention(query, key, value, return_lse=return_lse, **options)
        return (results[0], flash_lse(results[1])) if return_lse else results


def varlen_attn_out(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int | Tensor,
    max_k: int | Tensor,
    **options: Any,
) -> Any:
    """`varlen_attn`, whose output is copied into `out`."""
    check_tensor("out", out, "(tokens, heads, head size)", 3, 3)
    results = varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, **options)
    made, *aux = (results,) if isinstance(results, torch.Tensor) else results
    check_devices([("query", query), ("out", out)])
    if out.shape != made.shape or out.dtype != made.dtype:
        raise ValueError(
            f"out has shape {tuple(out.shape)} and type {out.dtype}; expected "
            f"{tuple(made.shape)} and {made.dtype}"
        )
    out.copy_(made)
    return (out, *aux) if aux else out
