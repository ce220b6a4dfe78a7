"""The public call for the attention weights."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from trueattn._arguments import read_flag
from trueattn._arrays import Arrays
from trueattn._operands import Scalars
from trueattn._weights import weights
from trueattn.jax._attention import Operand, Options, check_keywords, run_checked
from trueattn.jax._backends.choice import chosen_name
from trueattn.jax._call import Call
from trueattn.jax._inputs import read_arguments
from trueattn.jax._ops import OPS
from trueattn.jax._validation import check_indices, validate


def attention_weights(
    q: Operand, k: Operand, *, sum_queries: bool = False, **options: Unpack[Options]
) -> Array:
    """The weights by which `attention` multiplies v, dropout included. They are differentiable.

    Args:
        q: Queries, (B, T, H, D).
        k: Keys, (B, S, G, D).
        sum_queries: Sum over the queries, in linear memory: how much attention each key gets.
        options: Those of `attention`. Pass the same `seed` for the same dropout.

    Returns:
        (B, H, T, S), or (B, H, S) with `sum_queries`, in float32, or in float64 if q is.
    """
    check_keywords("attention_weights", options)
    return weights_of({"q": q, "k": k, **options}, read_flag("sum_queries", sum_queries))


def weights_of(arguments: Mapping[str, Any], sum_queries: bool = False) -> Array:
    """The arguments are those of `attend`, with any v."""
    arrays, scalars = read_arguments({**arguments, "v": arguments["k"]})
    check_indices(arrays, scalars)
    call = Call(scalars, (), ("out", "lse"), chosen_name())
    return _run(arrays, call, sum_queries)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _run(arrays: Arrays, call: Call, sum_queries: bool) -> Any:
    def pull_back(
        inputs: Arrays, scalars: Scalars, name: str, cotangents: Any, first_query: int
    ) -> Any:
        if "origin" in inputs:
            shift = np.array([0, 0, first_query, 0], np.uint32)
            inputs = inputs | {"origin": jnp.asarray(inputs["origin"]) + shift}
        own = replace(call, scalars=scalars)
        outputs, gradient = jax.vjp(lambda x: run_checked(inputs | {name: x}, own), inputs[name])
        d_out, d_lse = cotangents(outputs["out"])
        return gradient(
            {"out": d_out, "lse": jnp.zeros_like(outputs["lse"]) if d_lse is None else d_lse}
        )[0]

    validate(arrays, call.scalars)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return weights(OPS, arrays, call.scalars, sum_queries, pull_back)
