"""Importing this module registers `attn_implementation="trueattn"` with transformers.

import trueattn.compat.transformers

model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="trueattn")

`make_row_invariant(model)` also gives a generated token the bits that it has in training, and
`fuse_position_bias(model)` keeps the position bias of T5, Swin or BEiT at the size of its table.
"""

from typing import Any

import torch
import transformers
from torch import Tensor

# The first refuses old releases of transformers, before another import fails on them.
from trueattn.compat._transformers import (
    internals,  # noqa: F401
    models,
    paged,
    routes,
    tables,
    weights,
)
from trueattn.compat._transformers.invariance import make_row_invariant
from trueattn.compat._transformers.layers import heeds_is_causal
from trueattn.compat._transformers.mask import CompactMask, build_mask, mask_mod_of
from trueattn.compat._transformers.packing import explicit_packing
from trueattn.compat._transformers.position_bias import as_diagonals, fuse_position_bias
from trueattn.compat._transformers.watch import NAME, note_call
from trueattn.torch._conventions import check_rank, mask_or_bias
from trueattn.torch._operators.dropout_words import check_seed

__all__ = ["fuse_position_bias", "make_row_invariant"]

_ADVICE = 'use attn_implementation="eager"'
_REFUSED = {"head_mask": "scales the weights", "block_table": "reads a paged cache"}


def _refuse_the_impossible(keywords: dict[str, Any], mask: Tensor | None) -> None:
    advice = f"which trueattn cannot do; {_ADVICE}"
    is_paged = type(keywords.get("cache")).__name__.startswith("Paged") or "read_index" in keywords
    if is_paged and paged.STEP not in keywords:
        raise NotImplementedError(f"cache is paged, and the layer has not updated it, {advice}")
    for name, meaning in _REFUSED.items():
        if keywords.get(name) is not None:
            raise NotImplementedError(f"{name} {meaning}, {advice}")
    # The blocks' size is not passed. A model that builds its own mask has put them into it.
    is_own_mask = mask is not None and not isinstance(mask, CompactMask)
    if keywords.get("block_indices") is not None and not is_own_mask:
        raise NotImplementedError(f"block_indices selects blocks without a mask, {advice}")


def _from_compact_mask(mask: CompactMask, batch: int, q_len: int, kv_len: int) -> dict[str, Any]:
    if mask.steps and mask.shape[0] != 1 and mask.shape[0] != batch:
        raise ValueError(f"attention_mask has shape {tuple(mask.shape)}; expected {batch} rows")
    has_rule = mask.causal or mask.window is not None or len(mask.steps) > 0
    if has_rule and (mask.shape[2] != q_len or mask.shape[3] != kv_len):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; expected {q_len} queries and "
            f"{kv_len} keys"
        )
    options: dict[str, Any] = {
        "mask": mask.visible,
        "causal": mask.causal,
        "window": mask.window,
        "q_offset": mask.q_offset,
        "q_segment_ids": mask.segment_ids,
        "kv_segment_ids": mask.segment_ids,
    }
    if mask.steps:
        options["mask_mod"] = mask_mod_of(mask)
    return options


def _without_mask(
    module: torch.nn.Module, is_causal: bool | None, width: int | None, q_len: int, kv_len: int
) -> dict[str, Any]:
    """As in transformers' own routes, a lone query is the newest token, and others start at 0."""
    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    causal = causal and heeds_is_causal(module)
    options: dict[str, Any] = {"causal": causal, "q_offset": kv_len - 1 if q_len == 1 else 0}
    # A model puts its window into the mask. DiffusionGemma names one and means every key.
    if width is not None and not hasattr(module, "config"):
        options["window"] = (width - 1, width - 1)
    return options


