"""The mask that transformers builds for trueattn: a description, in the shape of a tensor."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from trueattn.compat._transformers.programs import Steps, may_pass_functions, record, replay
from trueattn.compat._transformers.rules import Rule, Window, find_rule
from trueattn.torch import _private
from trueattn.torch._assertions import is_free_to_read, require
from trueattn.torch._functions.tracing import MaskMod
from trueattn.torch._runtime import is_on_tpu

_PARTS = ("visible", "q_offset", "segment_ids", "dropped", "dense", "kv_offset")
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_SLICE = torch.ops.aten.slice.Tensor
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

    `dropped`, (B), counts the real keys of each row that a sliding cache no longer holds. `steps`
    and `tables` are a recorded mask function, which counts key 0 as `kv_offset`.
    """

    causal: bool
    window: Window | None
    visible: Tensor | None
    q_offset: Tensor | None
    segment_ids: Tensor | None
    dropped: Tensor | None
    dense: Tensor | None
    kv_offset: Tensor | None
    steps: Steps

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
        kv_offset: Tensor | None = None,
        steps: Steps = (),
        *tables: Tensor,
    ) -> None:
        self.like, self.causal, self.window = like, causal, window
        self.visible, self.q_offset, self.segment_ids = visible, q_offset, segment_ids
        self.dropped, self.dense, self.kv_offset, self.steps = dropped, dense, kv_offset, steps
        # A compiler finds inner tensors by name.
        self.table_names = tuple(f"table_{number}" for number in range(len(tables)))
        for name, table in zip(self.table_names, tables, strict=True):
            setattr(self, name, table)
        self.viewed: CompactMask | None = None
        self.views: list[tuple[weakref.ref[CompactMask], Callable[[Tensor], Tensor]]] = []

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask({tuple(self.shape)}, causal={self.causal}, window={self.window})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in ("like", *_PARTS) if getattr(self, name) is not None]
        return [*names, *self.table_names], (self.causal, self.window, self.steps, self.table_names)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Any], rule: tuple[Any, ...], shape: Sequence[int], _: Any
    ) -> "CompactMask":
        causal, window, steps, table_names = rule
        rest: list[Any] = [
            *(parts.get(name) for name in _PARTS),
            steps,
            *(parts[x] for x in table_names),
        ]
        return CompactMask(shape, parts["like"], causal, window, *rest)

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
            elif func in _ALIASES or (func is _SLICE and mask._is_whole(*cut)):
                return mask._link(mask._like(mask.like), func)
            elif func is _SLICE and (rows := mask._rows(*cut)) is not None:
                return mask._link(rows, lambda dense: func(dense, *cut))
        args, kwargs = _private.tree_map_only(cls, cls._spell_out, (args, kwargs))
        return func(*args, **kwargs)

    def _like(self, like: Tensor) -> "CompactMask":
        parts = [*(getattr(self, name) for name in _PARTS), self.steps, *_tables(self)]
        moved: list[Any] = [move(x, like.device) if isinstance(x, Tensor) else x for x in parts]
        return CompactMask(self.shape, like, self.causal, self.window, *moved)

    def _is_whole(self, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> bool:
        return not start and (end is None or end >= self.shape[axis]) and step == 1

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
        parts = (visible, offset, None, self.dropped, None, self.kv_offset, self.steps)
        return CompactMask(shape, self.like, self.causal, self.window, *parts, *_tables(self))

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
        visible = sees(self, query[:, None], key)[:, None]
        dense = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return dense.masked_fill(~visible, torch.finfo(self.dtype).min)


# These are no methods, because a compiler does not look into those of a tensor.


def _tables(mask: CompactMask) -> list[Tensor]:
    return [getattr(mask, name) for name in mask.table_names]


def mask_mod_of(mask: CompactMask) -> MaskMod:
    """The recorded function, of a query's position as `q_offset` gives it and a key's index."""
    steps, tables, origin = mask.steps, _tables(mask), mask.kv_offset
    is_shared = mask.shape[0] == 1

    def mask_mod(b: Any, h: Any, i: Any, j: Any) -> Any:
        i, j = (i, j) if origin is None else (i + origin, j + origin)
        return replay(steps, tables, b.new_zeros(()) if is_shared else b, i, j)

    return mask_mod


def sees(mask: CompactMask, queries: Tensor, keys: Tensor) -> Tensor:
    """For indices that broadcast to (m, n), whether each pair is visible, as (B, m, n)."""
    rows = torch.arange(mask.shape[0], device=mask.device)[:, None, None]
    positions = queries + (0 if mask.q_offset is None else mask.q_offset)
    ahead = keys - positions
    left, right = mask.window or (None, None)
    visible = ahead <= 0 if mask.causal else torch.ones_like(ahead, dtype=torch.bool)
    if left is not None:
        visible = visible & (ahead >= -left)
    if right is not None:
        visible = visible & (ahead <= right)
    if mask.visible is not None:
        visible = visible & mask.visible.expand(mask.shape)[rows, 0, queries, keys]
    if (ids := mask.segment_ids) is not None:
        visible = visible & (ids[rows, queries] == ids[rows, keys])
    if mask.steps:
        visible = visible & mask_mod_of(mask)(rows, None, positions, keys)
    return visible.expand(mask.shape[0], -1, -1)


def _scalar(value: int | Tensor, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device=device) + value


def _steps_by_one(position_ids: Tensor, segment_ids: Tensor, is_stock: bool) -> bool:
    """Whether distances within a segment are those of the indices, as in transformers' packing."""
    can_read = is_free_to_read(position_ids)
    if not can_read and (not is_stock or is_on_tpu(position_ids)):
        return is_stock
    rises = segment_ids.diff()
    holds = ((rises > 0) | ((rises == 0) & (position_ids.diff() == 1))).all()
    if can_read:
        return bool(holds)
    require(holds, "position_ids jump within a packed sequence; expected steps of one")
    return True


def _fits(rule: Rule, rows: tuple[int, int], is_whole_square: bool, is_stock: bool) -> bool:
    """Whether the rule's ids can be options of a call with (batch, queries) `rows`."""
    ids, positions = rule.segment_ids, rule.position_ids
    if ids is None:
        return positions is None
    if not is_whole_square or ids.shape != rows or ids.dtype not in (torch.int32, torch.int64):
        return False
    return positions is None or (
        positions.shape == rows and _steps_by_one(positions, ids, is_stock)
    )


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskMod = masking_utils.causal_mask_function,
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
    # transformers asks for vmap when a part of the function is not its own.
    is_stock = not use_vmap
    rule, recorded = None, None
    if mask_function is masking_utils.causal_mask_function:
        rule = Rule(causal=True)
    elif mask_function is masking_utils.bidirectional_mask_function:
        rule = Rule()
    elif (recorded := record(mask_function, like.device, is_stock)) is not None:
        rule = find_rule(*recorded)
    is_whole_square = is_aligned and kv_offset == 0
    if rule is not None and not _fits(rule, (batch_size, q_length), is_whole_square, is_stock):
        rule = None
    # A decoded token's one row costs less than tracing in each layer. Pallas takes no functions.
    if rule is None and (
        recorded is None
        or q_length == 1
        or kv_length == 1
        or not may_pass_functions()
        or is_on_tpu(like)
    ):
        visible = masking_utils.sdpa_mask(**request, allow_is_causal_skip=False)
        return CompactMask(shape, like, False, None, visible, None, None)

    visible = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if visible is not None:
        visible = visible[:, None, None, kv_offset : kv_offset + kv_length].bool()
    offsets = None
    if not is_aligned and (rule is None or rule.causal or rule.window is not None):
        offsets = _scalar(offset, like.device)
    if rule is None:
        assert recorded is not None
        steps, tables = recorded
        origin = None if is_whole_square else _scalar(kv_offset, like.device)
        # The function's owner may change its tensors before the last layer has run.
        copies = [move(x, like.device).clone(memory_format=torch.contiguous_format) for x in tables]
        unused = (None, None, None)
        return CompactMask(
            shape, like, False, None, visible, offsets, *unused, origin, steps, *copies
        )
    dropped = None
    # Only a row-invariant model reads this, and that is never compiled.
    has_left = rule.window is not None and rule.window[0] is not None
    if has_left and not torch.compiler.is_compiling() and kv_offset > 0:
        dropped = torch.full((batch_size,), kv_offset, device=device)
        if attention_mask is not None:
            dropped = attention_mask[:, :kv_offset].bool().sum(1)
    ids = None if rule.segment_ids is None else move(rule.segment_ids, like.device).clone()
    parts = (visible, offsets, ids, dropped)
    return CompactMask(shape, like, rule.causal, rule.window, *parts)
