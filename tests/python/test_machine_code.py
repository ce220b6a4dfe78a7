"""The checks of the Hopper kernels' machine code, on small listings and on a broken real kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from machine_code.hazards import find_hazards
from machine_code.listing import parse
from machine_code.tile_cost import instructions_per_tile
from trueattn import _native

PRODUCT = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
OTHER_PRODUCT = "HGMMA.64x16x16.F32.BF16 R40, gdesc[UR4], RZ, !UPT, gsb0"
ARRIVAL = "SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR4], RZ"


def wait(pending):
    return f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}"


def op(text, scoreboard=7, waits=0, file="logits.cuh"):
    word = scoreboard << 46 | waits << 52
    return f'//## File "{file}", line 1\n/*0*/ {text} ;\n/* {word:#018x} */'


def assemble(*lines):
    return parse("\n".join(x if x.endswith((":", "*/")) else op(x) for x in lines))


@pytest.mark.parametrize(
    ("lines", "finding"),
    [
        ([PRODUCT, wait(0), "FADD R0, R31, R1"], None),
        ([PRODUCT, "FADD R0, R31, R1", wait(0)], "in flight"),
        ([PRODUCT, "FADD R32, R8, R1", wait(0)], None),
        ([PRODUCT, "SHFL.IDX PT, R11, R0, RZ, 0x1f", wait(0)], "in flight"),
        ([PRODUCT, OTHER_PRODUCT, wait(1), "MOV R24, RZ"], None),
        ([PRODUCT, OTHER_PRODUCT, wait(1), "MOV R40, RZ"], "in flight"),
        ([PRODUCT, "@P0 BRA `(.L_1)", wait(0), ".L_1:", "MOV R24, RZ"], "in flight"),
        ([".L_1:", "MOV R9, RZ", PRODUCT, "@P0 BRA `(.L_1)", wait(0)], "in flight"),
        ([op("LDSM.16.M88.4 R4, [R0]", 2), ARRIVAL], "may overtake"),
        ([op("LDSM.16.M88.4 R4, [R0]", 2), op(ARRIVAL, waits=0b100)], None),
        ([op("LDS R4, [R0]", 2), "MEMBAR.ALL.CTA", ARRIVAL], None),
        (["LDS R4, [R0]", op("LDS R5, [R0]", 1), op(ARRIVAL, waits=0b10)], None),
        ([op("LDS R4, [R0]", 1), op("LDS R5, [R0]", 2), op(ARRIVAL, waits=0b10)], "may overtake"),
        ([op("LDS R4, [R0]", 1, file="tile_scheduler.cuh"), ARRIVAL], None),
        (["MOV R100, RZ", "USETMAXREG.DEALLOC.CTAPOOL 0x18", "MOV R21, RZ"], None),
        (["USETMAXREG.DEALLOC.CTAPOOL 0x18", "MOV R0, R22"], "budget of 24"),
        (["USETMAXREG.DEALLOC.CTAPOOL 0x18", "STS.128 [R0], R20"], "budget of 24"),
        (["USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0x20", PRODUCT], "budget of 32"),
    ],
)
def test_hazards(lines, finding):
    findings = find_hazards(assemble(*lines, "EXIT"))
    assert [finding in text for text in findings] == [True] if finding else findings == []


def test_a_tile_counts_the_main_loop_without_its_rare_branch():
    rare = ["@P1 BRA `(.L_2)", "FSEL R1, R1, R2, P2", "FSEL R2, R1, R2, P2", ".L_2:"]
    loop = [".L_1:", PRODUCT, wait(0), *rare, "MUFU.EX2 R1, R1", "@P0 BRA `(.L_1)"]
    assert instructions_per_tile(assemble("MOV R1, RZ", *loop, "EXIT")) == 5


@pytest.mark.parametrize(
    ("new", "report"),
    [
        ("", "may overtake the read LDSM"),
        (
            "ptx::fence_async_shared(); repeat<40>([](int) { ptx::fence_async_global(); });",
            "expected at most 5% more than 650",
        ),
    ],
)
def test_the_compile_check_fails_on_a_changed_kernel(tmp_path, new, report):
    program = Path(_native.library_path()).parent / "tests/cuda/compile_check"
    if not program.exists():
        pytest.skip("compile_check is not built")
    shutil.copytree(Path(__file__).parents[2] / "src", tmp_path / "src")
    path = tmp_path / "src/cuda/kernels/attention/hopper/forward.cuh"
    path.write_text(path.read_text().replace("ptx::fence_async_shared();", new))
    wheel = Path(pytest.__file__).parents[1] / "nvidia/cu13/lib"
    variables = {
        "TRUEATTN_CUDA_SOURCES": str(tmp_path / "src"),
        "LD_LIBRARY_PATH": str(wheel),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    done = subprocess.run(
        [program, "--arch", "90", "--only", "hopper_forward", "dim=64,bias=1hts"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and report in done.stdout, done.stdout + done.stderr
