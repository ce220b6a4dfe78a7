"""Turns the caller's values into arrays that can enter `jit`, with nothing lost on the way.

Numbers that change from call to call become arrays, so that a new value compiles nothing.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trueattn._arguments import is_integer, origin_items, read_integer, read_scalars, read_seed
from trueattn._arrays import Arrays
from trueattn._operands import ARGUMENTS, COUNTS, REQUIRED, Scalars
from trueattn._scale import check_scale, with_trained_scale
from trueattn.jax._functions.tracing import with_functions
from trueattn.jax._ops import OPS

_INT32 = np.iinfo(np.int32)


def read_arguments(arguments: Mapping[str, Any]) -> tuple[Arrays, Scalars]:
    """The arrays by their C names, with `seed` and `origin` if they count, and the scalars."""
    given = {name: value for name, value in arguments.items() if value is not None}
    offset = given.pop("q_offset", None)
    if is_integer(offset) and _INT32.min <= offset <= _INT32.max:
        offset = np.asarray(offset, np.int32)
    if offset is not None and not is_integer(offset):
        offset, given["q_offsets"] = None, read_array("q_offset", offset)
    scale = given.get("scale")
    if isinstance(scale, jax.core.Tracer) or (
        isinstance(scale, (jax.Array, np.ndarray)) and scale.ndim
    ):
        given["scales"] = given.pop("scale")
    for name in COUNTS:
        if is_integer(given.get(name)):
            given[name] = np.int32(min(max(int(given[name]), 0), _INT32.max))
    scalars = read_scalars(
        arguments.get("causal", False),
        given.get("window"),
        offset,
        _read_static("scale", given.get("scale")),
        _read_static("softcap", given.get("softcap")),
        _read_static("dropout", arguments.get("dropout", 0.0)),
        arguments.get("row_invariant", False),
    )
    names = [name for name in ARGUMENTS if name in given or name in REQUIRED]
    arrays = {name: read_array(name, given.get(name)) for name in names}
    if (scale := arrays.get("scales")) is not None:
        check_scale(scale, jnp.issubdtype(scale.dtype, jnp.floating))
        if jnp.issubdtype(arrays["q"].dtype, jnp.floating):
            arrays["q"], arrays["scales"] = with_trained_scale(OPS, jnp.asarray(arrays["q"]), scale)
    seed = None if "seed" not in given else _read_seed(given["seed"])
    origin = _read_origin(given.get("dropout_origin"), arrays.get("q_starts"))
    if 0 < scalars.dropout < 1:
        if seed is None:
            raise ValueError(
                f"seed is missing, with dropout {scalars.dropout}; expected an int or a PRNG key"
            )
        arrays |= {"seed": seed, "origin": origin}
    return with_functions(arrays, scalars, given.get("score_mod"), given.get("mask_mod"))


def read_array(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    if jax.export.is_symbolic_dim(value):
        return jnp.asarray(value)
    if not isinstance(value, (np.ndarray, np.generic)):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a JAX or NumPy array")
    if not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
        raise TypeError(f"{name} has type {value.dtype}; expected numbers or booleans")
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        _check_narrowing(name, value)
    return value


def _check_narrowing(name: str, value: Any) -> None:
    """JAX would wrap a large integer around, and turn a finite bias into one that hides."""
    if value.dtype == np.int64:
        narrow, lost = "int32", value != value.astype(np.int32)
    elif value.dtype == np.float64:
        with np.errstate(over="ignore"):
            narrow, lost = "float32", np.isinf(value) != np.isinf(value.astype(np.float32))
    else:
        return
    if lost.any():
        raise ValueError(
            f"{name} holds {value[lost][0]}; expected values that fit {narrow}, since"
            " jax_enable_x64 is off"
        )


def _read_static(name: str, value: Any) -> Any:
    """Options such as `1 / jnp.sqrt(d)` are welcome while their value is known."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced; expected a Python number, fixed when compiling")
    is_scalar_array = isinstance(value, (jax.Array, np.ndarray, np.generic)) and value.ndim == 0
    return value.item() if is_scalar_array else value


def _read_seed(seed: Any) -> Any:
    """A key, a key's words or an integer, as an array."""
    if isinstance(seed, np.ndarray) and seed.ndim == 0:
        seed = seed.item() % 2**64 if seed.dtype.kind == "i" else seed.item()
    if not isinstance(seed, (jax.Array, np.ndarray)):
        return np.array(divmod(read_seed(seed), 2**32), np.uint32)
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        valid = seed.ndim == 0
    elif jnp.issubdtype(seed.dtype, jnp.integer):
        valid = seed.ndim == 0 or (seed.dtype == np.uint32 and seed.shape in ((2,), (4,)))
    else:
        raise TypeError(f"seed has type {seed.dtype}; expected an integer or a PRNG key")
    if not valid:
        raise ValueError(f"seed has shape {seed.shape}; expected one integer or one PRNG key")
    return seed


def _read_origin(origin: Any, q_starts: Any) -> Any:
    """One array of four, or a list of four scalars. Each packed sequence may have its own."""
    if isinstance(origin, (jax.Array, np.ndarray)):
        has_own = q_starts is not None and q_starts.ndim > 0 and origin.ndim > 1
        return _read_indices(origin, (q_starts.shape[-1] - 1, 4) if has_own else (4,))
    items = [
        _read_indices(item, ())
        if isinstance(item, (jax.Array, np.ndarray))
        else np.uint32(read_integer("dropout_origin", item) % 2**32)
        for item in origin_items(origin)
    ]
    return items if any(isinstance(item, jax.Array) for item in items) else np.array(items)


def _read_indices(array: Any, shape: tuple[int, ...]) -> Any:
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"dropout_origin has type {array.dtype}; expected integers")
    if array.shape != shape:
        raise ValueError(f"dropout_origin has shape {array.shape}; expected {shape}")
    return array.astype(np.uint32)


def seed_words(seed: Any) -> Any:
    """The high and the low word. A negative integer counts modulo 2^64."""
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    if seed.ndim == 1:
        return seed[-2:]
    high = seed >> 32 if seed.dtype.itemsize == 8 else -(seed < 0).astype(jnp.int32)
    return jnp.stack([high.astype(jnp.uint32), seed.astype(jnp.uint32)])


def entry_numbers(batch: tuple[int, ...]) -> Any:
    return lax.iota(jnp.int32, math.prod(batch)).reshape(batch)


def entry_origins(origin: Any, batch: tuple[int, ...]) -> Any:
    """Each batch entry's own origin, which stays true however the batch is mapped or sharded."""
    entries = entry_numbers(batch).astype(jnp.uint32)[..., None]
    indices = lax.pad(entries, np.uint32(0), [(0, 0, 0)] * len(batch) + [(0, 3, 0)])
    origin = jnp.asarray(origin)
    return indices + lax.expand_dims(origin, range(indices.ndim - origin.ndim))
