"""Runs a GPU's checks in worker processes, and turns a hang or a crash into a failure."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence

from trueattn._selftest.checks import Check
from trueattn._selftest.worker import GPU_IS_IDLE, VERDICT

# How the library's log announces a kernel, whose name follows.
_LAUNCH = "trueattn: launching "
# Of silence while no kernel runs. On a busy machine a compile can take a minute.
_HOST_SECONDS = 300


def run_checks(
    gpu: int, checks: Sequence[Check], kernel_seconds: float
) -> Iterator[tuple[Check, str | None]]:
    """Yields each check with None if it passed, and else with what is wrong."""
    for portable in (False, True):
        pending = deque(check for check in checks if (check.family != "hopper") == portable)
        while pending:
            with _worker(gpu, pending, portable) as process:
                for failure in _verdicts(process, kernel_seconds):
                    yield pending.popleft(), failure
                    if not pending:
                        break


@contextlib.contextmanager
def _worker(gpu: int, checks: Sequence[Check], portable: bool) -> Iterator[subprocess.Popen[str]]:
    settings = {
        "TRUEATTN_CUDA_PORTABLE": str(int(portable)),
        # Each launch is announced and then waited for, so the last one named is the one at fault.
        "TRUEATTN_CUDA_LOG": "1",
        "CUDA_LAUNCH_BLOCKING": "1",
    }
    process = subprocess.Popen(
        [sys.executable, "-m", "trueattn._selftest.worker", str(gpu), *(x.name for x in checks)],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    try:
        yield process
    finally:
        process.kill()
        # A driver that cannot stop its kernel keeps the process, which must not keep the report.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)


def _verdicts(process: subprocess.Popen[str], kernel_seconds: float) -> Iterator[str | None]:
    """Yields at least one."""
    lines = _lines_of(process)
    kernel, last_words, has_spoken = None, "", False
    while True:
        seconds = kernel_seconds if kernel else _HOST_SECONDS
        try:
            line = lines.get(timeout=seconds)
        except queue.Empty:
            subject = f"the kernel {kernel}" if kernel else f'the step after "{last_words}"'
            yield f"{subject} hangs: it did not end within {seconds:g} s"
            return
        if line is None:
            if process.wait() != 0 or not has_spoken:
                yield f'the process ended with status {process.returncode} after "{last_words}"'
            return
        if line.startswith(VERDICT):
            yield json.loads(line.removeprefix(VERDICT))
            kernel, has_spoken = None, True
        elif line.startswith(_LAUNCH):
            kernel = line.removeprefix(_LAUNCH).split()[0]
        elif line == GPU_IS_IDLE:
            kernel = None
        last_words = line


def _lines_of(process: subprocess.Popen[str]) -> "queue.SimpleQueue[str | None]":
    """Its output, which ends with None."""
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def read() -> None:
        assert process.stdout is not None
        with process.stdout:
            for line in process.stdout:
                lines.put(line.rstrip())
        lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    return lines
