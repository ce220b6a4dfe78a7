"""Finds causality, a window and packing in a recorded mask function.

As options they cost a layer no tracing, and they also serve packs, row invariance and ONNX.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from trueattn._operands import Op
from trueattn.compat._transformers.programs import BATCH, KEY, QUERY, Steps

Window: TypeAlias = tuple[int | None, int | None]
# A sum of steps, each with its factor. The factor at _ONE is the constant.
_Sum: TypeAlias = dict[int, int]

_ONE = -1
# Beyond this, the function's own arithmetic might overflow.
_WIDEST = 2**31


@dataclasses.dataclass
class Rule:
    """With `position_ids`, causality and the window compare those in place of the indices."""

    causal: bool = False
    window: Window | None = None
    segment_ids: Tensor | None = None
    position_ids: Tensor | None = None


def _conditions(steps: Steps) -> list[int]:
    """The places of all that must hold for a key to be visible."""
    wanted, found = {steps[-1][1]}, []
    for place in range(len(steps) - 2, -1, -1):
        if place in wanted:
            operation, x, y, _ = steps[place]
            if operation == Op.AND:
                wanted.update((x, y))
            else:
                found.append(place)
    return found


def _is_true(steps: Steps, place: int) -> bool:
    """A constant, as the one that `and_masks` begins with."""
    operation, x, y, _ = steps[place]
    if operation == Op.NOT_EQUAL:
        return steps[x][0] == steps[y][0] == Op.INTEGER and x != y
    return operation == Op.INTEGER and x == 1


def _plus(x: _Sum, sign: int, y: _Sum) -> _Sum:
    return {place: x.get(place, 0) + sign * y.get(place, 0) for place in [*x, *y]}


def _sums(steps: Steps) -> list[_Sum]:
    sums: list[_Sum] = []
    for place, (operation, x, y, _) in enumerate(steps):
        if operation == Op.INTEGER and abs(x) < _WIDEST:
            sums.append({_ONE: x})
        elif operation in (Op.ADD, Op.SUBTRACT):
            sums.append(_plus(sums[x], 1 if operation == Op.ADD else -1, sums[y]))
        else:
            sums.append({place: 1})
    return sums


def _token(steps: Steps, place: int) -> tuple[int, int]:
    """(QUERY or KEY, n) for `tables[n][b, i or j]`, and otherwise (place, -1)."""
    operation, index, table, _ = steps[place]
    if operation == Op.LOAD_INTEGER and index >= 0:
        _, token, _, outer = steps[index]
        if token in (QUERY, KEY) and outer >= 0 and steps[outer] == (Op.INDEX, BATCH, 0, -1):
            return token, table
    return place, -1


def _excesses(steps: Steps, sums: Sequence[_Sum], place: int) -> list[_Sum]:
    """A comparison as sums that must all be 0 or less."""
    operation, x, y, _ = steps[place]
    bound = _plus(sums[y], -1, {_ONE: int(operation == Op.LESS)})
    if steps[x][0] == Op.ABS:
        return [_plus(_plus({}, sign, sums[steps[x][1]]), -1, bound) for sign in (1, -1)]
    return [_plus(sums[x], -1, bound)]


def _read(steps: Steps) -> tuple[bool, Window | None, int, int] | None:
    """The fields of a rule, with the number of each table or -1."""
    sums, segments = _sums(steps), -1
    lefts: list[int] = []
    rights: list[int] = []
    compared = set()
    for place in _conditions(steps):
        operation, x, y, _ = steps[place]
        if operation == Op.EQUAL and segments < 0:
            (one, table), (other, other_table) = _token(steps, x), _token(steps, y)
            if table < 0 or table != other_table or one == other:
                return None
            segments = table
        elif operation in (Op.LESS, Op.LESS_EQUAL):
            for excess in _excesses(steps, sums, place):
                room = -excess.pop(_ONE)
                terms = {_token(steps, at): factor for at, factor in excess.items() if factor != 0}
                table = max([table for _, table in terms] + [-1])
                query, key = (QUERY, table), (KEY, table)
                if room < 0:
                    return None
                if terms == {query: 1, key: -1}:
                    lefts.append(room)
                elif terms == {key: 1, query: -1}:
                    rights.append(room)
                elif terms != {query: -1}:  # Which transformers writes for "every key".
                    return None
                compared.add(table)
        elif not _is_true(steps, place):
            return None
    if len(compared) > 1:
        return None
    left, right = (min(rooms) if rooms else None for rooms in (lefts, rights))
    window = (left, right or None) if left is not None or right else None
    return right == 0, window, segments, max([*compared, -1])


# Generation asks for the same mask at each token.
_read_again = functools.lru_cache(maxsize=64)(_read)


def find_rule(steps: Steps, tables: Sequence[Tensor]) -> Rule | None:
    """None if the function is more than a rule can say."""
    found = _read(steps) if torch.compiler.is_compiling() else _read_again(steps)
    if found is None:
        return None
    causal, window, *numbers = found
    return Rule(causal, window, *[None if x < 0 else tables[x] for x in numbers])
