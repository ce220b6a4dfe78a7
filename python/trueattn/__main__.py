"""Prints trueattn's version and back ends, and checks each.

On each GPU every family of kernels runs forward and backward, against the CPU back end and twice
for the same bits.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator, Sequence

from trueattn import _native
from trueattn._arguments import CPU, CUDA
from trueattn._selftest.arrays import Mismatch
from trueattn._selftest.attention import check_cpu
from trueattn._selftest.checks import CHECKS, Check
from trueattn._selftest.supervisor import run_checks

_NO_SUCH_GPU = 2**31 - 1


def _read_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m trueattn", description=__doc__)
    parser.add_argument("--gpu", type=int, help="check this GPU alone, and fail if it is unusable")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run the GPU checks whose names contain this"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=10,
        metavar="SECONDS",
        help="a kernel that takes longer counts as hung (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    if not any(options.only in name for name in CHECKS):
        parser.error(f"--only is {options.only}; expected a part of one of {', '.join(CHECKS)}")
    if not 0 < options.timeout < 1e6:
        parser.error(f"--timeout is {options.timeout}; expected seconds between 0 and a million")
    return options


def _report_cpu() -> bool:
    print(f"cpu: {_native.describe_device(CPU, 0)}")
    try:
        check_cpu()
    except (Mismatch, RuntimeError, MemoryError) as error:
        print(f"  check FAILED: {error}")
        return False
    print("  check passed")
    return True


def _report_gpu(index: int, description: str, options: argparse.Namespace) -> bool:
    print(f"cuda:{index}: {description}", flush=True)
    has_hopper = "(sm_90)" in description and "portable kernels" not in description
    checks = [
        check
        for name, check in CHECKS.items()
        if options.only in name and (has_hopper or check.family != "hopper")
    ]
    start = time.monotonic()
    failed: list[Check] = []
    for check, failure in run_checks(index, checks, options.timeout):
        print(
            f"  {check.name}: {'passed' if failure is None else f'FAILED: {failure}'}", flush=True
        )
        failed += [] if failure is None else [check]
    passed = len(checks) - len(failed)
    print(f"  {passed} of {len(checks)} checks passed in {time.monotonic() - start:.0f} s")
    if any(check.family == "hopper" for check in failed):
        print(
            "  The Hopper kernels are not safe on this GPU. Set TRUEATTN_CUDA_PORTABLE=1 to use "
            "the portable kernels in their place, and run this command again."
        )
    return not failed


def _report_gpus(options: argparse.Namespace) -> Iterator[bool]:
    """A GPU that cannot be used fails only if it was asked for."""
    any_gpu = options.gpu is None
    # Only a working driver gets as far as refusing an id.
    driver_error = _describe_gpu(_NO_SUCH_GPU)
    if isinstance(driver_error, RuntimeError):
        print(f"cuda: unavailable: {driver_error}")
        yield any_gpu
        return
    for index in itertools.count() if any_gpu else [options.gpu]:
        description = _describe_gpu(index)
        if isinstance(description, str):
            yield _report_gpu(index, description, options)
        elif any_gpu and isinstance(description, ValueError):
            return
        else:
            print(f"cuda:{index}: unavailable: {description}")
            yield any_gpu


def _describe_gpu(index: int) -> str | RuntimeError | ValueError:
    try:
        return _native.describe_device(CUDA, min(max(index, -1), _NO_SUCH_GPU))
    except (RuntimeError, ValueError) as error:
        return error


def main(arguments: Sequence[str] = ()) -> int:
    options = _read_options(arguments)
    print(f"trueattn {_native.version()}")
    print(f"instruction sets: {', '.join(_native.cpu_instruction_sets())}")
    verdicts = [_report_cpu(), *_report_gpus(options)]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
