"""Attention as JAX primitives.

`custom_vjp` would give a bias that `vmap` shares one gradient for each mapped element, and could
not tell which gradients are wanted. So each pass is a primitive, and `_derivatives` gives the
rules that lead from one to another.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import batching, mlir, xla

from trueattn._arguments import MAX_BATCH_AXES
from trueattn._arrays import Arrays
from trueattn._operands import (
    OUTPUTS,
    directions_of,
    primal,
)
from trueattn.jax import _private
from trueattn.jax._backends.choice import NATIVE_PLATFORMS, backend_for
from trueattn.jax._call import Call, result_type
from trueattn.jax._distributed import partitioning

forward_p = Primitive("trueattn_forward")
# From t_q, t_k and so on to t_out and t_lse. With a second direction it gives second derivatives.
tangent_p = Primitive("trueattn_tangent")
# From d_out and d_lse to d_q, d_k and so on. With a direction it gives their tangents.
backward_p = Primitive("trueattn_backward")


def bind(primitive: Primitive, call: Call, arrays: Arrays, results: Sequence[str]) -> Arrays:
    call = replace(call, operands=tuple(arrays), results=tuple(results))
    made = primitive.bind(*_vary_alike(call, list(arrays.values())), call=call)
    return dict(zip(results, made, strict=True))


def _vary_alike(call: Call, arrays: list[Any]) -> list[Any]:
    """In `shard_map`, the transpose of this cast sums the gradient of what devices share."""
    types = [jax.typeof(array).manual_axis_type for array in arrays]
    varying = set().union(*(kind.varying | kind.reduced for kind in types))
    if call.ring is not None and call.ring_axis in jax.sharding.get_abstract_mesh().manual_axes:
        varying |= jax.typeof(lax.axis_index(call.ring_axis)).manual_axis_type.varying
    for index, kind in enumerate(types):
        for axes in (kind.reduced, varying - kind.varying - kind.reduced):
            arrays[index] = lax.pcast(arrays[index], tuple(axes), to="varying")
    return arrays


def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    return [result_type(name, call.named(avals), call.separate_axes) for name in call.results]


def _lower(platform: str | None, context: Any, *operands: Any, call: Call) -> Any:
    backend = backend_for(call.backend, platform, _private.is_exported(context))
    devices = _private.count_devices(context)
    body = functools.partial(partitioning.run, call, backend, devices, context.avals_out)
    with _private.without_varying_axes(context) as plain:
        results = mlir.lower_fun(body, multiple_results=True)(plain, *operands)
    return [
        lower_with_sharding_in_types(context, result, aval)
        for result, aval in zip(results, context.avals_out, strict=True)
    ]


def _batch(
    primitive: Primitive, axis: Any, operands: Any, dims: Any, *, call: Call
) -> tuple[list[Any], list[int | None]]:
    """The mapped axis becomes the first batch axis, of size 1 in what its elements share."""
    if all(dim is None for dim in dims):
        return primitive.bind(*operands, call=call), [None] * len(call.results)
    arrays, mapped = call.named(operands), call.named(dims)
    batch_axes = arrays["q"].ndim - 3 + (mapped["q"] is None)
    if batch_axes > (most := MAX_BATCH_AXES - call.form.packed):
        raise ValueError(
            f"q has {batch_axes} batch axes, with those that vmap adds; expected at most {most}"
        )
    whole, is_tangent = {"q", *OUTPUTS}, bool(directions_of(call.operands))
    if is_tangent:
        # An input keeps the shape of its tangents and of its gradient, which transposing swaps.
        moving = {primal(name) for name in call.operands if name != primal(name)}
        whole |= moving & {primal(name) for name, dim in mapped.items() if dim is not None}
        whole |= set(map(primal, call.results))
    for name, array in arrays.items():
        if mapped[name] is not None:
            arrays[name] = jnp.moveaxis(array, mapped[name], 0)
        elif primal(name) in whole:
            arrays[name] = batching.broadcast(array, axis.size, 0, axis.explicit_mesh_axis)
        else:
            arrays[name] = lax.expand_dims(array, (0,))
    if primitive is backward_p and not is_tangent:
        call = replace(call, separate_axes=call.separate_axes + 1)
    return list(bind(primitive, call, arrays, call.results).values()), [0] * len(call.results)


def _drop_unused(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """Results that nothing reads are not computed. A kernel always writes `out`, or its tangent."""
    if not any(used):
        return [False] * len(equation.invars), None
    call = equation.params["call"]
    kept = {
        name: variable
        for name, variable, is_used in zip(call.results, equation.outvars, used, strict=True)
        if is_used or primal(name) == "out"
    }
    params = {"call": replace(call, results=tuple(kept))}
    return [True] * len(equation.invars), equation.replace(
        outvars=list(kept.values()), params=params
    )


for _primitive in (forward_p, tangent_p, backward_p):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_abstract_eval)
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _private.set_batching_rule(_primitive, functools.partial(_batch, _primitive))
    _private.set_dead_code_rule(_primitive, _drop_unused)
    _private.lower_with_devices(_primitive)
    for _platform in (*NATIVE_PLATFORMS, "tpu", None):
        mlir.register_lowering(_primitive, functools.partial(_lower, _platform), platform=_platform)
