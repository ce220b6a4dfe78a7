"""Conventions that several of the JAX drop-ins translate."""

from typing import Any

import jax
import jax.numpy as jnp


def score_dtype(q: jax.Array) -> Any:
    return jnp.promote_types(q.dtype, jnp.float32)


def as_bias(bias: Any, q: jax.Array) -> jax.Array | None:
    """A bias of any type, in one that `attention` takes."""
    if bias is None:
        return None
    array = jnp.asarray(bias)
    return array if array.dtype in (q.dtype, jnp.float32) else array.astype(score_dtype(q))
