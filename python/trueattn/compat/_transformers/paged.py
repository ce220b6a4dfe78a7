"""transformers' continuous batching, with its paged cache read in place.

It has no hook for another attention, so two methods are wrapped: the one that checks the
implementation's name, and the cache's `update`, which would gather every key at every step.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import continuous_batching

from trueattn.compat._transformers.internals import IMPLEMENTATION
from trueattn.compat._transformers.invariance import refusal
from trueattn.compat._transformers.starts import CHUNK
from trueattn.compat._transformers.watch import NAME, may_use_the_interface

STEP = "trueattn_paged_step"  # The keyword that leads from a layer's `update` to its attention.
_UNTOUCHED = "_trueattn_untouched_layers"


@dataclasses.dataclass
class Step:
    """What `update` returned for a layer, and where the layer's other keys are."""

    key: Tensor
    value: Tensor
    layer: int
    allocator: Any
    is_in_place: bool


def _untouched_layers(allocator: Any) -> set[int]:
    """Those seen to attend to the cache's keys and values as they are, unlike DiffLlama's."""
    layers: set[int] = vars(allocator).setdefault(_UNTOUCHED, set())
    return layers


def _update_in_place(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def wrapped(
        cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        if getattr(cache.config, IMPLEMENTATION) != NAME:
            return update(cache, key_states, value_states, layer_idx, kwargs)
        allocator, reads = cache.layer_to_allocator[layer_idx], kwargs["read_index"]
        # A sliding layer's new keys overwrite some that it needs, so those are gathered first.
        is_in_place = (
            allocator.supports_block_table
            and layer_idx in _untouched_layers(allocator)
            and reads[allocator.index].numel() > 0
        )
        if is_in_place:
            kwargs["read_index"] = [index[:0] for index in reads]
        key, value = update(cache, key_states, value_states, layer_idx, kwargs)
        kwargs["read_index"] = reads
        kwargs[STEP] = Step(key, value, layer_idx, allocator, is_in_place)
        return key, value

    return wrapped


def _page_table(slots: Tensor, starts: Tensor, longest: int, size: int) -> Tensor:
    """`slots` lists the place of every key in the cache, request after request."""
    firsts = starts[:-1, None] + torch.arange(0, longest, size, device=starts.device)
    return slots[firsts.clamp(max=slots.shape[0] - 1)] // size


def _realigned(k: Tensor, v: Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
    """Pages of one key put a sliding layer's keys in the tiles that they have in training."""
    q_starts, kv_starts = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]
    positions = keywords.get("position_ids")
    if positions is None or positions.ndim != 2:
        raise refusal("its sliding layers are not told how many keys the paged cache has dropped")
    lengths = positions[0, (q_starts[1:] - 1).clamp(min=0)] + 1
    shift = (lengths - kv_starts.diff()) % CHUNK
    keys = torch.arange(keywords["max_length_k"] + CHUNK, device=k.device)
    table = ((kv_starts[:-1] - shift)[:, None] + keys).clamp(0, k.shape[0] - 1)
    pages = {"k": k[:, None], "v": v[:, None], "page_table": table}
    return pages | {"kv_starts": None, "kv_lengths": kv_starts.diff() + shift}


def arguments(
    key: Tensor, value: Tensor, keywords: dict[str, Any], row_invariant: bool
) -> dict[str, Any]:
    """Those of `packed_attention` that say where each request's keys are, and which it sees."""
    step: Step = keywords[STEP]
    allocator, starts = step.allocator, keywords["cu_seq_lens_k"]
    if key is step.key and value is step.value:
        _untouched_layers(allocator).add(step.layer)
    elif step.is_in_place:
        raise NotImplementedError(f"Layer {step.layer} changes the keys of a paged cache at times")
    k, v = (x[0].transpose(0, 1) for x in (key, value))
    found = {"k": k, "v": v, "q_starts": keywords["cu_seq_lens_q"], "kv_starts": starts}
    found |= {"causal": True, "row_invariant": row_invariant}
    if step.is_in_place:
        k, v = allocator.get_cache_for_block_table(step.layer)
        slots = keywords["read_index"][allocator.index]
        table = _page_table(slots, starts, keywords["max_length_k"], k.shape[1])
        found |= {"k": k, "v": v, "page_table": table}
        found |= {"kv_starts": None, "kv_lengths": starts.diff()}
    elif width := getattr(allocator, "sliding_window", None):
        found["window"] = (width - 1, None)
        if row_invariant:
            found |= _realigned(k, v, keywords)
    return found


def _keep_trueattn(switch: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(switch)
    def wrapped(manager: Any, model: Any, *args: Any, **keywords: Any) -> None:
        if getattr(model.config, IMPLEMENTATION) != NAME or not may_use_the_interface(model):
            switch(manager, model, *args, **keywords)

    return wrapped


def _refuse_trueattn(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def wrapped(manager: Any, model: Any, *args: Any, **keywords: Any) -> None:
        if getattr(model.config, IMPLEMENTATION) == NAME:
            raise NotImplementedError(
                "trueattn serves continuous batching through the paged cache of transformers "
                f"5.27, and that of {transformers.__version__} differs; use that release, or "
                "call generate"
            )
        init(manager, model, *args, **keywords)

    return wrapped


def is_supported() -> bool:
    update = continuous_batching.PagedAttentionCache.update
    return (
        hasattr(continuous_batching.ContinuousBatchingManager, "switch_to_cb_friendly_attn")
        and hasattr(continuous_batching, "cache_allocators")
        and list(inspect.signature(update).parameters)[1:]
        == ["key_states", "value_states", "layer_idx", "kwargs"]
    )


def install() -> None:
    manager: Any = continuous_batching.ContinuousBatchingManager
    cache: Any = continuous_batching.PagedAttentionCache
    if is_supported():
        manager.switch_to_cb_friendly_attn = _keep_trueattn(manager.switch_to_cb_friendly_attn)
        cache.update = _update_in_place(cache.update)
    else:
        manager.__init__ = _refuse_trueattn(manager.__init__)
