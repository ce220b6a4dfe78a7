"""JAX's spelling of the operations that code shared with PyTorch needs."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from trueattn._arrays import Array, ArrayOps


def _pad(array: Array, axis: int, count: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, count)
    return jnp.pad(array, widths)


def _round(array: Array, dtype: Any) -> Array:
    """XLA may drop a cast there and back. Among subnormal numbers the residue is 0 in any case."""
    narrow = jnp.finfo(dtype)
    rounded = lax.reduce_precision(array, narrow.nexp, narrow.nmant)
    return jnp.where(jnp.abs(array) < float(narrow.tiny), array, rounded)


OPS = ArrayOps(
    xp=jnp,
    cast=jnp.astype,
    detach=lax.stop_gradient,
    arange=lambda count, _: jnp.arange(count, dtype=int),
    pad=_pad,
    round=_round,
)
