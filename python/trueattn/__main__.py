"""`python -m trueattn`: prints the version and the back ends, and checks a small problem on each.

It needs no framework.
"""

import contextlib
import ctypes
import itertools
import math
import sys
from array import array
from collections.abc import Iterator

from trueattn import _native
from trueattn._arguments import CPU, CUDA, Inputs, Layout, read_scalars

_LENGTH, _SIZE = 37, 16
_TOLERANCE = 1e-5


class _HostMemory:
    device = (CPU, 0)

    def __init__(self) -> None:
        self._buffers: list[ctypes.Array[ctypes.c_char]] = []

    def store(self, data: bytes) -> int:
        self._buffers.append(ctypes.create_string_buffer(data))
        return ctypes.addressof(self._buffers[-1])

    def load(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)


class _GpuMemory:
    """Memory of a GPU's primary context, which `cleanup` frees."""

    def __init__(self, index: int, cleanup: contextlib.ExitStack) -> None:
        self.device = (CUDA, index)
        self._driver, self._cleanup = ctypes.CDLL("libcuda.so.1"), cleanup
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuDeviceGet", ctypes.byref(handle), index)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        cleanup.callback(self._driver.cuDevicePrimaryCtxRelease_v2, handle)
        self._call("cuCtxPushCurrent_v2", context)
        cleanup.callback(self._driver.cuCtxPopCurrent_v2, ctypes.byref(ctypes.c_void_p()))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    def store(self, data: bytes) -> int:
        address, size = ctypes.c_uint64(), ctypes.c_size_t(len(data))
        self._call("cuMemAlloc_v2", ctypes.byref(address), size)
        self._cleanup.callback(self._driver.cuMemFree_v2, address)
        self._call("cuMemcpyHtoD_v2", address, data, size)
        return address.value

    def load(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoH_v2", data, ctypes.c_uint64(address), ctypes.c_size_t(size))
        return data.raw


def _expected(q: list[float], k: list[float], v: list[float]) -> Iterator[float]:
    rows = [slice(start, start + _SIZE) for start in range(0, len(q), _SIZE)]
    for query, row in enumerate(rows):
        scores = [sum(map(float.__mul__, q[row], k[key])) for key in rows[: query + 1]]
        weights = [math.exp(score / math.sqrt(_SIZE)) for score in scores]
        for column in range(_SIZE):
            yield sum(map(float.__mul__, weights, v[column::_SIZE])) / sum(weights)


def _check(memory: _HostMemory | _GpuMemory) -> None:
    """Runs causal attention on one head, and raises unless the plain formula agrees."""

    def place(values: list[float]) -> Layout:
        address = memory.store(array("f", values).tobytes())
        return Layout("float32", (_LENGTH, 1, _SIZE), None, memory.device, address)

    def allocate(size: int) -> Layout:
        return Layout("uint8", (size,), None, memory.device, memory.store(bytes(size)))

    count = _LENGTH * _SIZE
    q, k, v = ([math.sin(rate * at) for at in range(count)] for rate in (0.7, 1.3, 2.9))
    out = place([math.nan] * count)
    inputs, causal = (
        Inputs(place(q), place(k), place(v)),
        read_scalars(True, None, None, None, None, 0.0),
    )
    _native.attention_forward(inputs, causal, (out, None, None, None), (0, 0, allocate))
    results = array("f", memory.load(out.address, 4 * count))
    for result, exact in zip(results, _expected(q, k, v), strict=True):
        if not abs(result - exact) <= _TOLERANCE:
            raise RuntimeError(f"got {result}; expected {exact}")


def _report(name: str, description: str, gpu: int | None) -> bool:
    print(f"{name}: {description}")
    try:
        with contextlib.ExitStack() as cleanup:
            _check(_HostMemory() if gpu is None else _GpuMemory(gpu, cleanup))
    except (RuntimeError, MemoryError, OSError) as error:
        print(f"  check FAILED: {error}")
        return False
    print("  check passed")
    return True


def main() -> int:
    print(f"trueattn {_native.version()}")
    print(f"instruction sets: {', '.join(_native.cpu_instruction_sets())}")
    passed = _report("cpu", _native.describe_device(CPU, 0), None)
    for index in itertools.count():
        try:
            description = _native.describe_device(CUDA, index)
        except (RuntimeError, ValueError) as error:
            if index == 0:
                print(f"cuda: unavailable: {error}")
            break
        passed &= _report(f"cuda:{index}", description, index)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
