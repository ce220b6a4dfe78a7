"""Runs checks on one GPU, in a process that `supervisor` can end if a kernel hangs.

python -m trueattn._selftest.worker GPU CHECK...
"""

import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import trueattn
from trueattn._selftest.arrays import Mismatch, expect_close
from trueattn._selftest.checks import CHECKS, Check
from trueattn._selftest.devices import Cpu, Gpu, Preparer

# How its lines to the supervisor start. A verdict goes on with JSON: null, or what is wrong.
VERDICT, GPU_IS_IDLE = "verdict: ", "the GPU is idle"


def _prepare(check: Check, index: int) -> None:
    with contextlib.suppress(RuntimeError):  # The check meets the same error, and reports it.
        check.results_on(Preparer(index))


def _run(check: Check, gpu: Gpu) -> None:
    before = trueattn.call_counts()
    first, second = check.results_on(gpu), check.results_on(gpu)
    print(GPU_IS_IDLE, flush=True)
    families = list(trueattn.call_counts() - before)
    if families != [f"cuda/{check.family}"]:
        raise Mismatch(f"it ran on {' and '.join(families)}")
    for name, expected in check.results_on(Cpu()).items():
        expect_close(name, first[name], expected, check.dtype)
        if first[name] != second[name]:
            raise Mismatch(f"{name} has other bits in a second run")


def _report(failure: str | None) -> None:
    print(VERDICT + json.dumps(failure), flush=True)


def main(index: int, checks: list[Check]) -> None:
    # Nearly all of the time goes into compiling, which every core can share.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda check: _prepare(check, index), checks))
    try:
        gpu = Gpu(index)
        for check in checks:
            try:
                _run(check, gpu)
                _report(None)
            except Mismatch as mismatch:
                _report(str(mismatch))
    except (RuntimeError, MemoryError) as error:
        # A kernel's fault spoils the context, so the other checks need a new process.
        _report(str(error))


if __name__ == "__main__":
    main(int(sys.argv[1]), [CHECKS[name] for name in sys.argv[2:]])
