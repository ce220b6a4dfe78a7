"""Finding the real NVRTC in wheels, with the emulator standing in for the driver."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from emulated_gpu import STAND_IN

WHEELS = Path(sysconfig.get_path("platlib")) / "nvidia"


@pytest.mark.skipif(not STAND_IN.exists(), reason="the C++ tests are not built in build/")
@pytest.mark.skipif(not any(WHEELS.glob("*/lib/libnvrtc.so.*")), reason="no NVRTC wheel")
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_nvrtc_is_found_beside_the_framework(framework):
    environment = os.environ | {"TRUEATTN_CUDA_DRIVER": str(STAND_IN), "TRUEATTN_NVRTC": ""}
    code = (
        f"import {framework}; from trueattn import _arguments, _native;"
        "print(_native.describe_device(_arguments.CUDA, 3))"
    )
    description = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "(sm_90)" in description
    assert Path(description.split(" at ")[1].strip()).resolve().is_relative_to(WHEELS.resolve())
