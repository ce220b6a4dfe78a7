"""The tangent passes, as JAX's forward mode of loops over tiles. That stores nothing for later."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trueattn._arrays import Arrays
from trueattn._operands import (
    COTANGENTS,
    OUTPUTS,
    TRAINED,
    Scalars,
    directions_of,
    primal,
    saved_outputs,
)
from trueattn.jax._backends.protocol import Backend
from trueattn.jax._call import result_type

_Function = Callable[[Arrays], Arrays]


def run(backend: Backend, arrays: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
    """`Backend.tangent`, for a back end whose passes JAX can differentiate."""
    point = {
        name: x
        for name, x in arrays.items()
        if (name == primal(name) and name not in OUTPUTS) or name in COTANGENTS
    }
    avals = {name: jax.typeof(x) for name, x in point.items()}

    def forward(at: Arrays, names: Any) -> Arrays:
        inputs = {name: x for name, x in at.items() if name not in COTANGENTS}
        return backend.forward(
            inputs, scalars, {name: result_type(name, avals, 0) for name in names}
        )

    def compute(at: Arrays) -> Arrays:
        if "d_out" in at:
            return backend.backward(at | forward(at, saved_outputs(at["q"])), scalars, results)
        return {f"t_{name}": x for name, x in forward(at, ["out", "lse"]).items()}

    if "t_d_lse" in arrays and "d_lse" not in point:
        point["d_lse"] = jnp.zeros_like(arrays["t_d_lse"])
    function: _Function = compute
    for prefix in directions_of(arrays):
        steps = {
            name: arrays[f"{prefix}t_{name}"]
            for name in (*TRAINED, *COTANGENTS)
            if f"{prefix}t_{name}" in arrays
        }
        function = _derivative(function, steps)
    made = function(point)
    return {name: made[name] for name in results}


def _derivative(function: _Function, steps: Arrays) -> _Function:
    def derivative(at: Arrays) -> Arrays:
        # Nothing moves at -inf, whatever its tangent holds, and a faulty entry stays NaN.
        tangents = {name: jnp.where(at[name] == -np.inf, 0, step) for name, step in steps.items()}
        values, moved = jax.jvp(
            lambda x: function(at | x), ({name: at[name] for name in steps},), (tangents,)
        )
        return {
            name: jnp.where(jnp.isnan(x), np.nan, jnp.where(x == -np.inf, 0, moved[name]))
            for name, x in values.items()
        }

    return derivative
