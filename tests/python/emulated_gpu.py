"""A pytest plugin that runs the attention of PyTorch's CPU tensors on a GPU of the emulator."""

import ctypes
import functools
from pathlib import Path

import pytest

from trueattn import _native
from trueattn._operands import COTANGENTS
from trueattn._selftest.arrays import Array
from trueattn._selftest.devices import Gpu
from trueattn.torch import _shortcut

STAND_IN = Path(_native.library_path()).parent / "tests/emulator/libtrueattn_stand_in.so"
ALIGNMENT = 16

# The tensors that a pass writes, from its arguments after the inputs and the scalars.
WRITTEN = {
    "attention_forward": lambda outputs: outputs,
    "attention_backward": lambda outputs, gradients, directions: gradients[len(COTANGENTS) :],
    "attention_tangent": lambda outputs, directions, results: results,
}


def span_bytes(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize if x.numel() else 0


def run_on_gpu(index, run, written_by, inputs, scalars, *others):
    """Each tensor keeps its strides and alignment, in an allocation that ends where it does."""
    _native.attention_check(inputs, scalars)
    *groups, _ = others
    written = {id(x) for x in written_by(*groups)}
    results = []

    def place(x):
        if isinstance(x, tuple):
            return tuple(map(place, x))
        if x is None:
            return None
        _native.check_storage("a tensor", x)
        lead, size = x.data_ptr() % ALIGNMENT, span_bytes(x)
        if id(x) in written or size == 0:
            memory = gpu.empty("bool", (max(lead + size, 1),))
        else:
            data = bytes(lead) + ctypes.string_at(x.data_ptr(), size)
            memory = gpu.put(Array("bool", (len(data),), data))
        memory = memory._replace(shape=(size,), address=memory.address + lead)
        if id(x) in written and size > 0:
            results.append((x, memory))
        dtype = str(x.dtype).removeprefix("torch.")
        return memory._replace(dtype=dtype, shape=tuple(x.shape), strides=x.stride())

    with Gpu(index) as gpu:
        run(place(inputs), scalars, *map(place, groups), gpu.context)
        for x, memory in results:
            ctypes.memmove(x.data_ptr(), gpu.get(memory).data, span_bytes(x))


def pytest_addoption(parser):
    parser.addoption("--emulated-gpu", type=int, default=3, help="its device id; 3 is an sm_90")


@pytest.fixture(autouse=True)
def on_an_emulated_gpu(request, monkeypatch):
    if not STAND_IN.exists():
        pytest.skip("the emulator is not built")
    if {"on_ranks", "on_four_ranks", "on_gpu_ranks"} & {*request.fixturenames}:
        pytest.skip("the ranks are other processes")
    for name in ("TRUEATTN_CUDA_DRIVER", "TRUEATTN_NVRTC"):
        monkeypatch.setenv(name, str(STAND_IN))
    monkeypatch.setenv("TRUEATTN_CACHE_DIR", "/dev/null")
    for name in ("attend", "differentiate"):
        monkeypatch.setattr(_shortcut, name, lambda *_: None)
    for name, written_by in WRITTEN.items():
        index, run = request.config.option.emulated_gpu, getattr(_native, name)
        monkeypatch.setattr(_native, name, functools.partial(run_on_gpu, index, run, written_by))
    before = _native.call_counts()["cpu/attention"]
    yield
    assert _native.call_counts()["cpu/attention"] == before, "a call ran on the CPU"
