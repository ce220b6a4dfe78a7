"""TransformerEngine's helpers for callers that write a mask out."""

from typing import Any

import jax
import jax.numpy as jnp

from trueattn.compat._window import read_window_size


def run_length_fill(segment_ids: jax.Array) -> jax.Array:
    """For each token, the length of its run of equal ids along the last axis; 0 for id 0."""
    ids = jnp.asarray(segment_ids)
    last, length = ids.ndim - 1, ids.shape[-1]
    token = jnp.broadcast_to(jnp.arange(length), ids.shape)
    starts = jnp.where(ids != jnp.roll(ids, 1, last), token, 0)
    stops = jnp.where(ids != jnp.roll(ids, -1, last), token + 1, length)
    lengths = jax.lax.cummin(stops, last, reverse=True) - jax.lax.cummax(starts, last)
    return jnp.where(ids == 0, 0, lengths)


def make_swa_mask(
    segment_pos_q: jax.Array,
    segment_pos_kv: jax.Array,
    window_size: tuple[int, int] | None = None,
    dtype: Any = jnp.float32,
    segment_ids_q: jax.Array | None = None,
    segment_ids_kv: jax.Array | None = None,
) -> jax.Array:
    """A sliding window as a mask of shape (B, 1, T, S), 1 where a key is visible.

    With both arrays of ids, each sequence's last query stands at its last key, and only the left
    bound counts: the caller adds causality.
    """
    left, right = read_window_size(window_size) or (None, None)
    queries, keys = jnp.asarray(segment_pos_q), jnp.asarray(segment_pos_kv)
    if segment_ids_q is not None and segment_ids_kv is not None:
        queries = queries - run_length_fill(segment_ids_q)
        keys, right = keys - run_length_fill(segment_ids_kv), None
    queries, keys = queries[..., None, :, None], keys[..., None, None, :]
    visible = jnp.ones(jnp.broadcast_shapes(queries.shape, keys.shape), bool)
    if left is not None:
        visible &= keys + left >= queries
    if right is not None:
        visible &= keys <= queries + right
    return visible.astype(dtype)
