"""Which tokens each device of a ring holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from trueattn._arguments import HAS_Q_OFFSET, ROW_INVARIANT, Layout, read_integer
from trueattn._arrays import Array, ArrayOps, Arrays, narrow
from trueattn._operands import (
    Inputs,
    Scalars,
    axes_of,
    axis_from_end,
    inputs_where,
    may_broadcast,
    replaced,
)

Order: TypeAlias = Literal["contiguous", "zigzag"]

# These hold a device's own queries, but all keys.
PAIRWISE = inputs_where("ring", "columns")
_QUERY_COUNTS = inputs_where("ring", "query_count")

# Leaves room in an int64 to add or subtract a token's index. The kernels cap offsets likewise.
FARTHEST = 2**63 - 2**32


class Chunk(NamedTuple):
    """A run of consecutive tokens within a shard."""

    first: Any  # Its first token's index in the whole sequence: an int, or a traced one.
    start: int  # Where it starts in the shard.
    size: int


@dataclass(frozen=True)
class Ring:
    devices: int
    order: Order = "contiguous"

    def __post_init__(self) -> None:
        if not isinstance(self.order, str) or self.order not in ("contiguous", "zigzag"):
            raise ValueError(f"order is {self.order!r}; expected 'contiguous' or 'zigzag'")

    @staticmethod
    def check_options(page_table: Any, scalars: Scalars) -> None:
        if page_table is not None:
            raise ValueError("page_table is given; expected a ring's keys as shards, not in pages")
        if scalars.flags & ROW_INVARIANT:
            raise ValueError(
                "row_invariant is True; expected False, as a ring's order changes bits"
            )

    def chunks(self, rank: Any, shard_length: int) -> list[Chunk]:
        """The chunks of a rank's shard, in rising order."""
        if self.order == "contiguous":
            return [Chunk(rank * shard_length, 0, shard_length)]
        half = shard_length // 2
        mirrored = 2 * self.devices - 1 - rank
        return [Chunk(rank * half, 0, half), Chunk(mirrored * half, half, half)]

    def check(self, shards: Mapping[str, Layout], scalars: Scalars) -> None:
        """Validates one device's inputs, as the whole problem that they are a part of."""
        from trueattn import _native

        whole = {name: self._whole(name, layout) for name, layout in shards.items()}
        try:
            _native.attention_check(Inputs(**whole), scalars)
        except ValueError as error:
            note = f"token counts are those of all {self.devices} shards together"
            raise ValueError(f"{error} ({note})") from None
        for name in ("q", "k"):
            length = shards[name].shape[-3]
            if self.order == "zigzag" and length % 2:
                raise ValueError(
                    f"{name} has {length} tokens on each device; zigzag order expects an even"
                    " number, as to_zigzag gives"
                )

    def _whole(self, name: str, shard: Layout) -> Layout:
        shape = list(shard.shape)
        for axis in _token_axes(name)[:1]:
            if has_tokens(name, axis, shape):
                shape[axis_from_end(name, axis)] *= self.devices
        return Layout(shard.dtype, shape)


def _token_axes(name: str) -> str:
    """A ring splits the first of these."""
    return "".join([axis for axis in "TS" if axis in axes_of(name)])


def is_split(name: str) -> bool:
    return bool(_token_axes(name))


def has_tokens(name: str, axis: str, shape: Sequence[int]) -> bool:
    """Whether the array has this axis, and does not broadcast along it."""
    at = axis_from_end(name, axis)
    return -at <= len(shape) and not (may_broadcast(name, axis) and shape[at] == 1)


def has_columns(name: str, array: Array) -> bool:
    return name in PAIRWISE and has_tokens(name, "S", array.shape)


def pad_for_ring(
    ops: ArrayOps, whole: Arrays, devices: int, shards: Arrays | None = None
) -> Arrays:
    """Pads the inputs until the devices divide their lengths, and marks the padding.

    Given one device's `shards` of them, it pads those instead. Only the last ones may be short.
    """
    padded = dict(whole if shards is None else shards)
    for axis, length in (("T", whole["q"].shape[-3]), ("S", whole["k"].shape[-3])):
        if length % devices == 0:
            continue
        for name in [name for name in whole if axis in axes_of(name)]:
            array, at = padded[name], axis_from_end(name, axis)
            if has_tokens(name, axis, whole[name].shape) or has_tokens(name, axis, array.shape):
                parts = 1 if shards is not None and axis == _token_axes(name)[0] else devices
                size = (length + devices - 1) // devices * parts
                padded[name] = ops.pad(array, at, size - array.shape[at])
        count = "q_lengths" if axis == "T" else "kv_lengths"
        given = padded[count] if count in padded else ops.arange(1, padded["q"])[0] + length
        padded[count] = ops.xp.clip(given, 0, length)
    return padded


