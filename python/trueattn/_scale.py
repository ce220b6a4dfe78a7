"""A scale that is an array."""

from typing import Any

from trueattn._arrays import Array, ArrayOps


def check_scale(scale: Array, is_float: bool) -> None:
    if scale.ndim:
        raise ValueError(f"scale has shape {tuple(scale.shape)}; expected (), for one number")
    if not is_float:
        raise TypeError(f"scale has type {scale.dtype}; expected a float type")


def with_trained_scale(ops: ArrayOps, q: Array, scale: Array) -> tuple[Array, Array]:
    """A q that carries the scale's derivatives, and a constant scale for the kernels.

    Their product is q times the scale. Unlike that product, the new q is not rounded: it is q,
    unless the scale is tiny.
    """
    xp, wide = ops.xp, ops.widen(q)
    # q's derivatives grow and shrink with the constant, and must stay within q's type.
    least, scale = float(xp.finfo(q.dtype).tiny) ** 0.5, ops.widen(scale)
    constant = xp.where(scale == 0, 1, xp.where(abs(scale) < least, least, ops.detach(scale)))
    factor: Any = ops.cast(scale / constant, wide.dtype)
    # Padding may hold anything, and must not reach the scale's gradient.
    finite = xp.isfinite(wide)
    return ops.cast(xp.where(finite, factor * xp.where(finite, wide, 0), wide), q.dtype), constant
