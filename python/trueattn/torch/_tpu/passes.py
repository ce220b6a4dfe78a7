"""Attention's two passes as one JAX function of plain arguments, which either bridge can carry."""

import json
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from trueattn._operands import COTANGENTS, OUTPUTS, Scalars, primal
from trueattn.jax._attention import operands_of, run
from trueattn.jax._call import Call
from trueattn.jax._primitives import backward_p, bind


def request_for(
    names: Iterable[str], scalars: Scalars, results: Sequence[str], backend: str
) -> str:
    return json.dumps([list(names), scalars, results, backend])


def run_pass(tensors: list[jax.Array], request: str) -> list[jax.Array]:
    """The backward pass if the request names `d_out`, else the forward pass."""
    names, scalars, results, backend = json.loads(request)
    arrays = dict(zip(names, tensors, strict=True))
    hashable = [tuple(x) if isinstance(x, list) else x for x in scalars]
    call = Call(Scalars._make(hashable), (), tuple(results), backend)
    if "origin" in arrays:
        arrays["origin"] = arrays["origin"].astype(jnp.uint32)
        if arrays["seed"].ndim:
            arrays["seed"] = lax.bitcast_convert_type(arrays["seed"], jnp.uint32)
    if "d_out" not in arrays:
        outputs = run(arrays, call)
        return [outputs[name] for name in results]
    rows = {name: arrays[name] for name in (*OUTPUTS, *COTANGENTS) if name in arrays}
    gradients = bind(backward_p, call, operands_of(arrays, call) | rows, results)
    return [gradients[name].reshape(arrays[primal(name)].shape) for name in results]