def _selected_keys(indices: Any, q_len: int, kv_len: int) -> Tensor:
    """`indices` as a mask. It lists the keys of each query, and fills up with invalid ones."""
    is_integer = isinstance(indices, Tensor) and indices.dtype in (torch.int32, torch.int64)
    if not is_integer or indices.ndim not in (3, 4) or indices.shape[-2] != q_len:
        raise NotImplementedError(
            f"indices is no integer tensor of shape (batch, [heads,] {q_len}, keys); {_ADVICE}"
        )
    indices = indices[:, None] if indices.ndim == 3 else indices
    slots = indices.long().where((indices >= 0) & (indices < kv_len), kv_len)
    selected: Tensor = slots.new_zeros(*slots.shape[:-1], kv_len + 1, dtype=torch.bool)
    return selected.scatter(-1, slots, True)[..., :kv_len]


def _share_of_keys(lse: Tensor, sinks: Tensor) -> Tensor:
    """One more logit, of no value, leaves the keys this share of each row's weight."""
    check_rank("sinks", sinks, "(batch, heads, queries, 1)", 4, 4)
    if sinks.shape[-1] != 1:
        raise ValueError(f"sinks has shape {tuple(sinks.shape)}; expected one for each query")
    return torch.sigmoid(lse[..., None] - sinks)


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
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """transformers' attention interface: (B, H, L, D) in, (B, L, H, D) out.

    As in eager attention, a mask already holds causality and the window, so `is_causal` and
    `sliding_window` count only without one. `s_aux` is a sink for each head, and `sinks`, of shape
    (B, H, L, 1), one for each query.
    """
    note_call()
    biases: list[Any]
    biases, attention_mask = tables.split_grids(attention_mask, query.shape[2], key.shape[2])
    _refuse_the_impossible(keywords, attention_mask)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if q.shape[0] == 1 and k.shape[0] != 1:
        q = q.expand(k.shape[0], -1, -1, -1)
    q_len, kv_len = q.shape[1], k.shape[1]
    dropout = dropout if getattr(module, "training", True) else 0.0
    given = None if position_bias is None else as_diagonals(module, position_bias, q_len, kv_len)
    if isinstance(given, tables.Diagonals):
        biases, given = [*biases, given], None
    _, bias = mask_or_bias("position_bias", given, q)
    terms = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}

    gives_weights = weights.are_asked_for(module, keywords)
    if paged.STEP in keywords:
        if gives_weights:
            raise NotImplementedError(f"output_attentions is set for a paged cache; {_ADVICE}")
        if biases or any(x is not None for x in (attention_mask, bias, sinks, indices)):
            raise NotImplementedError(
                f"{type(module).__name__} has a mask, a bias or a selection of keys of its own, "
                "which trueattn cannot apply to a paged cache; call generate"
            )
        return routes.attend_to_pages(q, key, value, terms, keywords), None
    if isinstance(attention_mask, CompactMask) and attention_mask.dense is not None:
        attention_mask = attention_mask.dense
    if isinstance(attention_mask, CompactMask):
        options = _from_compact_mask(attention_mask, q.shape[0], q_len, kv_len)
    elif attention_mask is None:
        options = _without_mask(module, is_causal, sliding_window, q_len, kv_len)
    else:
        check_rank("attention_mask", attention_mask, "(batch, heads, queries, keys)", 0, 4)
        mask, additive = mask_or_bias("attention_mask", attention_mask, q)
        options = {"mask": mask}
        if additive is not None:
            bias = additive if bias is None else bias + additive
    options.update(explicit_packing(module, keywords, attention_mask, q, kv_len))
    if indices is not None:
        selected, visible = _selected_keys(indices, q_len, kv_len), options.get("mask")
        options["mask"] = selected if visible is None else selected & visible
    options.update(terms, bias=bias, return_lse=sinks is not None)
    if biases:
        options.update(tables.as_options(biases, q, kv_len, options))

    if gives_weights and dropout > 0:
        options["seed"] = check_seed(None, q.device)
    out = routes.attend(q, k, v, attention_mask, options, keywords)
    share = None
    if sinks is not None:
        out, lse = out
        share = _share_of_keys(lse, sinks)
        out = (out * share.transpose(1, 2)).to(out.dtype)
    if not gives_weights:
        return out, None
    return out, weights.of_layer(module, q, k, options, share).to(out.dtype)


transformers.AttentionInterface.register(NAME, _attention_forward)
transformers.AttentionMaskInterface.register(NAME, build_mask)
models.install()
paged.install()
