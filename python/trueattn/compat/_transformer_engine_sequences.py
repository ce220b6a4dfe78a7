"""A `SequenceDescriptor` and a mask type, as trueattn's lengths, segment ids and positions."""

from typing import Any

import jax
import jax.numpy as jnp

from trueattn.compat._transformer_engine_types import AttnMaskType, Pair, SequenceDescriptor


def _end(is_real: jax.Array) -> jax.Array:
    """One past the last True along the last axis."""
    return jnp.max(is_real * jnp.arange(1, is_real.shape[-1] + 1), axis=-1, initial=0)


def _lengths(descriptor: Any) -> Pair:
    if descriptor is None:
        raise ValueError("sequence_descriptor is None; a padding mask type expects one")
    if not isinstance(descriptor, SequenceDescriptor):
        visible = jnp.logical_not(jnp.asarray(descriptor))
        if visible.ndim != 4:
            raise ValueError(
                f"sequence_descriptor is a mask of shape {visible.shape}; expected (B, 1, T, S)"
            )
        return _end(visible.any((1, 3))), _end(visible.any((1, 2)))
    if descriptor.segment_ids is not None:
        q_ids, kv_ids = descriptor.segment_ids
        return jnp.count_nonzero(q_ids, -1), jnp.count_nonzero(kv_ids, -1)
    if descriptor.seqlens is None or descriptor.seq_offsets is not None:
        raise ValueError(
            "sequence_descriptor has offsets or no lengths; expected one from from_seqlens or "
            "from_segment_ids_and_pos, or else a THD qkv_layout"
        )
    return descriptor.seqlens[0].reshape(-1), descriptor.seqlens[1].reshape(-1)


def padded(descriptor: Any, mask_type: AttnMaskType, q_len: int, kv_len: int) -> dict[str, Any]:
    """The options for one sequence in each batch entry. Lengths count only with a padding type."""
    if not mask_type.is_padding():
        return {"q_offset": kv_len - q_len if mask_type.is_bottom_right() else 0}
    q_lengths, kv_lengths = (x.astype(jnp.int32) for x in _lengths(descriptor))
    q_offset = kv_lengths - q_lengths if mask_type.is_bottom_right() else 0
    return {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "q_offset": q_offset}


def _tokens_of_row(lengths: jax.Array, offsets: jax.Array, total: int) -> Pair:
    """Segment ids and positions from one batch entry's lengths and starts."""
    starts = offsets[: len(lengths)]
    starts = jnp.where((lengths > 0) & (starts >= 0), starts, total)
    order, token = jnp.argsort(starts), jnp.arange(total)
    sequence = order[jnp.maximum(jnp.searchsorted(starts[order], token, side="right") - 1, 0)]
    position = token - starts[sequence]
    return jnp.where((position >= 0) & (position < lengths[sequence]), sequence + 1, 0), position


def _tokens(descriptor: Any, totals: tuple[int, int]) -> list[Pair]:
    """(segment ids, positions) of the queries, and of the keys."""
    if isinstance(descriptor, SequenceDescriptor):
        if descriptor.segment_ids is not None and descriptor.segment_pos is not None:
            pairs = zip(descriptor.segment_ids, descriptor.segment_pos, strict=True)
            return [(ids, jnp.broadcast_to(positions, ids.shape)) for ids, positions in pairs]
        if descriptor.seqlens is not None and descriptor.seq_offsets is not None:
            rows = jax.vmap(_tokens_of_row, (0, 0, None))
            sides = zip(descriptor.seqlens, descriptor.seq_offsets, totals, strict=True)
            return [rows(*side) for side in sides]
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


def packed(
    descriptor: Any, mask_type: AttnMaskType, q_len: int, kv_len: int, is_banded: bool
) -> dict[str, Any]:
    """The options for several sequences in each batch entry."""
    queries, keys = (
        (ids.astype(jnp.int32), positions.astype(jnp.int32))
        for ids, positions in _tokens(descriptor, (q_len, kv_len))
    )
    # Padding has id 0 on both sides, and must not see itself.
    hidden = jnp.iinfo(jnp.int32).min
    options = {
        "q_segment_ids": jnp.where(queries[0] == 0, hidden, queries[0]),
        "kv_segment_ids": keys[0],
    }
    if is_banded and q_len and kv_len:
        rows = jax.vmap(_key_positions_of_row, (0, 0, None))
        return options | {"q_positions": rows(queries, keys, mask_type.is_bottom_right())}
    return options | {"q_offset": 0}
