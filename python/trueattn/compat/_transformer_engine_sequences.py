"""A `SequenceDescriptor` and a mask type, as trueattn's lengths, segment ids and positions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trueattn.compat._transformer_engine_types import AttnMaskType, Pair, SequenceDescriptor
from trueattn.jax import from_zigzag

Window = tuple[int | None, int | None]


class Sequences(NamedTuple):
    """What a descriptor says, for `trueattn.jax.attention`."""

    options: dict[str, Any]
    # (B, T) and (B, S): the tokens that take part. None if the lengths in `options` tell.
    used: Pair | None = None
    # (B): whether the entry's sequences fit the tokens and the layout. None if they must.
    is_possible: jax.Array | None = None


def _end(is_real: jax.Array) -> jax.Array:
    """One past the last True along the last axis."""
    return jnp.max(is_real * jnp.arange(1, is_real.shape[-1] + 1), axis=-1, initial=0)


def _read_mask(mask: Any, q_len: int, kv_len: int) -> jax.Array:
    """(B, 1, T, S), True where visible."""
    shape = jnp.shape(mask)
    if len(shape) != 4 or shape[2] not in (1, q_len) or shape[3] not in (1, kv_len):
        raise ValueError(
            f"sequence_descriptor is a mask of shape {shape}; expected (B, 1, {q_len}, {kv_len})"
        )
    return jnp.broadcast_to(jnp.logical_not(mask), (*shape[:2], q_len, kv_len))


def _lengths(descriptor: Any) -> Pair:
    if not isinstance(descriptor, SequenceDescriptor):
        return _end(descriptor.any((1, 3))), _end(descriptor.any((1, 2)))
    if descriptor.segment_ids is not None:
        q_ids, kv_ids = descriptor.segment_ids
        return jnp.count_nonzero(q_ids, -1), jnp.count_nonzero(kv_ids, -1)
    if descriptor.seqlens is None or descriptor.seq_offsets is not None:
        raise ValueError(
            "sequence_descriptor has offsets or no lengths; expected one from from_seqlens or "
            "from_segment_ids_and_pos, or else a THD qkv_layout"
        )
    return descriptor.seqlens[0].reshape(-1), descriptor.seqlens[1].reshape(-1)


def _ids_are_lengths(ids: jax.Array, positions: Any, balanced_over: int) -> jax.Array:
    """Whether each row holds one sequence and then only padding, so that a length says it all."""
    length = jnp.count_nonzero(ids, -1)[..., None]
    expected = jnp.where(jnp.arange(ids.shape[-1]) < length, ids[..., :1], 0)
    is_plain = (ids == expected).all(-1)
    if balanced_over == 1:
        return is_plain
    # The original only counts the ids, so they may come in either order.
    if positions is not None:
        is_plain &= ((ids == 0) | (positions < length)).all(-1)
    return is_plain | (from_zigzag(ids, balanced_over, axis=-1) == expected).all(-1)


def _uses_no_padding(visible: jax.Array, options: dict[str, Any], window: Window) -> jax.Array:
    """Whether no token takes part that the mask hides from all others."""
    q_lengths, kv_lengths, q_offset = (
        jnp.reshape(options[name], (-1, 1, 1)) for name in ("q_lengths", "kv_lengths", "q_offset")
    )
    queries, keys = jnp.arange(visible.shape[2])[:, None], jnp.arange(visible.shape[3])
    shown = (queries < q_lengths) & (keys < kv_lengths)
    for bound, sign in zip(window, (1, -1), strict=True):
        if bound is not None:
            shown &= sign * (queries + q_offset - keys) <= bound
    is_real = visible.any((1, 3))[:, :, None] & visible.any((1, 2))[:, None, :]
    return (is_real | ~shown).all((1, 2))


def padded(
    descriptor: Any,
    mask_type: AttnMaskType,
    q_len: int,
    kv_len: int,
    window: Window | None,
    balanced_over: int,
) -> Sequences:
    """One sequence at the start of each batch entry. Lengths count only with a padding type."""
    if not mask_type.is_padding():
        return Sequences({"q_offset": kv_len - q_len if mask_type.is_bottom_right() else 0})
    if descriptor is None:
        raise ValueError("sequence_descriptor is None; a padding mask type expects one")
    if not isinstance(descriptor, SequenceDescriptor):
        descriptor = _read_mask(descriptor, q_len, kv_len)
    q_lengths, kv_lengths = (jnp.maximum(x, 0).astype(jnp.int32) for x in _lengths(descriptor))
    if len(q_lengths) != len(kv_lengths):
        raise ValueError(
            f"sequence_descriptor has {len(q_lengths)} lengths of queries and {len(kv_lengths)} of "
            "keys; expected one of each for every batch entry"
        )
    q_offset = kv_lengths - q_lengths if mask_type.is_bottom_right() else 0
    options = {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "q_offset": q_offset}
    is_possible = (q_lengths <= q_len) & (kv_lengths <= kv_len)
    if not isinstance(descriptor, SequenceDescriptor):
        left, right = window or (None, None)
        band = left, 0 if mask_type.is_causal() else right
        is_possible &= _uses_no_padding(descriptor, options, band)
    elif descriptor.segment_ids is not None:
        positions = descriptor.segment_pos or (None, None)
        for side in zip(descriptor.segment_ids, positions, strict=True):
            is_possible &= _ids_are_lengths(*side, balanced_over)
    return Sequences(options, None, is_possible)


def _fit_in_row(lengths: jax.Array, offsets: jax.Array, total: int) -> jax.Array:
    """Whether one batch entry's sequences lie within its tokens, and apart from each other."""
    starts = jnp.where(lengths > 0, offsets[: len(lengths)], total)
    order = jnp.argsort(starts)
    room = jnp.diff(starts[order], append=total)
    return jnp.all((starts >= 0) & (starts <= total)) & jnp.all(lengths[order] <= room)


