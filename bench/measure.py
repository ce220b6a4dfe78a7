"""Measurements of any call: time, peak memory, and whether its bits repeat."""

import ctypes
import gc
import math
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

MIB = 2**20
TURN_SECONDS = 0.05

Call = Callable[[], object]
Setting = Callable[[], AbstractContextManager[Any]]


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def seconds_per_call(call: Call, device: str, repeats: int = 1) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def interleaved_times(
    calls: Mapping[str, Call],
    device: str,
    rounds: int,
    settings: Mapping[str, Setting] | None = None,
    warm_up: bool = True,
) -> dict[str, float]:
    """The median seconds of each call. They take turns, so that noise hits all of them alike.

    A call that needs a context, such as a choice of back end, has it in `settings`: entering it
    is not timed. With `warm_up`, unrecorded turns come first and find how often a short call must
    repeat to fill a turn.
    """

    def turn(name: str, repeats: int) -> float:
        with (settings or {}).get(name, nullcontext)():
            return seconds_per_call(calls[name], device, repeats)

    def repeats_per_turn(name: str) -> int:
        first = turn(name, 1)
        # Only a long call is spared a second look: a short one's first time is mostly set-up.
        return math.ceil(TURN_SECONDS / turn(name, 1)) if first < 4 * TURN_SECONDS else 1

    repeats = {name: repeats_per_turn(name) if warm_up else 1 for name in calls}
    times: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    for _ in range(rounds):
        for name in order:
            times[name].append(turn(name, repeats[name]))
        order = order[1:] + order[:1]
    return {name: statistics.median(samples) for name, samples in times.items()}


def _process_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if not found:
        raise OSError(f"/proc/self/status has no {field}")
    return 1024 * int(found[1])


def peak_memory(call: Call, device: str) -> int | None:
    """The most bytes that a call holds beyond what was held before, its results included.

    On the CPU this is the resident set, which sees every allocator; None where the system cannot
    reset its high-water mark.
    """
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    try:
        # Freed memory that malloc kept would be reused without showing.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _process_bytes("VmRSS")
    except (AttributeError, OSError):
        return None
    results = call()
    peak = _process_bytes("VmHWM")
    del results
    return max(peak - before, 0)


def mebibytes(size: float | None) -> float | None:
    return None if size is None else size / MIB


def bits_repeat(call: Callable[[], Iterable[torch.Tensor]], runs: int = 3) -> bool:
    """Whether several runs from one seed return the same bits."""

    def bits() -> list[torch.Tensor]:
        torch.manual_seed(0)
        return [x.detach().flatten().contiguous().view(torch.uint8) for x in call()]

    first = bits()
    return all(all(map(torch.equal, first, bits())) for _ in range(runs - 1))
