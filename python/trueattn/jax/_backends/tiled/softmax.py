"""What one tile adds to the forward pass and to the backward pass."""

from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from trueattn._arrays import Array, Arrays
from trueattn.jax._backends.tiled.terms import Settings
from trueattn.jax._backends.tiled.tile import Tile


class Running(NamedTuple):
    """The online softmax of a tile's queries, one in each row."""

    row_max: Array
    total: Array
    out: Array


def start(tile: Tile) -> Running:
    """The sink is the first logit. If it is -inf, the first tile scales its weight away."""
    rows, dtype = tile.sizes["T"], tile.settings.sum_type
    has_sink = "sinks" in tile.stacks
    return Running(
        jnp.full((rows, 1), tile.term("sinks") if has_sink else -np.inf, dtype),
        jnp.full((rows, 1), has_sink, dtype),
        jnp.zeros((rows, tile.stacks["v"].shape[-1]), dtype),
    )


def finite_base(row_max: Array) -> Array:
    """What is subtracted from a row's logits."""
    return jnp.where(row_max == -np.inf, 0, row_max)


def fold(tile: Tile, state: Running) -> Running:
    logits, *_ = tile.logits()
    row_max = jnp.maximum(state.row_max, lax.reduce_max(logits, (1,))[:, None])
    base = finite_base(row_max)
    weights, decay = jnp.exp(logits - base), jnp.exp(state.row_max - base)
    return Running(
        row_max,
        decay * state.total + weights.sum(1, keepdims=True),
        decay * state.out + tile.weighted_sum(tile.drop(weights), "v"),
    )


def finish(settings: Settings, state: Running) -> Arrays:
    """`out`, and the columns `row_max` and `log_sum`."""
    total = jnp.where(state.total == 0, 1, state.total)
    out = state.out * (settings.keep_scale / total)
    return {"out": out, "row_max": state.row_max, "log_sum": jnp.log(total)}


def gradient_shares(tile: Tile, wanted: Collection[str]) -> Arrays:
    """Each share is a block of its gradient, and still lacks the factor of `gradient_factor`."""
    logits, slope, function = tile.logits()
    # Beside a maximum of -1e9, the sum of the two statistics would lose the second.
    weights = tile.hide(jnp.exp((logits - tile.term("row_base")) - tile.term("log_sum")), 0)
    shares = {}
    if "d_v" in wanted:
        shares["d_v"] = tile.weighted_sum(tile.drop(weights), "d_out")
    if len(shares) == len(wanted):
        return shares

    d_weights = tile.drop(tile.products(tile.load("d_out"), tile.load("v")))
    if tile.settings.keep_scale != 1:
        d_weights = d_weights * tile.settings.keep_scale
    d_logits = tile.hide(weights * (d_weights - tile.term("row_term")), 0)
    if function is not None:
        d_logits, d_tables = function.pull_back(d_logits, "d_real_tables" in wanted)
        shares |= {} if d_tables is None else {"d_real_tables": d_tables[None]}
    elif "d_real_tables" in wanted:
        shares["d_real_tables"] = jnp.zeros_like(tile.load("real_tables"), d_logits.dtype)
    if "d_bias" in wanted:
        shares["d_bias"] = tile.summed_like("bias", d_logits)
    if "d_alibi_slopes" in wanted:
        shares["d_alibi_slopes"] = tile.summed_like("alibi_slopes", -d_logits * tile.distances())
    d_dots = d_logits if slope is None else tile.hide(d_logits * slope, 0)
    for name, other in (("d_k", "q"), ("d_q", "k")):
        if name in wanted:
            shares[name] = tile.weighted_sum(d_dots, other)
    return shares


def gradient_factor(settings: Settings, name: str) -> float:
    return {"d_q": settings.scale, "d_k": settings.scale, "d_v": settings.keep_scale}.get(name, 1)
