"""What runs, the most telling first.

A stage yields lists of steps that run side by side, and is sent their outcomes.
"""

import json
import shutil
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_run import ROOT
from gpu_run.steps import CORES, Outcome, Step

PYTHON = sys.executable
EMULATED_HOPPER = "3"
INSTRUCTION_TESTS = ("ptx_test", "hopper_ptx_test")

Stage = Generator[list[Step], list[Outcome], None]


@dataclass(frozen=True)
class Setup:
    build: Path
    report: Path
    conformance: Path | None
    rehearsal: bool  # On the CPU and the emulator.
    is_hopper: bool = False

    @property
    def device(self) -> list[str]:
        return ["--device", "cpu" if self.rehearsal else "cuda"]

    def for_each_family(self, step: Step) -> list[Step]:
        return [step, step.on_portable_kernels()] if self.is_hopper else [step]

    def program(self, name: str) -> list[str | Path]:
        return [self.build / "gpu-tests" / name, *([] if self.rehearsal else ["--on-gpu"])]

    def self_test(self, name: str, *options: str) -> Step:
        if not self.rehearsal:
            return Step(name, [PYTHON, "-m", "trueattn", *options])
        stand_in = str(self.build / "tests/emulator/libtrueattn_stand_in.so")
        return Step(
            name,
            [PYTHON, "-m", "trueattn", *options, "--gpu", EMULATED_HOPPER, "--timeout", "600"],
            {
                "TRUEATTN_CUDA_DRIVER": stand_in,
                "TRUEATTN_NVRTC": stand_in,
                "TRUEATTN_CACHE_DIR": "/dev/null",
            },
        )


def _pytest(name: str, *arguments: str | Path, share: float) -> Step:
    options = ["-q", "-ra", "--tb=short", "-p", "no:cacheprovider", "-p", "gpu_run.pytest_guard"]
    workers = ["--numprocesses", str(min(CORES, 16)), "--max-worker-restart", "200"]
    # Each worker has a core, so a team of threads in each would only get in the others' way.
    return Step(
        name,
        [PYTHON, "-m", "pytest", *options, *workers, *arguments],
        {"OMP_NUM_THREADS": "2"},
        share,
    )


def build(setup: Setup) -> Stage:
    options = ["-DTRUEATTN_BUILD_TESTS=ON", "-DTRUEATTN_BUILD_PYTHON=ON"]
    words = ["cmake", "-B", setup.build, *options, f"-DPython_EXECUTABLE={PYTHON}"]
    (configured,) = yield [Step("configure", words)]
    if configured.is_good:
        yield [Step("build", ["cmake", "--build", setup.build, "--parallel", str(CORES)])]


def self_test(setup: Setup) -> Stage:
    yield [setup.self_test("self-test")]


def instructions(setup: Setup) -> Stage:
    yield [Step(name, setup.program(name), share=0.4) for name in INSTRUCTION_TESTS]
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    reason = None if sanitizer else "compute-sanitizer is not installed"
    steps = []
    for tool in ("memcheck", "synccheck", "racecheck"):
        checked = setup.self_test(tool, "--gpu", "0", "--only", "bfloat16", "--timeout", "120")
        words = [
            str(sanitizer),
            "--tool",
            tool,
            "--target-processes",
            "all",
            "--error-exitcode",
            "1",
        ]
        steps.append(replace(checked, words=[*words, *checked.words], skip_reason=reason))
    yield steps


def conformance(setup: Setup) -> Stage:
    step = _pytest("conformance", setup.conformance or "", *setup.device, share=0.65)
    if not setup.conformance:
        step = replace(step, skip_reason="no suite was given; see --conformance")
    for each in setup.for_each_family(step):
        yield [each]


def _bench(setup: Setup, name: str, *arguments: str, share: float) -> Step:
    folder = setup.report / name
    shutil.rmtree(folder, ignore_errors=True)
    words = [PYTHON, "-m", "bench", *arguments, *setup.device, "--report", folder]
    return Step(name, words, share=share, figures=folder)


def bench(setup: Setup) -> Stage:
    """Every core first compiles one workload's kernels, ours and the peers'. Those that fail or
    hang there stay out of the timed run, which has the GPU to itself."""
    listed = json.loads((ROOT / "bench/workloads.json").read_text())[setup.device[1]]
    names = [workload["name"] for workload in listed]
    once = [*setup.device, "--rounds", "1", "--time-only"]
    # Without this, each process would start a compiler for every core.
    alone = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    outcomes = yield [
        Step(f"warm-up-{name}", [PYTHON, "-m", "bench", name, *once], alone, share=0.4)
        for name in names
    ]
    if sound := [name for name, outcome in zip(names, outcomes, strict=True) if outcome.is_good]:
        yield [_bench(setup, "bench", *sound, share=1)]


def example(setup: Setup) -> Stage:
    words = [PYTHON, "examples/finetune_t5.py", "--random-weights", "--steps", "20", *setup.device]
    yield setup.for_each_family(Step("example", words))


def cpp(setup: Setup) -> Stage:
    names = sorted(
        {path.name for path in setup.build.glob("gpu-tests/*_test")} - {*INSTRUCTION_TESTS}
    )
    if not names:
        yield [Step("cpp", setup.program("runtime_test"))]  # Fails, and says what is missing.
    shards = max(1, CORES // max(len(names), 1))
    yield [
        Step(
            f"{name}-{shard + 1}",
            setup.program(name),
            {"GTEST_TOTAL_SHARDS": str(shards), "GTEST_SHARD_INDEX": str(shard)},
        )
        for shard in range(shards)
        for name in names
    ]


def python(setup: Setup) -> Stage:
    # A test that takes a device has "cpu" in the name of its other half.
    chosen = ["-k", "cpu"] if setup.rehearsal else ["-m", "gpu"]
    downloads = "--ignore=tests/python/test_compat_transformers_pretrained.py"
    for step in setup.for_each_family(_pytest("python", *chosen, downloads, share=0.7)):
        yield [step]


def julia(setup: Setup) -> Stage:
    words = [
        "julia",
        "--startup-file=no",
        "--threads=2",
        "--project=julia",
        "julia/test/runtests.jl",
        "cuda",
    ]
    library = {"TRUEATTN_LIBRARY": str(setup.build / "libtrueattn.so.0")}
    reason = None if shutil.which("julia") else "Julia is not on the PATH"
    yield [Step("julia", words, library, skip_reason=reason)]


def more_bench(setup: Setup) -> Stage:
    for command in ("host", "memory", "layers", "models"):
        yield [_bench(setup, f"bench-{command}", command, share=0.3)]
    if setup.is_hopper:
        peers = ["--peers", "cudnn", "flash2", "--time-only"]
        step = _bench(setup, "bench-portable", *peers, share=1)
        yield [replace(step.on_portable_kernels(), name=step.name)]


STAGES: dict[str, Callable[[Setup], Stage]] = {
    "build": build,
    "self-test": self_test,
    "instructions": instructions,
    "conformance": conformance,
    "bench": bench,
    "example": example,
    "cpp": cpp,
    "python": python,
    "julia": julia,
    "more-bench": more_bench,
}
