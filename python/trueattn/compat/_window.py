"""The `window_size` of flash-attn and TransformerEngine, in which a negative bound is none."""

from typing import Any

from trueattn._arguments import read_integer
from trueattn.compat._values import unwrap

# No two tokens are this far apart, and adding it to a position does not overflow an int32.
_ENDLESS = 2**30


def read_window_size(window_size: Any) -> tuple[int | None, int | None] | None:
    """trueattn's `window`, from None or from two integers in a tuple, a list or a tensor."""
    if window_size is None:
        return None
    bounds = unwrap(window_size)
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise TypeError(f"window_size is {window_size!r}; expected (left, right)")
    left, right = (_read_bound(bound) for bound in bounds)
    return None if left is None and right is None else (left, right)


def _read_bound(bound: Any) -> int | None:
    keys = read_integer("window_size", unwrap(bound))
    return keys if 0 <= keys < _ENDLESS else None