def join_dropout_words(
    ops: ArrayOps,
    queries: Sequence[Chunk],
    keys: Sequence[Chunk],
    make: Callable[[Chunk, Chunk], Arrays],
) -> Arrays:
    """The words of a device's own tokens. Those of the keys then travel with them."""
    parts = [make(*pair) for pair in zip(queries, keys, strict=True)]
    return {name: ops.xp.concatenate([part[name] for part in parts], -2) for name in parts[0]}


def tokens_before(ops: ArrayOps, lengths: Array, chunks: Sequence[Chunk]) -> Array:
    """Lengths in the whole sequence as lengths in the chunks, whose padding comes last too."""
    lengths = ops.cast(lengths, ops.xp.int64)
    return sum(ops.xp.clip(lengths, first, first + size) - first for first, _, size in chunks)


def _movable(ops: ArrayOps, positions: Array) -> Array:
    return ops.xp.clip(ops.cast(positions, ops.xp.int64), -FARTHEST, FARTHEST)


def place_queries(
    ops: ArrayOps, inputs: Arrays, scalars: Scalars, chunks: Sequence[Chunk]
) -> tuple[Arrays, Scalars]:
    """The arguments of a call that holds only these chunks of the queries.

    Their positions are then int64, in `q_offsets` or `q_positions`.
    """
    xp, q, placed = ops.xp, inputs["q"], dict(inputs)
    for name in _QUERY_COUNTS:
        if name in inputs:
            placed[name] = tokens_before(ops, inputs[name], chunks)
    if "q_positions" in inputs:
        placed["q_positions"] = _movable(ops, inputs["q_positions"])
        return placed, scalars

    if "q_offsets" in inputs:
        offsets = _movable(ops, placed.pop("q_offsets"))
    else:
        offsets = _movable(ops, ops.arange(1, q)[0] + scalars.q_offset)
    if len(chunks) == 1:
        placed["q_offsets"] = offsets + chunks[0].first
    else:
        indices = xp.concatenate([ops.arange(size, q) + first for first, _, size in chunks])
        placed["q_positions"] = offsets[..., None] + indices
    return placed, replaced(scalars, flags=scalars.flags & ~HAS_Q_OFFSET, q_offset=0)


def to_zigzag(ops: ArrayOps, x: Array, devices: int, axis: int) -> Array:
    xp, (devices, axis) = ops.xp, _read_zigzag_arguments(x, devices, axis)
    before, after = tuple(x.shape[:axis]), tuple(x.shape[axis + 1 :])
    if padding := -x.shape[axis] % (2 * devices):
        zeros = xp.zeros_like(xp.broadcast_to(narrow(x, axis, 0, 1), (*before, padding, *after)))
        x = xp.concatenate([x, zeros], axis)
    chunks = x.reshape(*before, 2 * devices, x.shape[axis] // (2 * devices), *after)
    early, late = (narrow(chunks, axis, start, devices) for start in (0, devices))
    return xp.stack([early, xp.flip(late, (axis,))], axis + 1).reshape(x.shape)


def from_zigzag(ops: ArrayOps, x: Array, devices: int, axis: int, length: int | None) -> Array:
    xp, (devices, axis) = ops.xp, _read_zigzag_arguments(x, devices, axis)
    padded = x.shape[axis]
    if padded % (2 * devices):
        raise ValueError(
            f"x has {padded} tokens on axis {axis}; expected a multiple of {2 * devices}, as"
            " to_zigzag gives"
        )
    length = padded if length is None else read_integer("length", length, 0, padded + 1)
    size = padded // (2 * devices)
    shards = x.reshape(*x.shape[:axis], devices, 2 * size, *x.shape[axis + 1 :])
    early, late = (narrow(shards, axis + 1, start, size) for start in (0, size))
    ordered = xp.concatenate([early, xp.flip(late, (axis,))], axis).reshape(x.shape)
    return narrow(ordered, axis, 0, length)


def _read_zigzag_arguments(x: Array, devices: int, axis: int) -> tuple[int, int]:
    axis = read_integer("axis", axis, -x.ndim, x.ndim) % x.ndim
    return read_integer("devices", devices, 1, 2**31), axis
