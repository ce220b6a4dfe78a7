"""Which call serves a layer: `attention`, or `packed_attention` by starts or by pages."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from trueattn.compat._transformers import invariance, paged, starts
from trueattn.compat._transformers.mask import CompactMask
from trueattn.torch import _private, attention, packed_attention
from trueattn.torch._assertions import check, is_free_to_read


def _invariantly(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any], positions: Any
) -> Any:
    if mask is not None and not isinstance(mask, CompactMask):
        raise invariance.refusal("a 4-D attention_mask does not say where its sequences begin")
    if options["bias"] is not None or "score_mod" in options:
        raise invariance.refusal("its position_bias is indexed by row, and not by sequence")
    if "mask_mod" in options:
        raise invariance.refusal(starts.MORE_THAN_A_RULE)
    if (ids := options.get("q_segment_ids")) is not None:
        check(starts.are_in_order(ids), "Sequences numbered out of order cannot be row-invariant")
    packs = starts.as_packs(options, q, k.shape[1])
    if packs["causal"]:
        starts.check_positions(packs, positions, q.shape[1])
    if mask is not None and mask.dropped is not None:
        packs, k, v = starts.restore_dropped_keys(packs, k, v, mask.dropped)
    return packed_attention(q, k, v, row_invariant=True, **packs)


def _may_become_starts(options: dict[str, Any]) -> bool:
    """Masks, biases, functions and dropout are indexed by row, and a pack's by sequence."""
    ids = options.get("q_segment_ids")
    if ids is None or "score_mod" in options or "mask_mod" in options:
        return False
    is_plain = options.get("mask") is None and options["bias"] is None and options["dropout"] == 0
    # A traced program may be bound for ONNX, which has no packs.
    is_traced = torch.compiler.is_compiling() or _private.is_jit_tracing()
    return is_plain and not is_traced and ids.numel() > 0


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
    keywords: dict[str, Any],
) -> Any:
    """`options` are those of `attention`, made from the layer's `mask` and `keywords`."""
    if invariance.is_active():
        with invariance.suspended():
            if options["dropout"] == 0:
                return _invariantly(q, k, v, mask, options, keywords.get("position_ids"))
            invariance.warn_of_dropout()
            return attention(q, k, v, **options)
    if _may_become_starts(options):
        # A GPU would have to wait to count the sequences, unless boundaries alone have made them.
        is_counted = q.is_cuda and getattr(mask, "segment_ids", None) is None
        ids = options["q_segment_ids"]
        if is_counted or (is_free_to_read(ids) and starts.are_in_order(ids)):
            at_most = len(keywords["cu_seq_lens_q"]) - 1 if is_counted else None
            return packed_attention(q, k, v, **starts.as_packs(options, q, k.shape[1], at_most))
    return attention(q, k, v, **options)


def attend_to_pages(
    q: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], keywords: dict[str, Any]
) -> Tensor:
    """A step of continuous batching, whose requests share one row."""
    is_invariant = invariance.is_active()
    with invariance.suspended() if is_invariant else contextlib.nullcontext():
        found = paged.arguments(key, value, keywords, is_invariant)
        out: Tensor = packed_attention(q[0], **found, **options)
    return out[None]
