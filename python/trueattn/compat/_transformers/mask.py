"""The mask that transformers builds for trueattn: a description, in the shape of a tensor."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from trueattn.compat._transformers.internals import captured, code_of
from trueattn.torch import _private

MaskFunction = Callable[..., Any]
Window = tuple[int | None, int | None]

_PARTS = ("visible", "q_offset", "segment_ids", "dropped", "dense")
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_CONFIGS_OF_READERS: set[type] = set()


def expect_reading(config_types: Iterable[type]) -> None:
    """Models with these configs have their own attention, so they get eager attention's mask."""
    _CONFIGS_OF_READERS.update(config_types)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)`, but a small tensor leaves the host without waiting for the device."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    if tensor.ndim == 0:
        return torch.zeros_like(tensor, device=device) + tensor
    return tensor.to(device, non_blocking=True)


class CompactMask(Tensor):
    """A (B, 1, T, S) mask that stores only its rule.

    It must be a tensor of four axes, because `generate` hands it back to the model, which passes
    only such masks on unchanged. It stays compact when detached, moved or cut to some queries. A
    model that computes with it gets what eager attention would have got: zeros and the type's
    minimum. From then on `dense` is the truth, since the model may write to it.

    `dropped`, (B), counts the real keys of each row that a sliding cache no longer holds.
    """

    causal: bool
    window: Window | None
    visible: Tensor | None
    q_offset: Tensor | None
    segment_ids: Tensor | None
    dropped: Tensor | None
    dense: Tensor | None

    __torch_function__ = _private.no_torch_function

    @staticmethod
    def __new__(cls, shape: Sequence[int], like: Tensor, *_: Any) -> "CompactMask":
        return _private.make_wrapper(cls, shape, dtype=like.dtype, device=like.device)

    def __init__(
        self,
        shape: Sequence[int],
        like: Tensor,
        causal: bool,
        window: Window | None,
        visible: Tensor | None,
        q_offset: Tensor | None,
        segment_ids: Tensor | None,
        dropped: Tensor | None = None,
        dense: Tensor | None = None,
    ) -> None:
        self.like, self.causal, self.window = like, causal, window
        self.visible, self.q_offset, self.segment_ids = visible, q_offset, segment_ids
        self.dropped, self.dense = dropped, dense
        self.viewed: CompactMask | None = None
        self.views: list[tuple[weakref.ref[CompactMask], Callable[[Tensor], Tensor]]] = []

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask({tuple(self.shape)}, causal={self.causal}, window={self.window})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[bool, Window | None]]:
        names = [name for name in ("like", *_PARTS) if getattr(self, name) is not None]
        return names, (self.causal, self.window)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], rule: tuple[bool, Window | None], shape: Sequence[int], _: Any
    ) -> "CompactMask":
        return CompactMask(shape, parts["like"], *rule, *(parts.get(name) for name in _PARTS))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        mask, *cut = args or [None]
        if isinstance(mask, cls) and mask.dense is None:
            if func is _private.to_copy:
                like = func(mask.like, **kwargs)
                if like.is_floating_point():
                    return mask._like(like)
            elif func in _ALIASES:
                return mask._link(mask._like(mask.like), func)
            elif func is torch.ops.aten.slice.Tensor and (rows := mask._rows(*cut)) is not None:
                return mask._link(rows, lambda dense: func(dense, *cut))
        args, kwargs = _private.tree_map_only(cls, cls._spell_out, (args, kwargs))
        return func(*args, **kwargs)

    def _like(self, like: Tensor) -> "CompactMask":
        parts = [getattr(self, name) for name in _PARTS]
        moved = [None if part is None else move(part, like.device) for part in parts]
        return CompactMask(self.shape, like, self.causal, self.window, *moved)

    def _rows(self, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
        """A run of queries, as Gemma 4 takes for its last layers. None for any other slice."""
        rows = torch.arange(self.shape[2], device=self.device)[start:end]
        if axis != 2 or step != 1 or self.segment_ids is not None or rows.shape[0] == 0:
            return None
        visible = self.visible
        if visible is not None and visible.shape[2] != 1:
            visible = visible[:, :, start:end]
        offset = rows[0] + (0 if self.q_offset is None else self.q_offset)
        shape = (*self.shape[:2], rows.shape[0], self.shape[3])
        parts = (visible, offset, None, self.dropped)
        return CompactMask(shape, self.like, self.causal, self.window, *parts)

    def _link(self, view: "CompactMask", take: Callable[[Tensor], Tensor]) -> "CompactMask":
        """Once either is spelled out, the two share memory, so that a write reaches both."""
        view.viewed = self
        self.views.append((weakref.ref(view), take))
        return view

    def _become(self, dense: Tensor) -> None:
        self.dense = dense
        for reference, take in self.views:
            if (view := reference()) is not None:
                view._become(take(dense))

    def _spell_out(self) -> Tensor:
        if self.dense is None and self.viewed is not None:
            self.viewed._spell_out()
        if self.dense is None:
            self._become(self._compute_dense())
        assert self.dense is not None
        return self.dense

    def _compute_dense(self) -> Tensor:
        warnings.warn(
            "This model computes with its attention mask, so the whole mask is built.",
            stacklevel=2,
        )
        query, key = (torch.arange(size, device=self.device) for size in self.shape[2:])
        ahead = key - query[:, None] - (0 if self.q_offset is None else self.q_offset)
        left, right = self.window or (None, None)
        visible = ahead <= 0 if self.causal else torch.ones_like(ahead, dtype=torch.bool)
        if left is not None:
            visible = visible & (ahead >= -left)
        if right is not None:
            visible = visible & (ahead <= right)
        if self.visible is not None:
            visible = visible & self.visible
        if self.segment_ids is not None:
            ids = self.segment_ids[:, None, None]
            visible = visible & (ids == ids.mT)
        dense = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return dense.masked_fill(~visible, torch.finfo(self.dtype).min)


@dataclasses.dataclass
class _Rule:
    causal: bool = False
    window: Window | None = None
    segment_ids: Tensor | None = None
    uses_position_ids: bool = False


_AND = code_of("and_masks", "mask_functions")
_LEFT_WINDOW = code_of("sliding_window_overlay", "sliding_window")
_BOTH_WINDOWS = code_of("sliding_window_bidirectional_overlay", "sliding_window")
_PACKED = code_of("packed_sequence_mask_function", "packed_sequence_mask")
_BY_POSITION_IDS = code_of("remap_positions_for_packed_sequence", "mask_function", "position_ids")


def _read(function: MaskFunction, rule: _Rule) -> bool:
    """Adds a mask function to the rule. False if it is not made of the functions that we know."""
    if function is masking_utils.bidirectional_mask_function:
        return True
    if function is masking_utils.causal_mask_function:
        rule.causal = True
        return True
    if torch.compiler.is_dynamo_compiling() and not _private.compiler_reads_closures:
        return False
    code = getattr(function, "__code__", False)
    if code is _AND:
        return all(_read(part, rule) for part in captured(function, "mask_functions"))
    if code is _LEFT_WINDOW and rule.window is None:
        rule.window = (captured(function, "sliding_window") - 1, None)
    elif code is _BOTH_WINDOWS and rule.window is None:
        rule.window = (captured(function, "sliding_window"),) * 2
    elif code is _PACKED and rule.segment_ids is None:
        rule.segment_ids = captured(function, "packed_sequence_mask")
    elif code is _BY_POSITION_IDS and rule.segment_ids is None:
        rule.uses_position_ids = True
        return _read(captured(function, "mask_function"), rule) and rule.segment_ids is None
    else:
        return False
    return True


def _recognize(function: MaskFunction, is_whole_square: bool) -> _Rule | None:
    rule = _Rule()
    if not _read(function, rule) or (rule.window is not None and (rule.window[0] or 0) < 0):
        return None
    if rule.segment_ids is not None:
        # Within a packed sequence position ids step by one, so they may be replaced by indices.
        return rule if is_whole_square else None
    return None if rule.uses_position_ids else rule


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    config: object = None,
    **hints: Any,
) -> Tensor | None:
    """transformers' mask interface. The two offsets are the positions of query 0 and key 0."""
    request: dict[str, Any] = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "use_vmap": use_vmap,
        "device": device,
    }
    # Informer's encoder halves its input from layer to layer, and needs None for "hide nothing".
    if type(config) in _CONFIGS_OF_READERS or getattr(config, "model_type", None) == "informer":
        return masking_utils.eager_mask(**request, dtype=dtype, **hints)
    shape = (batch_size, 1, q_length, kv_length)
    like = torch.empty(0, dtype=dtype if dtype.is_floating_point else torch.float32, device=device)
    # The subtraction also copies a static cache's counter, which its layers advance in place.
    offset = q_offset - kv_offset
    is_aligned = not isinstance(offset, Tensor) and offset == 0 and q_length == kv_length
    rule = _recognize(mask_function, is_aligned and kv_offset == 0)
    if rule is None:
        visible = masking_utils.sdpa_mask(**request, allow_is_causal_skip=False)
        return CompactMask(shape, like, False, None, visible, None, None)

    visible = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if visible is not None:
        visible = visible[:, None, None, kv_offset : kv_offset + kv_length].bool()
    offsets = None
    if not is_aligned and (rule.causal or rule.window is not None):
        offsets = torch.zeros((), dtype=torch.int64, device=device) + offset
    dropped = None
    # Only a row-invariant model reads this, and that is never compiled.
    if rule.window is not None and not torch.compiler.is_compiling() and kv_offset > 0:
        dropped = torch.full((batch_size,), kv_offset, device=device)
        if attention_mask is not None:
            dropped = attention_mask[:, :kv_offset].bool().sum(1)
    parts = (visible, offsets, rule.segment_ids, dropped)
    return CompactMask(shape, like, rule.causal, rule.window, *parts)