def _tokens_of_row(lengths: jax.Array, offsets: jax.Array, total: int) -> Pair:
    """Segment ids and positions from one batch entry's lengths and starts."""
    starts = offsets[: len(lengths)]
    starts = jnp.where((lengths > 0) & (starts >= 0), starts, total)
    order, token = jnp.argsort(starts), jnp.arange(total)
    sequence = order[jnp.maximum(jnp.searchsorted(starts[order], token, side="right") - 1, 0)]
    position = token - starts[sequence]
    return jnp.where((position >= 0) & (position < lengths[sequence]), sequence + 1, 0), position


def _tokens(descriptor: Any, totals: tuple[int, int]) -> tuple[list[Pair], jax.Array | None]:
    """(segment ids, positions) of the queries and of the keys, and `Sequences.is_possible`."""
    if isinstance(descriptor, SequenceDescriptor):
        if descriptor.segment_ids is not None and descriptor.segment_pos is not None:
            shapes = [ids.shape for ids in descriptor.segment_ids]
            if [shape[1:] for shape in shapes] != [(total,) for total in totals]:
                raise ValueError(
                    f"sequence_descriptor has segment ids of shapes {shapes}; expected "
                    f"(B, {totals[0]}) and (B, {totals[1]})"
                )
            pairs = zip(descriptor.segment_ids, descriptor.segment_pos, strict=True)
            return [(ids, jnp.broadcast_to(positions, ids.shape)) for ids, positions in pairs], None
        if descriptor.seqlens is not None and descriptor.seq_offsets is not None:
            sides = list(zip(descriptor.seqlens, descriptor.seq_offsets, totals, strict=True))
            for lengths, offsets, _ in sides:
                if lengths.ndim != 2 or offsets.ndim != 2 or offsets.shape[1] < lengths.shape[1]:
                    raise ValueError(
                        f"sequence_descriptor has lengths of shape {lengths.shape} and offsets of "
                        f"shape {offsets.shape}; expected (B, n) and (B, n + 1)"
                    )
            rows, fit = jax.vmap(_tokens_of_row, (0, 0, None)), jax.vmap(_fit_in_row, (0, 0, None))
            return [rows(*side) for side in sides], fit(*sides[0]) & fit(*sides[1])
    raise ValueError(
        "sequence_descriptor does not say where sequences start; a THD qkv_layout expects one "
        "from from_seqlens_and_offsets or from_segment_ids_and_pos"
    )


