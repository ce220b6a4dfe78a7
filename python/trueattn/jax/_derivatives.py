"""How JAX differentiates and transposes each of attention's passes, by means of the others.

With J the Jacobian of the outputs, and H(c) the Hessian of their product with a cotangent c, the
forward tangent is J u and the backward pass c J. The latter's tangent, H(c) u, is symmetric. A pass
counts what the forward pass saved as a function of the inputs, and ignores the tangents of that.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from trueattn._arrays import Arrays
from trueattn._operands import (
    COTANGENTS,
    INPUTS,
    OUTPUTS,
    SECOND,
    TANGENTS,
    directions_of,
    primal,
    refuse_gradients,
    saved_outputs,
)
from trueattn.jax._call import Call
from trueattn.jax._primitives import backward_p, bind, forward_p, tangent_p

_SECOND_TANGENTS = tuple(SECOND + name for name in TANGENTS)
_NO_THIRD_ORDER = "attention has no third derivatives, and attention_weights no second ones"


def _among(names: Iterable[str], arrays: Arrays) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


def _renamed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + primal(name): array for name, array in arrays.items()}


def _point(operands: Arrays) -> Arrays:
    """The inputs, and what the forward pass saved."""
    return {name: x for name, x in operands.items() if name == primal(name)}


def _moving(call: Call, tangents: Any) -> Arrays:
    moving = {
        name: tangent
        for name, tangent in call.named(tangents).items()
        if type(tangent) is not ad.Zero
        and jnp.issubdtype(tangent.dtype, jnp.floating)
        and name not in OUTPUTS
    }
    refuse_gradients(_among(INPUTS, moving), call.form, "pass it through jax.lax.stop_gradient")
    return moving


def _broadcast(array: Any, like: Any) -> Any:
    aval = jax.typeof(like)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return (
        array
        if array.shape == aval.shape
        else jnp.broadcast_to(array, aval.shape, out_sharding=sharding)
    )


def _backward(call: Call, arrays: Arrays, results: Iterable[str]) -> Arrays:
    """A missing d_out is 0."""
    if "d_out" not in arrays:
        arrays = arrays | {"d_out": jnp.zeros_like(arrays["out"])}
    return bind(backward_p, call, arrays, tuple(results))


def _with_tangents(call: Call, results: Arrays, *terms: Arrays) -> tuple[list[Any], list[Any]]:
    """The results, and the sum of the terms that each has."""

    def tangent(name: str) -> Any:
        own = [term[name] for term in terms if name in term]
        return sum(own[1:], own[0]) if own else ad.Zero(jax.typeof(results[name]).to_tangent_aval())

    return [results[name] for name in call.results], [*map(tangent, call.results)]


def _forward_jvp(operands: Any, tangents: Any, *, call: Call) -> tuple[list[Any], list[Any]]:
    inputs, u = call.named(operands), _renamed("t_", _moving(call, tangents))
    saved = saved_outputs(inputs["q"])
    outputs = bind(forward_p, call, inputs, [x for x in OUTPUTS if x in (*saved, *call.results)])
    names = [f"t_{name}" for name in ("out", "lse") if name in call.results]
    moved = bind(tangent_p, call, inputs | _among(saved, outputs) | u, names) if u else {}
    return _with_tangents(call, outputs, _renamed("", moved))


def _tangent_jvp(operands: Any, tangents: Any, *, call: Call) -> tuple[list[Any], list[Any]]:
    arrays, moving = call.named(operands), _moving(call, tangents)
    point, first, second = (
        _point(arrays),
        _among(TANGENTS, arrays),
        _among(_SECOND_TANGENTS, arrays),
    )
    w = _renamed(f"{SECOND}t_", _among(INPUTS, moving))
    if w and second:
        raise NotImplementedError(_NO_THIRD_ORDER)
    changes = [
        (w, first),
        (_among(TANGENTS, moving), second),
        (_among(_SECOND_TANGENTS, moving), first),
    ]
    terms = [
        bind(tangent_p, call, point | own | other, call.results) for own, other in changes if own
    ]
    return _with_tangents(call, bind(tangent_p, call, arrays, call.results), *terms)


def _backward_jvp(operands: Any, tangents: Any, *, call: Call) -> tuple[list[Any], list[Any]]:
    arrays, moving = call.named(operands), _moving(call, tangents)
    results = bind(backward_p, call, arrays, call.results)
    point, c = _point(arrays), _among(COTANGENTS, arrays)
    if not directions_of(arrays):
        moving = {f"t_{name}": tangent for name, tangent in moving.items()}
    elif any(not name.startswith("t_") for name in moving):
        raise NotImplementedError(_NO_THIRD_ORDER)
    if not _among(TANGENTS, moving):
        term = _backward(call, point | _renamed("d_", moving), call.results) if moving else {}
        return _with_tangents(call, results, term)
    # Under vmap a gradient may be separate where its input is shared.
    for name, gradient in results.items():
        point[primal(name)] = _broadcast(point[primal(name)], gradient)
    moving |= {
        name: _broadcast(t, point[primal(name)]) for name, t in _among(TANGENTS, moving).items()
    }
    term = bind(backward_p, replace(call, separate_axes=0), point | c | moving, call.results)
    return _with_tangents(call, results, term)


def _transpose(primitive: Primitive, cotangents: Any, *operands: Any, call: Call) -> list[Any]:
    arrays = call.named(operands)
    linear = [name for name, x in arrays.items() if ad.is_undefined_primal(x)]
    given = {
        name: x for name, x in zip(call.results, cotangents, strict=True) if type(x) is not ad.Zero
    }
    if not given:
        return [None] * len(operands)
    point, call = _point(arrays), replace(call, separate_axes=0)
    of_inputs = [f"d_{primal(name)}" for name in linear if primal(name) in INPUTS]
    if primitive is tangent_p:
        other = _among(TANGENTS if linear[0].startswith(SECOND) else _SECOND_TANGENTS, arrays)
        found = _backward(call, point | _renamed("d_", given) | _renamed("t_", other), of_inputs)
    else:
        point |= {primal(name): _broadcast(point[primal(name)], x) for name, x in given.items()}
        point |= _renamed("t_", given)
        found = (
            bind(backward_p, call, point | _among(COTANGENTS, arrays), of_inputs)
            if of_inputs
            else {}
        )
        if of_outputs := {f"t_{primal(name)}" for name in linear if primal(name) in OUTPUTS}:
            found |= bind(tangent_p, call, point, sorted({"t_out", *of_outputs}, reverse=True))
    found = _renamed("", found)
    return [found[primal(name)] if name in linear else None for name in arrays]


ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_jvps[backward_p] = _backward_jvp
for _primitive in (tangent_p, backward_p):
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _primitive)
