"""`python -m trueattn` on the emulator's GPUs, with faults planted in a copy of the kernels."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from emulated_gpu import STAND_IN
from trueattn._selftest.arrays import Mismatch, array_of, expect_close, random_array

SOURCES = Path(__file__).parents[2] / "src"
AMPERE, HOPPER, TOO_OLD = "0", "3", "6"
ADVICE = "Set TRUEATTN_CUDA_PORTABLE=1"

on_the_emulator = pytest.mark.skipif(not STAND_IN.exists(), reason="the emulator is not built")


def self_test(gpu, only, *options, **variables):
    emulator = {"TRUEATTN_CUDA_DRIVER": str(STAND_IN), "TRUEATTN_NVRTC": str(STAND_IN)}
    done = subprocess.run(
        [sys.executable, "-m", "trueattn", "--gpu", gpu, "--only", only, "--timeout=300", *options],
        env=os.environ | emulator | {"TRUEATTN_CACHE_DIR": "/dev/null"} | variables,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


def planted(folder, file, old, new):
    shutil.copytree(SOURCES, folder / "src")
    path = folder / "src/cuda/kernels" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    return {"TRUEATTN_CUDA_SOURCES": str(folder / "src")}


@on_the_emulator
def test_both_families_pass_on_a_hopper_gpu():
    status, text = self_test(HOPPER, "bfloat16/bias-dropout")
    assert status == 0, text
    for family in ("hopper", "portable"):
        assert f"  {family}/bfloat16/bias-dropout: passed" in text
    assert "2 of 2 checks passed" in text and ADVICE not in text


@on_the_emulator
def test_the_linear_layer_passes():
    status, text = self_test(AMPERE, "layers/bfloat16/linear")
    assert (status, "2 of 2 checks passed" in text) == (0, True), text


@on_the_emulator
def test_a_wrong_hopper_kernel_fails_and_points_to_the_portable_ones(tmp_path):
    skewed = planted(
        tmp_path,
        "attention/hopper/forward.cuh",
        "rows[r].normalize(x)",
        "rows[r].normalize(x) * 1.03F",
    )
    status, text = self_test(HOPPER, "bfloat16/bias-dropout", **skewed)
    assert status == 1
    assert "hopper/bfloat16/bias-dropout: FAILED: got " in text
    assert "portable/bfloat16/bias-dropout: passed" in text and ADVICE in text
    status, text = self_test(HOPPER, "bfloat16/bias-dropout", TRUEATTN_CUDA_PORTABLE="1", **skewed)
    assert (status, "1 of 1 checks passed" in text) == (0, True)


@on_the_emulator
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("for (volatile int i = 0; i == 0;) {}", "the kernel layer_pool hangs"),
        ("ptx::load_global<int>(nullptr);", "failed to launch layer_pool"),
        ("__builtin_exit(3);", 'ended with status 3 after "trueattn: launching layer_pool'),
    ],
)
def test_a_fault_names_its_kernel_and_later_checks_still_run(tmp_path, fault, report):
    head = "layer_pool(const PoolLaunch& launch) {"
    only_maxima = f"{head} if (launch.problem.maximum) {{ {fault} }}"
    broken = planted(tmp_path, "layers/pool.cuh", head, only_maxima)
    # The emulator compiles within a launch, which must not count as a hang.
    assert self_test(AMPERE, "bfloat16/mean-pool", **broken)[0] == 0
    status, text = self_test(AMPERE, "layers/bfloat16/m", "--timeout=5", **broken)
    assert status == 1 and report in text, text
    assert "mean-pool: passed" in text and "1 of 2 checks passed" in text


@on_the_emulator
def test_a_gpu_that_was_asked_for_must_be_usable():
    status, text = self_test(TOO_OLD, "")
    assert status == 1 and "cuda:6: unavailable: GPU 6" in text


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_comparison_sees_a_stray_element_and_a_drift(dtype):
    expected = random_array("x", dtype, (50, 40))
    values = list(expected.values())
    expect_close("x", array_of(dtype, (50, 40), values), expected, dtype)
    for stray in (values[47] + 0.2, math.nan, -math.inf):
        with pytest.raises(Mismatch, match=r"at \[1, 7\] of x"):
            expect_close(
                "x", array_of(dtype, (50, 40), [*values[:47], stray, *values[48:]]), expected, dtype
            )
    with pytest.raises(Mismatch):
        expect_close("x", array_of(dtype, (50, 40), [x + 0.03 for x in values]), expected, dtype)
