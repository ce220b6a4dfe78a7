"""What the benchmark runs on, and how fast that multiplies and reads."""

import ctypes
import functools
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import torch

from bench import measure
from trueattn import _native

DLPACK_CPU = 1
PEAK_TRIALS = 4
LOOP_ROUNDS = 20_000_000
MATRIX_SIZE = 8192
READ_BYTES = 2**29

_best_peaks: dict[tuple[str, int], float] = {}


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.processor() or platform.machine()


def describe(device: str) -> dict[str, str]:
    capability = torch.backends.cpu.get_cpu_capability()
    setting = {
        "processor": f"{_processor()}, {capability}, {torch.get_num_threads()} threads",
        "trueattn's CPU kernels": _native.describe_device(DLPACK_CPU, 0),
    }
    if device == "cuda":
        major, minor = torch.cuda.get_device_capability()
        setting["gpu"] = f"{torch.cuda.get_device_name()}, sm_{major}{minor}"
    if device == "tpu":
        import jax

        setting["JAX's device"] = jax.devices()[0].device_kind
    versions = []
    for package in ("trueattn", "torch", "jax", "transformers"):
        try:
            versions.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            continue
    return {**setting, "versions": ", ".join(versions)}


@functools.cache
def _native_loops() -> ctypes.CDLL | None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    # GCC's tuning for some AMD chips would split the fused multiply-adds that are being timed.
    flags = ["-O3", native, "-mtune=generic", "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "peak.so"
        source = Path(__file__).with_name("peak.c")
        try:
            subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"The peak is not measured, for want of a C compiler: {error}", file=sys.stderr)
            return None
        return ctypes.CDLL(str(library))


def has_bfloat16_dot_products() -> bool:
    return hasattr(_native_loops(), "bfloat16_loop")


def _cpu_peak(loop_name: str, threads: int) -> float | None:
    loop = getattr(_native_loops(), loop_name, None)
    if loop is None:
        return None
    loop.argtypes, loop.restype = [ctypes.c_int64], ctypes.c_double
    allowed = sorted(os.sched_getaffinity(0))

    def run_on(cpus: list[int]) -> float:
        os.sched_setaffinity(0, cpus)  # Of the pool's thread alone.
        return float(loop(LOOP_ROUNDS))

    # Left free, the threads may share one CPU; pinned, they may land on one core's siblings.
    placements = ([allowed] * threads, [[allowed[n % len(allowed)]] for n in range(threads)])
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for trial in range(PEAK_TRIALS):
            start = time.perf_counter()
            operations = sum(pool.map(run_on, placements[trial % 2]))
            rates.append(operations / (time.perf_counter() - start))
    return max(rates)


@functools.cache
def _cuda_peak(dtype: torch.dtype) -> float:
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=dtype, device="cuda")
    times = [
        measure.seconds_per_call(lambda: matrix @ matrix.T, "cuda", 4) for _ in range(PEAK_TRIALS)
    ]
    return 2 * MATRIX_SIZE**3 / min(times)


def peak_flops(device: str, dtype: torch.dtype) -> float | None:
    """FLOP/s of a bare multiply-add loop on the CPU, and of a large matrix product on a GPU."""
    if device == "cuda":
        return _cuda_peak(dtype)
    uses_dots = dtype == torch.bfloat16 and has_bfloat16_dot_products()
    key = "bfloat16_loop" if uses_dots else "float32_loop", torch.get_num_threads()
    # A virtual machine may lose half a core for seconds, so every call looks again.
    if (rate := _cpu_peak(*key)) is not None:
        _best_peaks[key] = max(rate, _best_peaks.get(key, 0))
    return _best_peaks.get(key)


def read_bandwidth(device: str) -> float:
    """Bytes a second of a plain sum over far more memory than any cache holds."""
    numbers = torch.ones(READ_BYTES // 4, device=device)
    times = [measure.seconds_per_call(numbers.sum, device) for _ in range(PEAK_TRIALS)]
    return READ_BYTES / min(times)
