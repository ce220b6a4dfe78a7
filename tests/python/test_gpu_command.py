"""scripts/test-gpu, with a stand-in for the GPU and for the programs that it runs."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "test-gpu"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the script's steps, and returns its status and its report."""
    main = runpy.run_path(str(SCRIPT))["main"]
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def program(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    def run(*options, gpu="sm_80", cmake="", ctest=""):
        program("cmake", cmake)
        program("ctest", ctest)
        python = f'[ "$1" = -c ] && echo "A GPU ({gpu})" || echo "forced=$TRUEATTN_CUDA_PORTABLE"'
        monkeypatch.setitem(main.__globals__, "PYTHON", program("python", python))
        monkeypatch.setattr(sys, "argv", ["test-gpu", "--report", str(tmp_path), *options])
        return main(), (tmp_path / "report.md").read_text()

    monkeypatch.delenv("TRUEATTN_CUDA_PORTABLE", raising=False)
    return run


def steps_in(report):
    rows = [line.split(" | ") for line in report.splitlines() if line.startswith("| [")]
    return {row[0][3:].partition("]")[0]: row[1] for row in rows}


def test_without_a_gpu_it_skips_and_says_why(tmp_path):
    result = subprocess.run(
        [sys.executable, SCRIPT, "--steps", "python", "bench", "--report", tmp_path],
        env=os.environ | {"TRUEATTN_CUDA_DRIVER": "/nowhere/libcuda.so.1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 77
    for text in (result.stdout, (tmp_path / "report.md").read_text()):
        assert "skipped: the NVIDIA driver was not found" in text


def test_hopper_also_runs_the_portable_kernels(command, tmp_path):
    status, report = command("--conformance", str(tmp_path), gpu="sm_90")
    twice = [name + end for name in ("python", "conformance", "bench") for end in ("", "-portable")]
    assert status == 0
    assert steps_in(report) == dict.fromkeys(
        ["configure", "build", "cpp", "example", *twice], "passed"
    )
    assert (tmp_path / "python.log").read_text() == "forced=\n"
    assert (tmp_path / "python-portable.log").read_text() == "forced=1\n"


def test_a_failure_is_reported_and_later_steps_still_run(command):
    status, report = command("--steps", "cpp", "python", ctest="echo wrong bits; exit 8")
    assert (status, steps_in(report)) == (1, {"cpp": "FAILED", "python": "passed"})
    assert "wrong bits" in report


def test_nothing_runs_after_a_failed_build(command):
    status, report = command(cmake="exit 1")
    assert (status, steps_in(report)) == (1, {"configure": "FAILED"})


def test_a_step_that_hangs_is_ended(command):
    status, report = command("--timeout", "0.2", cmake="sleep 600")
    assert (status, steps_in(report)) == (1, {"configure": "TIMED OUT"})
