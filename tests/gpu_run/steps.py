"""A step is one process. Whatever it does, it ends in an outcome."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpu_run import ROOT

CORES = len(os.sched_getaffinity(0))
SKIP_STATUS = 77
PASSED, SKIPPED, FAILED, TIMED_OUT, NOT_RUN = "passed", "skipped", "FAILED", "TIMED OUT", "NOT RUN"
_TAIL_LINES = {PASSED: 3, SKIPPED: 3}
_FAILURE_LINES = 60


@dataclass(frozen=True)
class Step:
    name: str
    words: Sequence[str | Path]
    variables: dict[str, str] = field(default_factory=dict)
    share: float = 1.0  # The most of its stage's time that it may take.
    skip_reason: str | None = None
    figures: Path | None = None  # A folder in which it leaves report.md and report.json.

    def __str__(self) -> str:
        settings = [f"{name}={value}" for name, value in self.variables.items()]
        return shlex.join([*settings, *map(str, self.words)])

    def on_portable_kernels(self) -> "Step":
        variables = self.variables | {"TRUEATTN_CUDA_PORTABLE": "1"}
        return replace(self, name=f"{self.name}-portable", variables=variables)


@dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: str
    seconds: float = 0.0
    output: str = ""

    @property
    def is_good(self) -> bool:
        return self.verdict in (PASSED, SKIPPED)

    @property
    def tail(self) -> list[str]:
        return self.output.strip().splitlines()[-_TAIL_LINES.get(self.verdict, _FAILURE_LINES) :]


@dataclass(frozen=True)
class Runner:
    """Runs one stage's steps, within its seconds."""

    logs: Path
    variables: dict[str, str]
    seconds: float
    start: float = field(default_factory=time.monotonic)

    def run_together(self, steps: Sequence[Step]) -> Iterator[Outcome]:
        with ThreadPoolExecutor(CORES) as pool:
            yield from pool.map(self.run, steps)

    def run(self, step: Step) -> Outcome:
        start = time.monotonic()
        limit = min(step.share * self.seconds, self.start + self.seconds - start)
        if step.skip_reason:
            return Outcome(step, SKIPPED, output=step.skip_reason)
        if limit <= 0:
            return Outcome(step, NOT_RUN, output="The stage had no time left; see --timeout.")
        path = self.logs / f"{step.name}.log"
        with path.open("w") as log:
            verdict = self._wait_for(step, log.fileno(), limit)
        return Outcome(step, verdict, time.monotonic() - start, path.read_text(errors="replace"))

    def _wait_for(self, step: Step, log: int, limit: float) -> str:
        try:
            process = subprocess.Popen(
                step.words,
                cwd=ROOT,
                env=os.environ | self.variables | step.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        except OSError as error:
            os.write(log, f"{error}\n".encode())
            return FAILED
        _running.add(process.pid)
        try:
            return {0: PASSED, SKIP_STATUS: SKIPPED}.get(process.wait(limit), FAILED)
        except subprocess.TimeoutExpired:
            return TIMED_OUT
        finally:
            # A child whose kernel hangs would keep the GPU from the later steps.
            _end_group(process.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)


_running: set[int] = set()


def _end_group(leader: int) -> None:
    _running.discard(leader)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def end_all_and_exit(number: int, _frame: object) -> None:
    """A signal handler. Steps have process groups of their own, which no Ctrl-C reaches."""
    for leader in list(_running):
        _end_group(leader)
    os._exit(128 + number)
