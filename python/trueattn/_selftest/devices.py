"""Memory and a context for calls into `_native`, on the CPU or on one GPU."""

import abc
import contextlib
import ctypes
import os
from collections.abc import Callable
from typing import Self

from trueattn._arguments import CPU, CUDA, PREPARE_ONLY, Layout
from trueattn._selftest.arrays import Array, byte_count

# NaN in every float type, so that an element that was never written fails its comparison.
_POISON = b"\xff"


class Device(abc.ABC):
    """Its arrays live until its `with` block ends."""

    place: tuple[int, int]
    flags = 0

    def __enter__(self) -> Self:
        self._cleanup = contextlib.ExitStack()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def context(self) -> tuple[int, int, Callable[[int], Layout], int]:
        return (0, 0, lambda size: self.empty("bool", (size,)), self.flags)

    def put(self, array: Array) -> Layout:
        return Layout(array.dtype, array.shape, None, self.place, self._store(array.data))

    def empty(self, dtype: str, shape: tuple[int, ...]) -> Layout:
        return self.put(Array(dtype, shape, _POISON * byte_count(dtype, shape)))

    def get(self, layout: Layout) -> Array:
        data = self._load(layout.address, byte_count(layout.dtype, layout.shape))
        return Array(layout.dtype, tuple(layout.shape), data)

    @abc.abstractmethod
    def _store(self, data: bytes) -> int: ...

    @abc.abstractmethod
    def _load(self, address: int, size: int) -> bytes: ...


class Cpu(Device):
    place = (CPU, 0)

    def _store(self, data: bytes) -> int:
        buffer = ctypes.create_string_buffer(data)
        self._cleanup.callback(lambda: buffer)
        return ctypes.addressof(buffer)

    def _load(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)


class Preparer(Device):
    """Calls on it only compile and load a GPU's kernels, so its arrays have no memory."""

    flags = PREPARE_ONLY

    def __init__(self, index: int) -> None:
        self.place = (CUDA, index)

    def _store(self, data: bytes) -> int:
        return 0

    def _load(self, address: int, size: int) -> bytes:
        return b""


class Gpu(Device):
    """Makes the GPU's primary context current on this thread, for good."""

    def __init__(self, index: int) -> None:
        self.place = (CUDA, index)
        self._driver = ctypes.CDLL(os.environ.get("TRUEATTN_CUDA_DRIVER") or "libcuda.so.1")
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(handle), index)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        self._call("cuCtxPushCurrent_v2", context)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = ctypes.c_char_p(b"an unknown error")
            self._driver.cuGetErrorName(status, ctypes.byref(name))
            raise RuntimeError(f"{function} failed with {(name.value or b'').decode()} ({status})")

    def _store(self, data: bytes) -> int:
        address, size = ctypes.c_uint64(), ctypes.c_size_t(len(data))
        self._call("cuMemAlloc_v2", ctypes.byref(address), size)
        self._cleanup.callback(self._driver.cuMemFree_v2, address)
        self._call("cuMemcpyHtoD_v2", address, data, size)
        return address.value

    def _load(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoH_v2", data, ctypes.c_uint64(address), ctypes.c_size_t(size))
        return data.raw
