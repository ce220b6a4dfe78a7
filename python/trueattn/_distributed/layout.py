"""Which tokens each device of a ring holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from trueattn._arguments import AXES, HAS_Q_OFFSET, Inputs, Layout, Scalars, read_integer
from trueattn._arrays import Array, ArrayOps, Arrays, narrow

Order: TypeAlias = Literal["contiguous", "zigzag"]

# These hold a device's own queries, but all keys.
PAIRWISE = ("bias", "mask")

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
        axis = token_axis(name)
        if axis is not None and -axis <= len(shape) and (name not in PAIRWISE or shape[axis] != 1):
            shape[axis] *= self.devices
        return Layout(shard.dtype, shape)


def token_axis(name: str) -> int | None:
    """The axis, counted from the end, along which a ring splits this input."""
    axes: str = getattr(AXES, name)
    letter = next((letter for letter in "TS" if letter in axes), None)
    return None if letter is None else axes.index(letter) - len(axes)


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
    if "q_lengths" in inputs:
        placed["q_lengths"] = tokens_before(ops, inputs["q_lengths"], chunks)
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
    return placed, scalars._replace(flags=scalars.flags & ~HAS_Q_OFFSET, q_offset=0)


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
