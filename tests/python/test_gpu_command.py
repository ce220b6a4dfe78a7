"""scripts/test-gpu, with stand-ins for the GPU and for the programs that it runs."""

import json
import os
import subprocess
import sys

import pytest

from gpu_run import ROOT, run, stages, steps


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the stages with shell scripts as programs. Returns the status and the verdicts."""
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.delenv("TRUEATTN_CUDA_PORTABLE", raising=False)
    monkeypatch.setattr(stages, "CORES", 2)

    def program(name, body):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    def start(*options, gpu="sm_80", cmake="", python="", ptx=""):
        program("cmake", cmake)
        program("julia", 'echo "$TRUEATTN_LIBRARY $*"')
        program("compute-sanitizer", "")
        for name in ("ptx_test", "hopper_ptx_test", "runtime_test"):
            program(f"gpu-tests/{name}", ptx if name == "ptx_test" else 'echo "$*"')
        probe = f'[ "$1" = -c ] && echo "A GPU ({gpu})" && exit'
        body = f'{probe}\necho "forced=$TRUEATTN_CUDA_PORTABLE $*"\n{python}'
        monkeypatch.setattr(stages, "PYTHON", program("python", body))
        folders = ["--report", str(tmp_path), "--build", str(tmp_path)]
        monkeypatch.setattr(sys, "argv", ["test-gpu", *folders, *options])
        status = run.main()
        records = json.loads((tmp_path / "report.json").read_text())["stages"].values()
        return status, {x["step"]: x["verdict"] for stage in records for x in stage}

    return start


def test_without_a_gpu_it_skips_and_says_why(tmp_path):
    result = subprocess.run(
        [
            sys.executable,
            ROOT / "scripts/test-gpu",
            "--steps",
            "python",
            "bench",
            "--report",
            tmp_path,
        ],
        env=os.environ | {"TRUEATTN_CUDA_DRIVER": "/nowhere/libcuda.so.1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 77
    for text in (result.stdout, (tmp_path / "report.md").read_text()):
        assert "skipped: the NVIDIA driver was not found" in text


def test_the_most_telling_come_first_and_hopper_also_runs_the_portable_kernels(command, tmp_path):
    status, verdicts = command("--conformance", str(tmp_path), gpu="sm_90")
    assert (status, set(verdicts.values())) == (0, {"passed"})
    order = [
        "build",
        "self-test",
        "ptx_test",
        "racecheck",
        "conformance",
        "bench",
        "python",
        "julia",
    ]
    assert [name for name in verdicts if name in order] == order
    for name in ("conformance", "bench", "example", "python"):
        assert (tmp_path / f"{name}.log").read_text().startswith("forced= ")
        assert (tmp_path / f"{name}-portable.log").read_text().startswith("forced=1 ")
    assert (tmp_path / "runtime_test-2.log").read_text() == "--on-gpu\n"
    assert (tmp_path / "julia.log").read_text().endswith("runtests.jl cuda\n")


@pytest.mark.parametrize(("fault", "verdict"), [("exit 8", "FAILED"), ("sleep 600", "TIMED OUT")])
def test_a_stage_goes_on_after_a_failure_or_a_hang(command, tmp_path, fault, verdict):
    status, verdicts = command(
        "--steps", "instructions", "example", "--timeout", "5", ptx=f"echo wrong bits; {fault}"
    )
    assert (status, verdicts.pop("ptx_test")) == (1, verdict)
    assert verdicts == dict.fromkeys(
        ["hopper_ptx_test", "memcheck", "synccheck", "racecheck", "example"], "passed"
    )
    assert "wrong bits" in (tmp_path / "report.md").read_text()


def test_a_workload_that_fails_stays_out_of_the_timed_run(command, tmp_path):
    status, verdicts = command("--steps", "bench", python='[ "$3" != window ]')
    assert (status, verdicts["warm-up-window"], verdicts["bench"]) == (1, "FAILED", "passed")
    timed = (tmp_path / "bench.log").read_text().split()
    assert "packed" in timed and "window" not in timed


def test_a_report_gathers_the_latest_run_of_each_stage(command):
    command("--steps", "self-test", "example", python="exit 1")
    assert command("--steps", "example") == (0, {"self-test": "FAILED", "example": "passed"})


def test_nothing_runs_after_a_failed_build(command):
    assert command(cmake="exit 1") == (1, {"configure": "FAILED"})


def test_a_step_past_its_stages_time_is_not_run(tmp_path):
    runner = steps.Runner(tmp_path, {}, seconds=0.2)
    verdicts = [runner.run(steps.Step("sleep", ["sleep", "600"])).verdict for _ in range(2)]
    assert verdicts == ["TIMED OUT", "NOT RUN"]


def test_a_suite_goes_on_after_a_hang_a_spoiled_context_and_a_missing_package(tmp_path):
    (tmp_path / "test_a.py").write_text("raise ModuleNotFoundError(\"No module named 'flax'\")")
    (tmp_path / "test_b.py").write_text("""
import os, time
def test_hangs(): time.sleep(600)
def test_faults():
    os.environ["SPOILED"] = "1"
    raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")
def test_later(): assert "SPOILED" not in os.environ
""")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-ra", "-p", "gpu_run.pytest_guard", "-n", "1"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests"), "TRUEATTN_TEST_SECONDS": "2"},
        capture_output=True,
        text=True,
    )
    assert "2 failed, 1 passed, 1 skipped" in result.stdout
    assert "flax is not installed" in result.stdout
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in result.stderr and "in test_hangs" in result.stderr
