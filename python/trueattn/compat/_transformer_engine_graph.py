"""TransformerEngine's `score_mod` adds nodes to a cuDNN graph. Here they act on one score."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from trueattn._expressions import check_callable

_UNARY = "abs ceil cos erf exp floor log neg reciprocal rsqrt sigmoid sin sqrt tanh identity"
# By the names of cuDNN's parameters.
_POINTWISE = {
    **dict.fromkeys(_UNARY.split(), "input"),
    **dict.fromkeys(("add", "sub", "mul", "div"), "a b"),
    **dict.fromkeys(("min", "max", "pow"), "input0 input1"),
    **dict.fromkeys(
        ("cmp_eq", "cmp_neq", "cmp_gt", "cmp_ge", "cmp_lt", "cmp_le"), "input comparison"
    ),
    **dict.fromkeys(("logical_and", "logical_or"), "a b"),
    "logical_not": "input",
    "binary_select": "input0 input1 mask",
}
# Where `lax` has no function of that name.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "identity": lambda x: x,
    "sigmoid": lax.logistic,
    "cmp_neq": lax.ne,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "logical_not": jnp.logical_not,
    "binary_select": lambda x, y, mask: jnp.where(mask, x, y),
}


def _converted(x: Any, data_type: Any) -> Any:
    """Every float type stands for float32, which is also the graph's default."""
    name = "FLOAT" if data_type is None else data_type.name
    return jnp.asarray(x).astype(bool if name == "BOOLEAN" else int if "INT" in name else "float32")


class _Tensor:
    """`axes` are those of the scores along which it is not merely broadcast."""

    def __init__(self, value: Any, axes: frozenset[int]) -> None:
        self.value, self.axes = value, axes

    def set_data_type(self, data_type: Any) -> "_Tensor":
        self.value = _converted(self.value, data_type)
        return self

    def _keep(self, _: Any) -> "_Tensor":
        return self

    set_name = set_stride = _keep

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError(f"score_mod uses a tensor's {name}, which trueattn cannot run")


class _Graph:
    def __init__(self, indices: tuple[Any, ...]) -> None:
        self._indices = indices

    def gen_index(
        self, input: Any, axis: int, compute_data_type: Any = None, name: str = ""
    ) -> Any:
        return _Tensor(self._indices[axis] if axis % 4 in input.axes else 0, input.axes)

    def __getattr__(self, name: str) -> Callable[..., _Tensor]:
        if name not in _POINTWISE:
            raise NotImplementedError(f"score_mod uses graph.{name}, which trueattn cannot run")
        return functools.partial(_pointwise, name)


def _pointwise(operation: str, /, *arguments: Any, **keywords: Any) -> _Tensor:
    kind, names = inspect.Parameter.POSITIONAL_OR_KEYWORD, _POINTWISE[operation].split()
    parameters = [inspect.Parameter(name, kind) for name in names]
    parameters += [inspect.Parameter(x, kind, default=None) for x in ("compute_data_type", "name")]
    given = inspect.Signature(parameters).bind(*arguments, **keywords).arguments
    data_type = given.get("compute_data_type")
    if getattr(data_type, "name", None) == "BOOLEAN":  # Comparisons name their result's type.
        data_type = None
    function = _FUNCTIONS.get(operation) or getattr(lax, operation.removeprefix("cmp_"))
    value = function(*[_converted(given[name].value, data_type) for name in names])
    return _Tensor(value, frozenset().union(*[given[name].axes for name in names]))


def _element(name: str, array: Any, indices: tuple[Any, ...], sizes: tuple[int, ...]) -> _Tensor:
    shape = jnp.shape(array)
    if not shape:
        return _Tensor(array, frozenset())
    if len(shape) != 4 or any(own not in (1, size) for own, size in zip(shape, sizes, strict=True)):
        raise ValueError(
            f"score_mod_tensors[{name!r}] has shape {shape}; expected four axes that broadcast to"
            f" {sizes}"
        )
    at = tuple(0 if size == 1 else index for size, index in zip(shape, indices, strict=True))
    return _Tensor(jnp.asarray(array)[at], frozenset(x for x in range(4) if shape[x] > 1))


def as_score_mod(
    callback: Callable[..., Any], tensors: Mapping[str, Any] | None, sizes: tuple[int, ...]
) -> Callable[..., jax.Array]:
    """`sizes` are (B, H, T, S)."""
    check_callable("score_mod", callback)

    def score_mod(score: jax.Array, *indices: jax.Array) -> Any:
        inputs = {name: _element(name, x, indices, sizes) for name, x in (tensors or {}).items()}
        result = callback(_Graph(indices), _Tensor(score, frozenset(range(4))), inputs)
        if not isinstance(result, _Tensor):
            raise TypeError(f"score_mod returns {result!r}; expected a tensor of its graph")
        return result.value

    return score_mod
