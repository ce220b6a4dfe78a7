"""Records score and mask functions as the C ABI's list of expressions.

An expression is four integers, and is known by its place in the list. Captured arrays are tables,
which lie one after another in one input for each sort. `torch.compile` traces this module.
"""

import math
from collections.abc import Sequence
from typing import Any

from trueattn._arguments import read_integer
from trueattn._operands import Op

MAX_EXPRESSIONS = 1024
# The sorts of table, in the order of `TABLES`.
REALS, INTEGERS, BOOLS = 0, 1, 2


class Recorder:
    def __init__(self) -> None:
        self.words: list[int] = []
        self.constants: list[float] = []
        self.count = 0
        # For each sort, the arrays and where each starts. The last start is the end.
        self.tables: tuple[list[Any], ...] = ([], [], [])
        self.starts: tuple[list[int], ...] = ([0], [0], [0])

    def emit(self, operation: int, x: int = 0, y: int = 0, z: int = 0) -> int:
        place = self.count
        if place == MAX_EXPRESSIONS:
            raise ValueError(
                f"score_mod and mask_mod have over {MAX_EXPRESSIONS} operations together; expected"
                " fewer, as with a table that is computed beforehand"
            )
        self.count = place + 1
        self.words.extend((operation, x, y, z))
        return place

    def integer(self, value: Any) -> int:
        return self.emit(Op.INTEGER, read_integer("a function's constant", value))

    def real(self, value: float) -> int:
        self.constants.append(value)
        return self.emit(Op.REAL, len(self.constants) - 1)

    def index(self, x: int, size: int, outer: int) -> int:
        if size >= 2**31:
            raise ValueError(f"a captured array has an axis of {size}; expected fewer than 2**31")
        return self.emit(Op.INDEX, x, size, outer)

    def load(self, sort: int, array: Any, index: int) -> int:
        """`index` is that of the array's last axis, or -1 if it has one element."""
        return self.emit(Op.LOAD_REAL + sort, index, self._start_of(sort, array))

    def _start_of(self, sort: int, array: Any) -> int:
        arrays, starts = self.tables[sort], self.starts[sort]
        for other, start in zip(arrays, starts, strict=False):
            if other is array:
                return start
        arrays.append(array)
        starts.append(starts[-1] + math.prod(array.shape))
        return starts[-2]


def operands_of(operation: int, a: int, b: int, c: int) -> tuple[int, ...]:
    """The places of the expressions that one reads."""
    if operation < Op.ADD:
        return ()
    places = {Op.WHERE: (a, b, c), Op.INDEX: (a, c)}.get(
        operation, (a, b) if operation < Op.NEGATE else (a,)
    )
    return tuple(x for x in places if x >= 0)


def places_needed(words: Sequence[int], result: int) -> list[int]:
    """Those of an expression and of all that it depends on, in order."""
    needed = {result}
    for place in range(result, -1, -1):
        if place in needed:
            needed.update(operands_of(*words[4 * place : 4 * place + 4]))
    return sorted(needed)


def arguments_read(words: Sequence[int]) -> set[int]:
    """The operations among SCORE to KEY that the last expression depends on."""
    operations = {words[4 * place] for place in places_needed(words, len(words) // 4 - 1)}
    return {x for x in operations if x <= Op.KEY}


def check_callable(name: str, function: object) -> None:
    if not callable(function):
        kind = type(function)
        found = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
        raise TypeError(f"{name} is of type {found}; expected a function")


def unsupported(operation: str) -> NotImplementedError:
    return NotImplementedError(
        f"{operation} is used on an argument of score_mod or mask_mod; expected only the operations"
        " that docs/functions.md lists"
    )
