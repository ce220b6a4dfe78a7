"""What flash-attn's calls return: the output, and on request the LSE and the probabilities."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trueattn.compat._flash_options import flash_lse
from trueattn.torch import attention_weights
from trueattn.torch._operators.dropout_words import check_seed


def flash_results(
    attend: Callable[..., Any],
    probabilities: Callable[..., Tensor],
    q: Tensor,
    keywords: dict[str, Any],
) -> Any:
    """Both functions take the keywords. As in the original, only dropout gives probabilities."""
    if not keywords["return_lse"]:
        return attend(**keywords)
    if keywords["dropout"] == 0:
        out, lse = attend(**keywords)
        return out, flash_lse(lse), out.new_empty(0)
    keywords = keywords | {"seed": check_seed(None, q.device)}
    out, lse = attend(**keywords)
    del keywords["return_lse"]
    with torch.no_grad():
        return out, flash_lse(lse), probabilities(**keywords).to(out.dtype)


def signed_weights(q: Tensor, k: Tensor, **keywords: Any) -> Tensor:
    """The softmax, with a minus sign where dropout drops it."""
    weights = functools.partial(attention_weights, q, k, **keywords)
    plain = weights(dropout=0.0)
    return plain.where((weights() != 0) | (plain == 0), -plain)


def of_sequences(q: Tensor, k: Tensor, starts: tuple[Tensor, Tensor], **keywords: Any) -> Tensor:
    """`signed_weights`, padded to (N, H, most queries, most keys). It waits for the starts."""
    q_starts, kv_starts = (x.tolist() for x in starts)
    sizes = [max(x.diff().tolist(), default=0) for x in starts]
    padded = q.new_zeros(len(q_starts) - 1, q.shape[1], *sizes)
    slopes, origins, table = map(keywords.get, ("alibi_slopes", "dropout_origin", "page_table"))
    for n, entry in enumerate(padded):
        queries, count = q[q_starts[n] : q_starts[n + 1]], kv_starts[n + 1] - kv_starts[n]
        own = {
            "q_offset": count - len(queries),
            "dropout_origin": (n, 0, 0, 0)
            if origins is None
            else (0, 0, q_starts[n], kv_starts[n]),
            "alibi_slopes": slopes
            if slopes is None or slopes.ndim < 2
            else slopes.expand(len(padded), -1)[n],
        }
        if table is not None:
            own |= {"page_table": table[n], "kv_lengths": count}
        keys = k if table is not None else k[kv_starts[n] : kv_starts[n + 1]]
        entry[:, : len(queries), :count] = signed_weights(queries, keys, **keywords | own)[
            ..., :count
        ]
    return padded
