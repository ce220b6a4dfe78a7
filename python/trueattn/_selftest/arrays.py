"""Row-major arrays as bytes, and their comparison."""

import functools
import math
import operator
import random
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

_CODES = {"bool": "?", "int32": "i", "float16": "e", "float32": "f"}
_ITEM_BYTES = {"bool": 1, "bfloat16": 2, "float16": 2, "int32": 4, "float32": 4}
# A prime, so that the rows of an array that wraps around still differ.
_POOL_LENGTH = 65521

# How far two back ends may differ, as a share of an array's scale. In 16 bits each rounds its
# weights and its results; in float32 the order of the sums decides.
_TOLERANCE = {"bfloat16": 3 * 2.0**-8, "float16": 3 * 2.0**-11, "float32": 2.0**-17}


class Mismatch(Exception):
    """A result is wrong, though its call succeeded."""


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    def values(self) -> Sequence[float]:
        count = math.prod(self.shape)
        if self.dtype != "bfloat16":
            return struct.unpack(f"<{count}{_CODES[self.dtype]}", self.data)
        wide = bytearray(4 * count)
        wide[2::4], wide[3::4] = self.data[0::2], self.data[1::2]
        return struct.unpack(f"<{count}f", wide)


def byte_count(dtype: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * _ITEM_BYTES[dtype]


def array_of(dtype: str, shape: tuple[int, ...], values: Sequence[float]) -> Array:
    if dtype != "bfloat16":
        return Array(dtype, shape, struct.pack(f"<{len(values)}{_CODES[dtype]}", *values))
    wide, narrow = struct.pack(f"<{len(values)}f", *values), bytearray(2 * len(values))
    narrow[0::2], narrow[1::2] = wide[2::4], wide[3::4]
    return Array(dtype, shape, bytes(narrow))


@functools.cache
def _pool(dtype: str) -> bytes:
    draw = random.Random(0)
    values = [draw.gauss() for _ in range(_POOL_LENGTH)]
    if dtype == "bool":
        values = [value > -1 for value in values]
    return array_of(dtype, (_POOL_LENGTH,), values).data


def random_array(name: str, dtype: str, shape: tuple[int, ...]) -> Array:
    """Normal values, or mostly true ones, which follow from the name."""
    pool, size = _pool(dtype), byte_count(dtype, shape)
    start = zlib.crc32(name.encode()) % _POOL_LENGTH * _ITEM_BYTES[dtype]
    return Array(dtype, shape, (pool * (size // len(pool) + 2))[start : start + size])


def expect_close(name: str, result: Array, expected: Array, dtype: str) -> None:
    """Bounds the largest error, which shows a stray element, and the norm, which shows a drift."""
    got, wanted = result.values(), expected.values()
    if -math.inf in wanted:  # The LSE of a row that sees no key.
        got, wanted = ([-1.0 if x == -math.inf else x for x in side] for side in (got, wanted))
    tolerance = _TOLERANCE[dtype]
    limit = tolerance * max(map(abs, wanted))
    errors = list(map(abs, map(operator.sub, got, wanted)))
    norm = math.hypot(*errors)
    if math.isnan(norm) or max(errors) > limit:
        at = next(at for at, error in enumerate(errors) if not error <= limit)
        raise Mismatch(
            f"got {got[at]:.6g} at {_index(at, result.shape)} of {name}; expected {wanted[at]:.6g}"
        )
    scale = math.hypot(*wanted)
    if norm > tolerance * scale:
        raise Mismatch(f"{name} is off by {norm / scale:.2g}; expected at most {tolerance:.2g}")


def _index(flat: int, shape: Sequence[int]) -> list[int]:
    return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
