"""What the code that both front ends share needs from a framework's arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
Arrays: TypeAlias = dict[str, Array]


class ArrayOps(NamedTuple):
    """`xp` is `torch` or `jax.numpy`; the rest is what the two spell differently."""

    xp: Any
    cast: Callable[[Array, Any], Array]
    detach: Callable[[Array], Array]
    # (n, like): the int64 numbers below n, on the device of `like`.
    arange: Callable[[int, Array], Array]
    # (array, axis, n): with n zeros more at the end of an axis, which is counted from the end.
    pad: Callable[[Array, int, int], Array]
    # (array, dtype): the values that a cast to a narrower type keeps, in the array's own type.
    round: Callable[[Array, Any], Array]

    def widen(self, array: Array) -> Array:
        """The array in the type that sums are kept in."""
        return array if array.dtype == self.xp.float64 else self.cast(array, self.xp.float32)

    def rounded_output(self, wide: Array, dtype: Any) -> Arrays:
        """`out` and, if that loses something, `out_residue`."""
        if wide.dtype == dtype:
            return {"out": wide}
        residue = wide - self.round(wide, dtype)
        return {"out": self.cast(wide, dtype), "out_residue": self.cast(residue, dtype)}


def narrow(array: Array, axis: int, start: int, size: int) -> Array:
    return array[(slice(None),) * (axis % array.ndim) + (slice(start, start + size),)]
