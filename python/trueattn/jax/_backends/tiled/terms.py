"""Reduces a call's options to terms that a tile can read, which only for functions have 64 bits.

Every term has the axes `PAIR`. As in src/formulas/attention/visibility.h, causality, window,
positions and lengths become a range of keys for each query.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from trueattn import _arguments
from trueattn._arrays import Array, Arrays
from trueattn._distributed.layout import FARTHEST
from trueattn._operands import Scalars, axes_of
from trueattn.jax._backends.tiled.operands import PAIR, ByAxis

# The terms that hold each word of the queries' and the keys' segment ids.
SEGMENT_WORDS = (("q_segment_low", "kv_segment_low"), ("q_segment_high", "kv_segment_high"))
LENGTH_OF = {"T": "q_lengths", "S": "kv_lengths"}
# How a packed call narrows each query's range.
KEY_BOUNDS = {"key_begin": jnp.maximum, "key_end": jnp.minimum}
_MAX_LENGTH = 2**30 - 1


class Settings(NamedTuple):
    """The numbers that are fixed when compiling."""

    sum_type: Any
    scale: float
    softcap: float | None
    keep_threshold: int
    keep_scale: float
    expressions: tuple[int, ...]
    constants: tuple[float, ...]


def read_settings(inputs: Arrays, scalars: Scalars) -> Settings:
    q = inputs["q"]
    default_scale = 1.0 if "scales" in inputs else q.shape[-1] ** -0.5
    return Settings(
        sum_type=jnp.promote_types(q.dtype, jnp.float32),
        scale=scalars.scale if scalars.flags & _arguments.HAS_SCALE else default_scale,
        softcap=scalars.softcap if scalars.flags & _arguments.HAS_SOFTCAP else None,
        keep_threshold=int(scalars.dropout * 2**32),
        keep_scale=1 / (1 - scalars.dropout),
        expressions=scalars.expressions,
        constants=scalars.constants,
    )


def pair_shape(shape: tuple[Any, ...], letters: str) -> tuple[Any, ...]:
    batch = len(shape) - len(letters)
    sizes = dict(zip(letters, shape[batch:], strict=True))
    return (*shape[:batch], *[sizes.get(letter, 1) for letter in PAIR])


def as_pair(array: Array, letters: str) -> Array:
    return array.reshape(pair_shape(array.shape, letters))


def read_terms(options: Arrays, scalars: Scalars, sizes: ByAxis, sum_type: Any) -> Arrays:
    """`options` holds the optional inputs. A packed call gives some with the axes `PAIR`."""
    given: Arrays = {}
    terms: Arrays = {}
    for name, array in options.items():
        is_pair = name in KEY_BOUNDS or (
            axes_of(name) in ("", "H") and array.ndim == len(sizes) - 1
        )
        letters = PAIR if is_pair else axes_of(name)
        if letters.endswith("2"):
            terms |= {f"{name}_{at}": as_pair(array[..., at], letters[:-1]) for at in range(2)}
        else:
            given[name] = as_pair(array, letters)

    for axis, name in LENGTH_OF.items():
        if name in given:
            terms[name] = jnp.clip(given.pop(name), 0, sizes[axis]).astype(jnp.int32)
    positions = _positions(given, scalars, sizes)
    terms |= _key_ranges(positions, terms, scalars, sizes)
    for name, narrower in KEY_BOUNDS.items():
        if name in given:
            bound = given.pop(name).astype(jnp.int32)
            terms[name] = narrower(bound, terms.get(name, bound))
    if "q_segment_ids" in given:
        terms |= _segment_words(given.pop("q_segment_ids"), given.pop("kv_segment_ids"))
    if "mask" in given:
        mask = given.pop("mask")
        terms["mask"] = mask.astype(jnp.int32 if 1 in mask.shape[-2:] else jnp.int8)
    if "bias" in given:
        bias = given.pop("bias")
        terms["bias"] = bias.astype(sum_type) if 1 in bias.shape[-2:] else bias
    if "alibi_slopes" in given:
        # In two parts, the distance is exact wherever the type of the sums can hold it.
        near = jnp.clip(positions, 0, _MAX_LENGTH)
        terms |= {"near": near.astype(jnp.int32), "far": (positions - near).astype(sum_type)}
    for name in ("alibi_slopes", "sinks", "scales"):
        if name in given:
            terms[name] = given.pop(name).astype(sum_type)
    if scalars.expressions:
        heads = jnp.arange(sizes["G"] * sizes["R"]).reshape(*[1] * (len(sizes) - 4), -1, 1, 1)
        key_origin = given.pop("key_origin", jnp.zeros([1] * heads.ndim, jnp.int64))
        terms |= {
            "entry_numbers": given.pop("entry_numbers"),
            "head_numbers": heads + given.pop("head_origin", 0),
            "positions": positions + key_origin,
            "key_origin": key_origin,
        }
    for name in given:
        raise NotImplementedError(f"{name} is given; expected it only with the native back end")
    return terms


def _query_indices(sizes: ByAxis) -> Array:
    shape = (*[1] * (len(sizes) - 3), sizes["T"], 1)
    return jnp.arange(sizes["T"], dtype=jnp.int64).reshape(shape)


def _positions(given: Arrays, scalars: Scalars, sizes: ByAxis) -> Array:
    """Takes the inputs that place the queries out of `given`."""
    if "q_positions" in given:
        return given.pop("q_positions").astype(jnp.int64)
    offsets = jnp.astype(given.pop("q_offsets", np.int64(scalars.q_offset)), jnp.int64)
    return jnp.minimum(offsets, FARTHEST) + _query_indices(sizes)


def _key_ranges(positions: Array, counts: Arrays, scalars: Scalars, sizes: ByAxis) -> Arrays:
    """The bounds that can hide something. Clamping comes first, so nothing overflows."""
    ranges, end = {}, counts.get("kv_lengths")
    keys = jnp.astype(jnp.asarray(sizes["S"]) if end is None else end, jnp.int64)
    if scalars.flags & _arguments.HAS_WINDOW_LEFT:
        left = scalars.window_left
        ranges["key_begin"] = jnp.minimum(jnp.maximum(positions, left) - left, sizes["S"])
    if scalars.flags & (_arguments.CAUSAL | _arguments.HAS_WINDOW_RIGHT):
        right = 0 if scalars.flags & _arguments.CAUSAL else scalars.window_right
        end = jnp.maximum(jnp.minimum(positions, keys - right) + right + 1, 0).clip(max=keys)
    if "q_lengths" in counts:
        end = jnp.where(
            _query_indices(sizes) < counts["q_lengths"], keys if end is None else end, 0
        )
    if end is not None:
        ranges["key_end"] = end
    return {name: bound.astype(jnp.int32) for name, bound in ranges.items()}


def _segment_words(*ids: Array) -> Arrays:
    count = max(x.dtype.itemsize for x in ids) // 4
    return {
        name: (x.astype(jnp.int64) >> 32 * word).astype(jnp.int32)
        for word, names in enumerate(SEGMENT_WORDS[:count])
        for name, x in zip(names, ids, strict=True)
    }
