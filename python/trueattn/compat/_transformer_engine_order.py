"""TransformerEngine's orders of tokens, which even out causal work under context parallelism."""

from typing import Any

import jax
import jax.numpy as jnp

from trueattn._arguments import read_integer
from trueattn.compat._transformer_engine_types import ReorderStrategy, check_member
from trueattn.jax import from_zigzag, to_zigzag


def reorder_causal_load_balancing(
    tensor: jax.Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> jax.Array:
    """Puts the tokens on axis `seq_dim` into the balanced order for `cp_size` devices."""
    return _reorder(tensor, strategy, cp_size, seq_dim, stripe_size, inverse=False)


def inverse_reorder_causal_load_balancing(
    tensor: jax.Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> jax.Array:
    """Undoes `reorder_causal_load_balancing`."""
    return _reorder(tensor, strategy, cp_size, seq_dim, stripe_size, inverse=True)


def _reorder(
    tensor: Any, strategy: Any, cp_size: Any, seq_dim: Any, stripe_size: Any, inverse: bool
) -> jax.Array:
    check_member("strategy", strategy, ReorderStrategy)
    x, devices = jnp.asarray(tensor), read_integer("cp_size", cp_size, 1)
    axis = read_integer("seq_dim", seq_dim, -x.ndim, x.ndim) % x.ndim
    if strategy is ReorderStrategy.Striped:
        stripe = 1 if stripe_size is None else read_integer("stripe_size", stripe_size, 1)
        return _stripe(x, axis, devices, stripe, inverse)
    if stripe_size is not None:
        raise ValueError(f"stripe_size is {stripe_size}; DualChunkSwap expects None")
    if devices == 1:
        return x
    _check_length(x.shape[axis], 2 * devices, "twice the number of devices")
    return (from_zigzag if inverse else to_zigzag)(x, devices, axis=axis)


def _check_length(length: int, unit: int, meaning: str) -> None:
    if length % unit:
        raise ValueError(f"there are {length} tokens; expected a multiple of {unit}, {meaning}")


def _stripe(x: jax.Array, axis: int, devices: int, stripe: int, inverse: bool) -> jax.Array:
    """Deals the stripes out to the devices in turn, or collects them again."""
    length = x.shape[axis]
    _check_length(length, devices * stripe, "stripe_size times the number of devices")
    turns = length // (devices * stripe)
    shape = (devices, turns, stripe) if inverse else (turns, devices, stripe)
    order = jnp.arange(length).reshape(shape).swapaxes(0, 1).ravel()
    sharding = jax.typeof(x).sharding
    tokens = x.at[(slice(None),) * axis + (order,)]
    return tokens.get(unique_indices=True, out_sharding=sharding if any(sharding.spec) else None)
