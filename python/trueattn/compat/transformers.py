"""Importing this module registers `attn_implementation="trueattn"` with transformers.

import trueattn.compat.transformers

model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="trueattn")
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from trueattn.compat import _packing
from trueattn.compat._transformers_mask import CompactMask, build_mask
from trueattn.torch import attention
from trueattn.torch._conventions import check_rank, mask_or_bias

__all__: list[str] = []

_NAME = "trueattn"
_REFUSED = {
    "head_mask": "scales the weights",
    "indices": "selects keys by index",
    "block_indices": "selects blocks of keys by index",
    "block_table": "reads a paged cache",
    "sinks": "gives each query a sink of its own",
}


def _refuse_the_impossible(keywords: dict[str, Any]) -> None:
    advice = 'which trueattn cannot do; use attn_implementation="eager"'
    if keywords.get("output_attentions"):
        raise NotImplementedError(f"output_attentions returns the weights, {advice}")
    if type(keywords.get("cache")).__name__.startswith("Paged"):
        raise NotImplementedError(f"cache is paged, and must be read page by page, {advice}")
    for name, meaning in _REFUSED.items():
        if keywords.get(name) is not None:
            raise NotImplementedError(f"{name} {meaning}, {advice}")


def _from_compact_mask(mask: CompactMask, q_len: int, kv_len: int) -> dict[str, Any]:
    is_banded = mask.causal or mask.window is not None
    if is_banded and (mask.shape[2] != q_len or mask.shape[3] != kv_len):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; expected {q_len} queries and "
            f"{kv_len} keys"
        )
    return {
        "mask": mask.visible,
        "causal": mask.causal,
        "window": mask.window,
        "q_offset": mask.q_offset,
        "q_segment_ids": mask.segment_ids,
        "kv_segment_ids": mask.segment_ids,
    }


def _without_mask(causal: bool, width: int | None, q_len: int, kv_len: int) -> dict[str, Any]:
    """As in transformers' own routes, a lone query is the newest token, and others start at 0."""
    options: dict[str, Any] = {"causal": causal, "q_offset": kv_len - 1 if q_len == 1 else 0}
    if width is not None:
        options["window"] = (width - 1, width - 1)
    return options


def _explicit_packing(keywords: dict[str, Any], q: Tensor, kv_len: int) -> dict[str, Any]:
    """Cumulative lengths count the tokens of the whole batch, row after row."""
    starts: tuple[Any, Any] = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if starts[0] is None and starts[1] is None:
        return {}
    _packing.check_boundaries(("cu_seq_lens_q", "cu_seq_lens_k"), *starts)
    batch, q_len = q.shape[:2]
    q_ids, kv_ids, positions = _packing.unpack(
        starts[0].to(q.device), starts[1].to(q.device), batch * q_len, batch * kv_len
    )
    if positions is not None:
        first_keys = kv_len * torch.arange(batch, device=q.device)
        positions = positions.view(batch, q_len) - first_keys[:, None]
    return {
        "q_segment_ids": q_ids.view(batch, q_len),
        "kv_segment_ids": kv_ids.view(batch, kv_len),
        "q_positions": positions,
        "q_offset": None,
    }


def _attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: (B, H, L, D) in, (B, L, H, D) out.

    As in eager attention, a mask already holds causality and the window, so `is_causal` and
    `sliding_window` count only without one.
    """
    _refuse_the_impossible(keywords)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if q.shape[0] == 1 and k.shape[0] != 1:
        q = q.expand(k.shape[0], -1, -1, -1)
    q_len, kv_len = q.shape[1], k.shape[1]
    _, bias = mask_or_bias("position_bias", position_bias, q)

    if isinstance(attention_mask, CompactMask) and attention_mask.dense is not None:
        attention_mask = attention_mask.dense
    if isinstance(attention_mask, CompactMask):
        options = _from_compact_mask(attention_mask, q_len, kv_len)
    elif attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = _without_mask(bool(causal), sliding_window, q_len, kv_len)
    else:
        check_rank("attention_mask", attention_mask, "(batch, heads, queries, keys)", 0, 4)
        mask, additive = mask_or_bias("attention_mask", attention_mask, q)
        options = {"mask": mask}
        if additive is not None:
            bias = additive if bias is None else bias + additive
    options.update(_explicit_packing(keywords, q, kv_len))

    out = attention(
        q, k, v, bias=bias, scale=scaling, softcap=softcap, sinks=s_aux, dropout=dropout, **options
    )
    return out, None


AttentionInterface.register(_NAME, _attention_forward)
AttentionMaskInterface.register(_NAME, build_mask)
