"""The part of a tiled back end that runs before and after its kernels."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from trueattn._arguments import ROW_INVARIANT
from trueattn._arrays import Array, Arrays
from trueattn._operands import INPUTS, PADDED, REQUIRED, TABLES, Scalars, axes_of, form_of
from trueattn.jax._backends.tiled import philox, sequences, softmax
from trueattn.jax._backends.tiled.operands import (
    PAIR,
    ROW,
    ByAxis,
    Stack,
    sizes_of,
    stack_of,
    stacked,
    unstacked,
)
from trueattn.jax._backends.tiled.terms import (
    KEY_BOUNDS,
    Settings,
    as_pair,
    pair_shape,
    read_settings,
    read_terms,
)
from trueattn.jax._backends.tiled.tile import unfused
from trueattn.jax._ops import OPS

_MATRICES = {name: axes_of(name) for name in (*REQUIRED, "out")}
_MATRICES |= dict.fromkeys(TABLES, ROW)
_MATRICES |= {f"d_{name}": letters for name, letters in _MATRICES.items()}


def _letters(name: str) -> str:
    return _MATRICES.get(name, PAIR)


@dataclass(frozen=True)
class Problem:
    settings: Settings
    sizes: ByAxis
    # The operands of the matrix products, and the terms.
    arrays: Arrays

    @property
    def stacks(self) -> dict[str, Stack]:
        return {name: stack_of(x.shape, x.dtype, _letters(name)) for name, x in self.arrays.items()}

    def stacked(self) -> Arrays:
        return {name: stacked(x, _letters(name)) for name, x in self.arrays.items()}


class TiledBackend(ABC):
    """A `Backend`, given two kernels that return a stack for each of `results`."""

    @abstractmethod
    def forward_kernel(self, problem: Problem, results: Mapping[str, Stack]) -> Arrays:
        """Gives what `softmax.finish` names."""

    @abstractmethod
    def backward_kernel(self, problem: Problem, results: Mapping[str, Stack]) -> Arrays:
        """Gives the sums of `softmax.gradient_shares`, times their factors."""

    dropout_words = staticmethod(philox.dropout_words)

    def forward(self, inputs: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
        if scalars.flags & ROW_INVARIANT:
            raise NotImplementedError(
                'row_invariant is True; expected it only with the "native" back end, since XLA'
                " chooses its sums by shape"
            )
        if form_of(inputs) != PADDED:
            return sequences.run(self.forward, inputs, scalars, results)
        problem, out = _read_problem(inputs, scalars), results["out"]
        sum_type = problem.settings.sum_type
        rows = ((*out.shape[:-3], out.shape[-2], out.shape[-3], 1), sum_type)
        types = {"out": (out.shape, sum_type if "out_residue" in results else out.dtype)}
        made = _run(self.forward_kernel, problem, types | {"row_max": rows, "log_sum": rows})
        if problem.sizes["S"] == 0:
            made["row_max"] += problem.arrays.get("sinks", -np.inf)
        outputs = OPS.rounded_output(made["out"], out.dtype) | {
            "lse": (made["row_max"] + made["log_sum"])[..., 0],
            "row_stats": jnp.concatenate([made["row_max"], made["log_sum"]], -1),
        }
        return {name: outputs[name] for name in results}

    def backward(self, arrays: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
        if form_of(arrays) != PADDED:
            return sequences.run(self.backward, arrays, scalars, results)
        problem = _read_problem(arrays, scalars)
        row_max, log_sum = jnp.split(arrays["row_stats"], 2, -1)
        rows = {"row_base": softmax.finite_base(row_max), "log_sum": log_sum}
        rows["row_term"] = _row_term(arrays, problem)
        problem.arrays.update(rows, d_out=arrays["d_out"])

        types = {name: (x.shape, x.dtype) for name, x in results.items() if name != "d_sinks"}
        if "d_alibi_slopes" in types:
            shape, dtype = types["d_alibi_slopes"]
            types["d_alibi_slopes"] = (_as_pair_shape(shape, problem.arrays["row_term"]), dtype)
        if "d_real_tables" in types:
            shape, dtype = types["d_real_tables"]
            types["d_real_tables"] = ((*shape[:-1], 1, 1, shape[-1]), dtype)
        gradients = _run(self.backward_kernel, problem, types) if types else {}
        if "d_sinks" in results:
            gradients["d_sinks"] = _sink_gradient(problem.arrays, results["d_sinks"])
        return {name: gradients[name].reshape(x.shape) for name, x in results.items()}


def _read_problem(arrays: Arrays, scalars: Scalars) -> Problem:
    settings, sizes = read_settings(arrays, scalars), sizes_of(arrays["q"], arrays["k"])
    options = {
        name: x
        for name, x in arrays.items()
        if name in (*INPUTS, *KEY_BOUNDS) and name not in (*REQUIRED, *TABLES)
    }
    terms = read_terms(options, scalars, sizes, settings.sum_type)
    terms |= {name: arrays[name][..., None, None, :] for name in TABLES if name in arrays}
    return Problem(settings, sizes, {name: arrays[name] for name in REQUIRED} | terms)


def _run(kernel: Any, problem: Problem, types: Mapping[str, tuple[Any, Any]]) -> Arrays:
    """`types` holds each result's shape and element type."""
    if 0 in problem.sizes.values():
        return {name: jnp.zeros(*kind) for name, kind in types.items()}
    made = kernel(problem, {name: stack_of(*kind, _letters(name)) for name, kind in types.items()})
    return {name: unstacked(made[name], types[name][0], _letters(name)) for name in types}


def _row_term(arrays: Arrays, problem: Problem) -> Array:
    """sum(dO * O) - dLSE. The cotangent of padding may hold anything."""
    out = OPS.widen(arrays["out"])
    if "out_residue" in arrays:
        out = out + OPS.widen(arrays["out_residue"])
    term = jnp.swapaxes(_sum_by_halves(unfused(out * OPS.widen(arrays["d_out"]))), -2, -3)
    if "q_lengths" in problem.arrays:
        term = jnp.where(jnp.arange(term.shape[-2])[:, None] < problem.arrays["q_lengths"], term, 0)
    return term - as_pair(arrays["d_lse"], axes_of("lse")) if "d_lse" in arrays else term


def _sum_by_halves(x: Array) -> Array:
    """Sums the last axis, and keeps it. XLA orders its own sums by the whole array's shape."""
    while (size := x.shape[-1]) > 1:
        x = OPS.pad(x, -1, size % 2)
        x = operator.add(*jnp.split(x, 2, -1))
    return x


def _as_pair_shape(by_head: tuple[Any, ...], term: Array) -> tuple[Any, ...]:
    """A packed call's has those axes already."""
    return by_head if len(by_head) == term.ndim else pair_shape(by_head, "H")


def _sink_gradient(terms: Arrays, result: Any) -> Array:
    shares = -jnp.exp((terms["sinks"] - terms["row_base"]) - terms["log_sum"]) * terms["row_term"]
    shape = _as_pair_shape(result.shape, shares)
    summed = shares.sum([axis for axis, size in enumerate(shape) if size == 1])
    return summed.reshape(result.shape).astype(result.dtype)