def _token_with(ids: jax.Array, wanted: jax.Array, last: bool) -> jax.Array:
    """For each wanted id, the first or last token that has it; any token if none does."""
    order = jnp.argsort(ids, stable=True)
    rank = jnp.searchsorted(ids[order], wanted, side="right" if last else "left") - last
    return order[jnp.clip(rank, 0, len(ids) - 1)]


def _key_positions_of_row(queries: Pair, keys: Pair, bottom_right: bool) -> jax.Array:
    """The index of the key at which each query stands."""
    (q_ids, q_positions), (kv_ids, kv_positions) = queries, keys
    anchor = _token_with(kv_ids, q_ids, last=bottom_right)
    if bottom_right:
        return anchor + q_positions - q_positions[_token_with(q_ids, q_ids, last=True)]
    return anchor + q_positions - kv_positions[anchor]


def _has_partner(ids: jax.Array, other_ids: jax.Array) -> jax.Array:
    """Whether each token of a row is in a sequence that has tokens on the other side too."""
    if len(other_ids) == 0:
        return jnp.zeros(ids.shape, bool)
    return (ids != 0) & (other_ids[_token_with(other_ids, ids, last=False)] == ids)


def packed(
    descriptor: Any, mask_type: AttnMaskType, q_len: int, kv_len: int, is_banded: bool
) -> Sequences:
    """Several sequences in each batch entry."""
    sides, is_possible = _tokens(descriptor, (q_len, kv_len))
    queries, keys = ((ids.astype(jnp.int32), at.astype(jnp.int32)) for ids, at in sides)
    # Padding has id 0 on both sides, and must not see itself.
    hidden = jnp.iinfo(jnp.int32).min
    options: dict[str, Any] = {
        "q_segment_ids": jnp.where(queries[0] == 0, hidden, queries[0]),
        "kv_segment_ids": keys[0],
    }
    if is_banded and q_len and kv_len:
        rows = jax.vmap(_key_positions_of_row, (0, 0, None))
        options["q_positions"] = rows(queries, keys, mask_type.is_bottom_right())
    else:
        options["q_offset"] = 0
    partners = jax.vmap(_has_partner)
    used = partners(queries[0], keys[0]), partners(keys[0], queries[0])
    return Sequences(options, used, is_possible)


def zero_unused(x: jax.Array, is_used: jax.Array) -> jax.Array:
    """Unused tokens may hold NaN, and so may their gradients, which a weight of 0 would keep."""
    if len(is_used) not in (1, len(x)):
        raise ValueError(f"sequence_descriptor has {len(is_used)} batch entries; expected {len(x)}")
    return jnp.where(is_used[..., None, None], x, 0)


def refuse_impossible(out: jax.Array, is_possible: jax.Array) -> jax.Array:
    """Raises if the descriptor can be read. Traced, its impossible entries give NaN instead."""
    if isinstance(is_possible, jax.core.Tracer) or not is_possible.is_fully_addressable:
        return out * jnp.where(is_possible, 1, jnp.nan).astype(out.dtype)[:, None, None, None]
    if not is_possible.all():
        raise ValueError(
            f"sequence_descriptor is impossible in batch entry {is_possible.argmin()}; expected "
            "sequences that lie within the tokens and do not overlap, and without a THD qkv_layout "
            "only one, with all padding after it"
        )
    return out
