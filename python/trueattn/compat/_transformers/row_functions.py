"""PyTorch's functions, sorted by whether the bits of a row can depend on the other rows.

Matrix products and sums pick their order by the shape, and many elementwise kernels round one way
in their vector body and another in their scalar tail. The tables go by name, which a function
shares with its method. A model's own formulas stay as they are, since only their steps change.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trueattn.torch import functional
from trueattn.torch._conventions import score_dtype

_MOVING = """
    get getitem as_strided broadcast_to cat chunk clone concat concatenate contiguous copy deepcopy
    detach diagonal embedding expand expand_as flatten flip gather index_copy index_fill index_put
    index_select masked_fill masked_scatter masked_select movedim narrow pad permute repeat
    repeat_interleave requires_grad reshape reshape_as roll scatter select split split_with_sizes
    squeeze stack swapaxes t take_along_dim tensor_split tile transpose tril triu unbind unflatten
    unsqueeze view view_as view_as_complex view_as_real where
"""
_MAKING = """
    arange as_tensor empty empty_like eye fill full full_like new_empty new_full new_ones
    new_tensor new_zeros ones ones_like scalar_tensor tensor zero zeros zeros_like
"""
_CASTING = "bfloat16 cpu cuda double float half to type type_as"
_COMPARING = "abs amax amin clamp clamp_max clamp_min clip max maximum min minimum relu sign sort"
# IEEE 754 fixes the result of each.
_ROUNDING_ONCE = """
    add ceil div floor iadd idiv imul isub itruediv mul neg outer radd rdiv reciprocal rmul
    round rsub rtruediv square sub true_divide truediv
"""
# PyTorch sends the tail of these through the vector code too.
ALWAYS_VECTORIZED = ("cos", "erf", "exp", "log", "log1p", "sin", "sqrt")

_COPYING = frozenset(f"{_MOVING} {_MAKING} {_CASTING} {_COMPARING}".split())
_ARITHMETIC = frozenset(_ROUNDING_ONCE.split()).union(ALWAYS_VECTORIZED)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def is_invariant(name: str, kwargs: dict[str, Any], result: Any) -> bool:
    """Whether PyTorch's own function was good enough for this result."""
    if isinstance(result, (tuple, list)):
        return all(is_invariant(name, kwargs, part) for part in result)
    if not isinstance(result, Tensor) or not (result.is_floating_point() or result.is_complex()):
        return True
    name = name.strip("_")
    # With `alpha` or complex numbers, a part of a kernel may fuse a product into a sum.
    may_fuse = result.is_complex() or kwargs.get("alpha", 1) != 1
    return name in _COPYING or (name in _ARITHMETIC and not may_fuse)


def with_own_names(kwargs: dict[str, Any]) -> dict[str, Any]:
    """PyTorch's functions also take NumPy's names for their arguments."""
    return {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}


def _widened(x: Tensor) -> Tensor:
    return x.to(score_dtype(x))


def _matmul(input: Tensor, other: Tensor) -> Any:
    if other.ndim == 2:
        return functional.linear(input, other.mT)
    # Rotary tables multiply positions by frequencies so, and sum nothing.
    is_outer = min(input.ndim, other.ndim) >= 2 and input.shape[-1] == other.shape[-2] == 1
    return torch.matmul(input, other) if is_outer else NotImplemented


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    return functional.linear(mat1, mat2.mT, input) if beta == alpha == 1 else NotImplemented


def _reduce(
    is_mean: bool,
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A sum is a product with ones, whose order follows from the number of terms alone."""
    dtype = dtype or input.dtype
    if input.ndim == 0:
        return input.to(dtype, copy=True)
    axes = sorted(x % input.ndim for x in ([dim] if isinstance(dim, int) else dim or ()))
    axes = axes or list(range(input.ndim))
    terms = input.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
    # `linear` keeps its input for the backward pass, and routers go on to divide theirs in place.
    terms = _widened(terms.to(dtype, copy=True))
    with torch.autocast(input.device.type, enabled=False):
        total = functional.linear(terms, terms.new_ones(terms.shape[-1]))
    if keepdim:
        total = total.reshape([1 if i in axes else size for i, size in enumerate(input.shape)])
    return (total / terms.shape[-1] if is_mean else total).to(dtype)


def _cumsum(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """OPT counts its positions in a mask of floats, which is exact."""
    is_mask = bool(((input == 0) | (input == 1)).all())
    return input.cumsum(*args, **kwargs) if is_mask else NotImplemented


def _adding_once(add: Callable[..., Tensor]) -> Callable[..., Any]:
    """An expert adds to each token once. A repeated index would make a sum of open order."""

    def replacement(input: Tensor, dim: int, index: Tensor, source: Tensor, **more: Any) -> Any:
        is_once = not more and index.unique().numel() == index.numel()
        return add(input, dim, index, source) if is_once else NotImplemented

    return replacement


def _pow(input: Tensor, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or exponent not in (2, 3, -1, 0.5, -0.5):
        return NotImplemented
    # In float32 PyTorch turns these powers into products, quotients and roots.
    return _widened(input).pow(exponent).to(input.dtype)


def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    x = _widened(input)
    smooth = (x * beta).clamp(max=threshold).exp().log1p() / beta
    return x.where(x * beta > threshold, smooth).to(input.dtype)


def _along_contiguous_rows(softmax: Callable[..., Tensor]) -> Callable[..., Any]:
    """The order of a row's sum follows from its strides."""

    def replacement(input: Tensor, dim: int | None = None, dtype: Any = None, **_: Any) -> Any:
        if dim is None:
            return NotImplemented
        return softmax(input.movedim(dim, -1).contiguous(), -1, dtype=dtype).movedim(-1, dim)

    return replacement


def _normalizing(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, *args, **kwargs: norm(input.contiguous(), *args, **kwargs)


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """A stable sort settles ties, which a GPU's choice of algorithm would settle otherwise."""
    indices = input.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k)
    return torch.return_types.topk((input.gather(dim, indices), indices.contiguous()))


# Each takes a first argument of a float type, and may decline with `NotImplemented`.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "linear": functional.linear,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "mm": lambda input, mat2: _matmul(input, mat2),
    "addmm": _addmm,
    "sum": functools.partial(_reduce, False),
    "mean": functools.partial(_reduce, True),
    "cumsum": _cumsum,
    "index_add": _adding_once(Tensor.index_add),
    "index_add_": _adding_once(Tensor.index_add_),
    "pow": _pow,
    "__pow__": _pow,
    "rsqrt": lambda input: _pow(input, -0.5),
    "elu": functional.elu,
    "gelu": functional.gelu,
    "sigmoid": functional.sigmoid,
    "silu": functional.silu,
    "tanh": functional.tanh,
    "softplus": _softplus,
    "softmax": _along_contiguous_rows(functional.softmax),
    "log_softmax": _along_contiguous_rows(functional.log_softmax),
    "cross_entropy": functional.cross_entropy,
    "layer_norm": _normalizing(functional.layer_norm),
    "rms_norm": _normalizing(functional.rms_norm),
    "topk": _topk,
}
