"""From score and mask functions to the arguments of a call."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from trueattn._arrays import Arrays
from trueattn._expressions import INTEGERS, check_callable, unsupported
from trueattn._operands import TABLES, Op, Scalars
from trueattn.jax._functions.primitives import translate
from trueattn.jax._functions.values import Trace, Unrolled, is_real, is_traced

ScoreMod: TypeAlias = Callable[[Any, Any, Any, Any, Any], Any]
MaskMod: TypeAlias = Callable[[Any, Any, Any, Any], Any]

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
# Where the rules of these functions give no slope.
_FLAT_EDGES = {"relu": [0.0], "relu6": [0.0, 6.0]}


def with_functions(
    arrays: Arrays, scalars: Scalars, score_mod: Any, mask_mod: Any
) -> tuple[Arrays, Scalars]:
    if score_mod is None and mask_mod is None:
        return arrays, scalars
    real = np.float64 if arrays["q"].dtype == np.float64 else np.float32
    trace = _trace(real, score_mod, mask_mod)
    tables = {TABLES[sort]: _joined(sort, x) for sort, x in enumerate(trace.tables) if x}
    # Equal functions must compare as equal, and NaN does so only with itself.
    constants = [x if x == x else np.nan for x in trace.constants]
    return arrays | tables, scalars._replace(expressions=(*trace.words,), constants=(*constants,))


def trace_mask(mask_mod: Any) -> Trace:
    check_callable("mask_mod", mask_mod)
    return _trace(np.float32, None, mask_mod)


def _trace(real: Any, score_mod: Any, mask_mod: Any) -> Trace:
    trace = Trace()
    indices = [(trace.emit(code), int) for code in (Op.BATCH, Op.HEAD, Op.QUERY, Op.KEY)]
    if score_mod is not None:
        score = (trace.emit(Op.SCORE), real)
        trace.emit(Op.RETURN_SCORE, _record(trace, "score_mod", score_mod, [score, *indices]))
    if mask_mod is not None:
        trace.emit(Op.RETURN_MASK, _record(trace, "mask_mod", mask_mod, indices))
    return trace


def _record(trace: Trace, name: str, function: Any, arguments: Sequence[tuple[int, Any]]) -> int:
    check_callable(name, function)
    types = [jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(x)) for _, x in arguments]
    # JAX would serve a function that it has seen from its cache, with the closure of that time.
    closed, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*types)
    if getattr(result, "shape", None) != () or (name == "mask_mod" and result.dtype != np.bool_):
        expected = "bool" if name == "mask_mod" else "number"
        raise TypeError(f"{name} returns {result}; expected one {expected}")
    (value,) = _interpret(trace, closed, [Unrolled(np.array(place)) for place, _ in arguments])
    return int(trace.unroll(value))


def _interpret(trace: Trace, closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arguments), strict=True))

    def read(x: Any) -> Any:
        if not isinstance(x, Literal):
            return values[x]
        kind: Any = x.aval
        return x.val if kind.shape else np.asarray(x.val, kind.dtype)

    for equation in jaxpr.eqns:
        operands = [*map(read, equation.invars)]
        if not any(map(is_traced, operands)):
            results = _evaluate(equation, operands)
        elif equation.primitive.name in _CALLS:
            results = _call(trace, equation, operands)
        elif len(equation.outvars) == 1:
            results = [translate(trace, equation, operands)]
        else:
            raise unsupported(equation.primitive.name)
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _call(trace: Trace, equation: Any, operands: Sequence[Any]) -> list[Any]:
    body = equation.params[_CALLS[equation.primitive.name]]
    has_reals = any(is_real(x.aval.dtype) for x in equation.outvars)
    if equation.primitive.name != "custom_jvp_call" or not has_reals:
        return _interpret(trace, body, operands)
    # JAX's own rules give the true derivative, but a user's may not. `defjvps` hides whose it is.
    name, rule = body.jaxpr.debug_info.func_name, equation.params["jvp_jaxpr_fun"].debug_info
    is_own = Path(rule.func_filename or "").is_relative_to(Path(jax.__file__).parent)
    if not is_own or (rule.func_name == "jvp" and name not in _FLAT_EDGES):
        raise unsupported(f"{name}, with a custom_jvp,")
    was_in_rule, trace.is_in_rule = trace.is_in_rule, True
    results = _interpret(trace, body, operands)
    trace.is_in_rule = was_in_rule
    if name not in _FLAT_EDGES:
        return results
    edges = [trace.real(edge) for edge in _FLAT_EDGES[name]]
    flattened = np.vectorize(lambda y, x: trace.flat_at(int(y), int(x), edges), [np.int64])
    return [Unrolled(flattened(trace.unroll(results[0]), trace.unroll(operands[0])))]


def _evaluate(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """What comes from literals alone stays a number, so that the kernels can reason with it."""
    is_literal = all(isinstance(x, np.ndarray) and x.ndim == 0 for x in operands)
    is_literal &= not equation.effects and all(x.aval.shape == () for x in equation.outvars)
    with jax.ensure_compile_time_eval() if is_literal else contextlib.nullcontext():
        results = equation.primitive.bind(
            *operands, **equation.primitive.get_bind_params(equation.params)
        )
    results = results if equation.primitive.multiple_results else [results]
    return [
        np.asarray(x) if is_literal and not isinstance(x, jax.core.Tracer) else x for x in results
    ]


def _joined(sort: int, tables: Sequence[Any]) -> Any:
    parts = [jnp.ravel(_whole(jnp.asarray(x))) for x in tables]
    sizes = {x.dtype.itemsize for x in parts}
    if sort == INTEGERS:
        parts = [x.astype(np.int64 if 8 in sizes else np.int32) for x in parts]
    elif len({x.dtype for x in parts}) > 1:
        parts = [x.astype(np.float64 if 8 in sizes else np.float32) for x in parts]
    return jnp.concatenate(parts)


def _whole(table: Any) -> Any:
    sharding = jax.typeof(table).sharding
    if not any(sharding.spec):
        return table
    return jax.reshard(table, sharding.update(spec=jax.sharding.PartitionSpec()))
