"""What the values of cumulative lengths say. They are read only where that costs no wait."""

from typing import Any

from torch import Tensor

from trueattn.compat._packing import check_boundaries
from trueattn.compat._tensors import beside
from trueattn.torch._assertions import is_free_to_read, require
from trueattn.torch._runtime import is_known


def _check_order(name: str, starts: Tensor, total: int | None) -> None:
    """As `_assertions.check`, and names the values if it can."""
    is_ordered = (starts[0] >= 0) & (starts[1:] >= starts[:-1]).all()
    expected = "expected numbers that never fall, from 0 up"
    if total is not None:
        is_ordered = is_ordered & (starts[-1] <= total)
        expected += " to at most the number of tokens"
    if not is_free_to_read(starts):
        require(is_ordered, f"{name} is impossible; {expected}")
    elif not is_ordered:
        raise ValueError(f"{name} is {starts}; {expected}{'' if total is None else f', {total}'}")


def read_starts(
    names: tuple[str, str], starts: tuple[Any, Any], q: Tensor, keys: int | None
) -> tuple[Tensor, Tensor]:
    """The queries' and the keys', checked and on q's device. Paged `keys` have no total."""
    check_boundaries(names, *starts)
    q_starts = beside(q, names[0], starts[0])
    _check_order(names[0], starts[0], q.shape[0])
    if starts[0] is starts[1] and (keys is None or is_known(keys == q.shape[0])):
        return q_starts, q_starts
    kv_starts = beside(q, names[1], starts[1])
    _check_order(names[1], starts[1], keys)
    return q_starts, kv_starts
