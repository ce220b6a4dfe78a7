"""Packed and paged calls, as calls on whole axes.

Pages are gathered. A pack is one long sequence in which each query has its own range of keys,
unless a bias or mask has both token axes: those tell how far to pad, and the batch is then padded.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from trueattn._arguments import HAS_Q_OFFSET
from trueattn._arrays import Array, Arrays
from trueattn._distributed.layout import FARTHEST, PAIRWISE
from trueattn._operands import COUNTS, TABLES, Form, Scalars, axes_of, is_packed, primal
from trueattn.jax._backends.tiled.tokens import Tokens, take, where
from trueattn.jax._ops import OPS

# Either pass of a call that is neither packed nor paged.
Pass: TypeAlias = Callable[[Arrays, Scalars, Mapping[str, Any]], Arrays]

_PACKED = Form(packed=True)
_BY_SEQUENCE = (*PAIRWISE, "alibi_slopes", "sinks", "scales")


def run(plain: Pass, arrays: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
    arrays = dict(arrays)
    faulty: Array = _gather_pages(arrays) if "page_table" in arrays else None
    if "q_starts" not in arrays:
        made = plain(arrays, scalars, results)
        # A backward pass finds NaN in the statistics.
        return made if "d_out" in arrays else {x: where(~faulty, made[x], np.nan) for x in made}
    return _Pack(arrays, scalars, faulty).run(plain, results)


def _gather_pages(arrays: Arrays) -> Array:
    """Leaves whole or packed keys in `arrays`. Returns which entries have a page out of range."""
    table, axis = arrays.pop("page_table"), arrays["q"].ndim - 3
    pages, size = arrays["k"].shape[axis : axis + 2]
    keys = table.shape[-1] * size
    is_used = (
        jnp.arange(table.shape[-1]) * size < jnp.asarray(arrays.get("kv_lengths", keys))[..., None]
    )
    faulty = (is_used & ((table < 0) | (table >= pages))).any(-1)
    if "q_starts" in arrays:
        count = arrays["q_starts"].shape[-1] - 1
        arrays["kv_starts"] = (jnp.arange(count + 1) * keys).reshape(*[1] * axis, count + 1)
        table = _joined(table, axis, count)
        if "kv_segment_ids" in arrays:
            arrays["kv_segment_ids"] = _joined(arrays["kv_segment_ids"], axis, count)
        if "kv_dropout_words" in arrays:
            words = _joined(arrays["kv_dropout_words"].swapaxes(-2, -3), axis, count)
            arrays["kv_dropout_words"] = words.swapaxes(-2, -3)
    for name in "kv":
        arrays[name] = _joined(take(arrays[name], table, axis), axis, table.shape[-1])
    return faulty


def _joined(array: Array, axis: int, count: int) -> Array:
    """Joins `axis`, which broadcasts to `count`, with the next."""
    before, (length, *after) = array.shape[:axis], array.shape[axis + 1 :]
    whole = jnp.broadcast_to(array, (*before, count, length, *after))
    return whole.reshape(*before, count * length, *after)


class _Side:
    """The queries or the keys of a pack. All arrays but `tokens` are (B, N)."""

    def __init__(self, starts: Array, count: int, lengths: Array | None) -> None:
        starts = starts.astype(jnp.int64)
        steps = jnp.diff(starts, prepend=0, append=count)
        self.is_disordered = ((starts < 0) | (starts > count)).any(-1) | (steps < 0).any(-1)
        starts = where(~self.is_disordered, starts, 0)
        self.first, self.stored = starts[..., :-1], jnp.diff(starts)
        self.length = self.stored if lengths is None else jnp.clip(lengths, 0, self.stored)
        self.tokens = Tokens.of(starts, count)


class _Pack:
    def __init__(self, arrays: Arrays, scalars: Scalars, faulty: Array | None) -> None:
        self._batch = arrays["q"].shape[:-3]
        self._axis = len(self._batch)
        self._sides: dict[str, _Side] = {}
        # The token axes of the padded batch, where a bias or mask tells them.
        self._longest: dict[str, int] = {}
        faults = [] if faulty is None else [faulty]
        for letter, name, tokens, at in (("T", "q", arrays["q"], -2), ("S", "kv", arrays["k"], -1)):
            starts = arrays.pop(f"{name}_starts")
            starts = jnp.broadcast_to(starts, (*self._batch, starts.shape[-1]))
            side = _Side(starts, tokens.shape[-3], arrays.pop(f"{name}_lengths", None))
            self._sides[letter] = side
            faults.append(side.is_disordered[..., None])
            for size in {arrays[x].shape[at] for x in PAIRWISE if x in arrays} - {1}:
                self._longest[letter] = size
                faults.append(side.length > size)
        queries, keys = self._sides.values()
        self._faulty = sum(faults, jnp.zeros(queries.first.shape, int)) > 0
        queries.stored = queries.stored.clip(max=self._longest.get("T"))
        keys.stored = keys.length
        if "q_positions" not in arrays and "q_offsets" not in arrays:
            given = jnp.full_like(keys.length, scalars.q_offset)
            arrays["q_offsets"] = (
                given if scalars.flags & HAS_Q_OFFSET else keys.length - queries.length
            )
        self._arrays = arrays
        self._scalars = scalars._replace(flags=scalars.flags & ~HAS_Q_OFFSET, q_offset=0)

    def run(self, plain: Pass, results: Mapping[str, Any]) -> Arrays:
        has_pairs = any(1 not in self._arrays[x].shape[-2:] for x in PAIRWISE if x in self._arrays)
        made = (self._run_padded if has_pairs else self._run_whole)(plain, results)
        for name, result in results.items():
            array = made[name]
            if is_packed(name, _PACKED):
                side, at = self._token_axis(name)
                padding = {"lse": -np.inf, "row_stats": (-np.inf, 0)}.get(name, 0)
                array = where(
                    side.tokens.are_below(side.stored), array.swapaxes(at, self._axis), padding
                )
                array = where(~side.tokens.spread(self._faulty), array, np.nan).swapaxes(
                    at, self._axis
                )
            else:
                array = jnp.where(self._faulty.any(), np.nan, array)
            made[name] = array.astype(result.dtype)
        return made

    def _token_axis(self, name: str) -> tuple[_Side, int]:
        letter = "T" if "T" in axes_of(name) else "S"
        return self._sides[letter], self._axis + axes_of(name).index(letter)

    def _run_padded(self, plain: Pass, results: Mapping[str, Any]) -> Arrays:
        axis, arrays = self._axis, dict(self._arrays)
        count = self._faulty.shape[-1]
        lengths = {side: self._longest[letter] for letter, side in self._sides.items()}
        for name in [name for name in arrays if is_packed(name, _PACKED)]:
            side, at = self._token_axis(name)
            index = jnp.arange(lengths[side])
            places = _joined(side.first[..., None] + index, axis, count)
            rows = take(arrays[name].swapaxes(at, axis), places, axis)
            rows = rows.reshape(*rows.shape[:axis], count, lengths[side], *rows.shape[axis + 1 :])
            # With such statistics a row gives no weight, even to its sink.
            rows = where(index < side.stored[..., None], rows, np.inf if name == "row_stats" else 0)
            arrays[name] = rows.swapaxes(at + 1, axis + 1)
        arrays |= {name: side.length for name, side in zip(COUNTS, lengths, strict=True)}

        types = dict(results)
        packed = {name: self._token_axis(name) for name in results if is_packed(name, _PACKED)}
        for name, (side, at) in packed.items():
            shape = [*results[name].shape]
            shape[at] = lengths[side]
            shape.insert(axis, count)
            types[name] = jax.ShapeDtypeStruct(shape, results[name].dtype)
        made = plain(arrays, self._scalars, types)
        for name, (side, at) in packed.items():
            made[name] = side.tokens.pick(made[name].swapaxes(at + 1, axis + 1)).swapaxes(at, axis)
        return made

    def _run_whole(self, plain: Pass, results: Mapping[str, Any]) -> Arrays:
        axis, arrays = self._axis, dict(self._arrays)
        queries, keys = self._sides.values()
        for name in filter(arrays.__contains__, ["q", "k", "v", "d_out", "d_lse"]):
            side, at = self._token_axis(name)
            is_real = side.tokens.are_below(side.stored if name == "d_lse" else side.length)
            arrays[name] = where(is_real, arrays[name].swapaxes(at, axis), 0).swapaxes(at, axis)
        if "d_out" not in arrays:
            arrays["v"] = self._finite_values(arrays["v"])
        arrays |= {x: self._by_token(x, arrays[x]) for x in _BY_SEQUENCE if x in arrays}
        if "sinks" in arrays:
            is_stored = queries.tokens.are_below(queries.stored)[..., None, :, None]
            arrays["sinks"] = jnp.where(is_stored, arrays["sinks"], -np.inf)

        first_key = queries.tokens.spread(keys.first)
        if self._scalars.expressions:
            # The front ends give all sequences the same tables.
            arrays |= {name: arrays[name].squeeze(axis) for name in TABLES if name in arrays}
            arrays["key_origin"] = -first_key[..., None, :, None]
            for name in filter(arrays.__contains__, ["entry_numbers", "head_origin"]):
                arrays[name] = queries.tokens.spread(arrays[name])[..., None, :, None]
        if "q_offsets" in arrays:
            offsets = queries.tokens.spread(arrays.pop("q_offsets")).astype(jnp.int64)
            arrays["q_positions"] = offsets.clip(-FARTHEST, FARTHEST) + queries.tokens.index
        arrays["q_positions"] = (
            arrays["q_positions"].astype(jnp.int64).clip(max=FARTHEST) + first_key
        )
        is_real = queries.tokens.are_below(queries.length)
        begin = jnp.where(is_real, first_key, arrays["k"].shape[-3])
        end = jnp.where(is_real, first_key + queries.tokens.spread(keys.length), 0)
        arrays |= {"key_begin": begin[..., None, :, None], "key_end": end[..., None, :, None]}

        summed = [name for name in results if primal(name) in _BY_SEQUENCE]
        wide = OPS.widen(arrays["q"]).dtype
        types = {x: jax.ShapeDtypeStruct(arrays[primal(x)].shape, wide) for x in summed}
        if (of_tables := results.get("d_real_tables")) is not None:
            shape = (*of_tables.shape[:axis], of_tables.shape[-1])
            types["d_real_tables"] = jax.ShapeDtypeStruct(shape, of_tables.dtype)
        made = plain(arrays, self._scalars, {**results, **types})
        if of_tables is not None:
            made["d_real_tables"] = made["d_real_tables"].reshape(of_tables.shape)
        for name in summed:
            zeros = jnp.zeros(results[name].shape, wide)
            (made[name],) = jax.vjp(lambda x, name=name: self._by_token(primal(name), x), zeros)[1](
                made[name]
            )
        return made

    def _finite_values(self, v: Array) -> Array:
        """Sequences share tiles, where a weight of 0 does not cancel a NaN. Its owner is faulty."""
        keys, is_finite = self._sides["S"], jnp.isfinite(v)
        so_far = jnp.cumulative_sum(~is_finite.all((-1, -2)), axis=-1, include_initial=True)
        ends = (take(so_far, x, self._axis) for x in (keys.first, keys.first + keys.length))
        self._faulty |= jnp.not_equal(*ends)
        return jnp.where(is_finite, v, 0)

    def _by_token(self, name: str, array: Array) -> Array:
        """An option of each sequence as (B, H, tokens, 1), or as (B, H, 1, key tokens)."""
        if name not in PAIRWISE:
            array = array[(..., *[None] * (3 - len(axes_of(name))))]
        by_key = array.shape[-1] != 1
        rows = (array[..., 0, :] if by_key else array[..., 0]).swapaxes(-1, -2)
        picked = self._sides["S" if by_key else "T"].tokens.pick(rows).swapaxes(-1, -2)
        return jnp.expand_dims(picked, -2 if by_key else -1)
