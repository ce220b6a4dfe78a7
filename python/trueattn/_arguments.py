"""Turns Python values into the C ABI's, for every front end.

Only what C cannot see is checked here: Python types, and ranges that a C field cannot hold. The
core's validator checks the rest. `torch.compile` traces this module.
"""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from trueattn._operands import Scalars

CPU, CUDA = 1, 2
CAUSAL, HAS_SCALE, HAS_SOFTCAP, HAS_WINDOW_LEFT, HAS_WINDOW_RIGHT, HAS_Q_OFFSET = 1, 2, 4, 8, 16, 32
ROW_INVARIANT, NAN_FOR_BAD_INDICES = 64, 128
PREPARE_ONLY = 1
MAX_BATCH_AXES = 4


class Layout(NamedTuple):
    """An array for `_native`. Checks and workspace queries need no address."""

    dtype: str
    shape: Sequence[int]
    strides: Sequence[int] | None = None
    device: tuple[int, int] = (CPU, 0)
    address: int = 0


def is_integer(value: object) -> bool:
    """Whether this is an integer of Python or NumPy, as opposed to an array or a bool."""
    return type(value) is int or (type(value) is not bool and isinstance(value, numbers.Integral))


def plain_number(value: Any) -> Any:
    """Unwraps a NumPy scalar, or the 0-d array that `torch.compile` makes of one."""
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_scalar else value


def is_symbolic(value: object) -> bool:
    """Whether `torch.export` computed this number from a dynamic size."""
    return type(value).__name__ in ("SymInt", "SymFloat")


def read_integer(name: str, value: Any, low: int = -(2**63), high: int = 2**63) -> int:
    """An integer in [low, high)."""
    if type(value) is not int:
        if type(value).__name__ == "SymInt":
            return value  # type: ignore[no-any-return]
        value = plain_number(value)
        if not is_integer(value):
            raise TypeError(f"{name} is {value!r}; expected an integer")
        value = int(value)
    if not low <= value < high:
        raise ValueError(f"{name} is {value}; expected an integer in [{low}, {high})")
    return value  # type: ignore[no-any-return]


def read_real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    value = plain_number(value)
    if type(value) is bool or not (isinstance(value, numbers.Real) or is_symbolic(value)):
        raise TypeError(f"{name} is {value!r}; expected a Python number")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is {value}; expected a number that a float holds") from None


def read_flag(name: str, value: object) -> bool:
    if type(value) is bool:
        return value
    value = plain_number(value)
    if type(value) is bool:
        return value
    raise TypeError(f"{name} is {value!r}; expected True or False")


def read_seed(seed: object) -> int:
    return read_integer("seed", seed, 0, 2**64)


def origin_items(origin: object) -> tuple[Any, ...]:
    """The four items of a `dropout_origin` that is not one array: ints or arrays."""
    if origin is None:
        return (0, 0, 0, 0)
    if not isinstance(origin, (tuple, list)):
        raise TypeError(f"dropout_origin is {origin!r}; expected (batch, head, query, key)")
    if len(origin) != 4:
        raise ValueError(f"dropout_origin is {origin!r}; expected (batch, head, query, key)")
    return tuple(origin)


def read_scalars(
    causal: object,
    window: object,
    q_offset: object,
    scale: object,
    softcap: object,
    dropout: object,
    row_invariant: object = False,
    expressions: tuple[int, ...] = (),
    constants: tuple[float, ...] = (),
) -> Scalars:
    """Pass None for a `q_offset` that is an array: it goes in `Inputs.q_offsets`."""
    flags = CAUSAL if read_flag("causal", causal) else 0
    if row_invariant is not False and read_flag("row_invariant", row_invariant):
        flags |= ROW_INVARIANT
    offset, left, right, factor, cap = 0, 0, 0, 0.0, 0.0
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"window is {window!r}; expected (left, right), each an int or None")
        if window[0] is not None:
            flags, left = flags | HAS_WINDOW_LEFT, read_integer("window[0]", window[0])
        if window[1] is not None:
            flags, right = flags | HAS_WINDOW_RIGHT, read_integer("window[1]", window[1])
    if q_offset is not None:
        flags, offset = flags | HAS_Q_OFFSET, read_integer("q_offset", q_offset)
    if scale is not None:
        flags, factor = flags | HAS_SCALE, read_real("scale", scale)
    if softcap is not None:
        flags, cap = flags | HAS_SOFTCAP, read_real("softcap", softcap)
    rate = read_real("dropout", dropout)
    return Scalars(flags, offset, left, right, factor, cap, rate, expressions, constants)
