"""Runs everything that needs a GPU, in stages, and writes a report.

In a checkout it builds first; a bundle is built already. Exits with 0 if every step passed, 1 if
one failed, and 77 if there is no usable GPU.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import zipfile
from dataclasses import replace
from pathlib import Path

from gpu_run import BUILD, BUNDLE_NOTE, ROOT, stages
from gpu_run.report import Report
from gpu_run.stages import STAGES, Setup
from gpu_run.steps import PASSED, SKIP_STATUS, SKIPPED, Runner, Step, end_all_and_exit

STAGE_SECONDS, BUILD_SECONDS = 450, 3600
DESCRIBE_GPU = f"""
from trueattn import _arguments, _native
try:
    print(_native.describe_device(_arguments.CUDA, 0))
except RuntimeError as error:
    print(error)
    raise SystemExit({SKIP_STATUS})
"""


def read_options() -> argparse.Namespace:
    def folder(text: str) -> Path:
        return Path(text).resolve()

    in_bundle, suite = (ROOT / BUNDLE_NOTE).exists(), ROOT / "conformance"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps",
        nargs="+",
        choices=STAGES,
        default=[name for name in STAGES if name != "build" or not in_bundle],
        help="the stages to run (default: all, in this order)",
    )
    parser.add_argument("--build", type=folder, default=ROOT / BUILD, metavar="FOLDER")
    parser.add_argument("--report", type=folder, metavar="FOLDER", help="default: in the build")
    parser.add_argument(
        "--conformance",
        type=folder,
        default=suite if suite.is_dir() else None,
        metavar="FOLDER",
        help="a pytest suite that takes --device (default: the bundle's)",
    )
    parser.add_argument(
        "--timeout", type=float, help=f"seconds for each stage (default: {STAGE_SECONDS})"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="use the CPU and the emulator in place of a GPU"
    )
    args = parser.parse_args()
    if args.conformance and not args.conformance.is_dir():
        parser.error(f"--conformance is {args.conformance}; expected a folder")
    if args.timeout is not None and not args.timeout > 0:
        parser.error(f"--timeout is {args.timeout}; expected seconds above 0")
    args.report = args.report or args.build / "report"
    try:
        args.report.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    return args


def missing_packages() -> list[Path]:
    """Unpacks the bundle's wheels of each package that this Python lacks."""
    folders = [x for x in ROOT.glob("wheels/*") if not importlib.util.find_spec(x.name)]
    for folder in folders:
        if not (folder / "unpacked").exists():
            for wheel in folder.glob("*.whl"):
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(folder / "unpacking")
            (folder / "unpacking").rename(folder / "unpacked")
    return [folder / "unpacked" for folder in folders]


def variables_of_steps(args: argparse.Namespace) -> dict[str, str]:
    paths = [ROOT / "python", ROOT / "tests", *missing_packages(), os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "TRUEATTN_CUDA_SOURCES": os.environ.get("TRUEATTN_CUDA_SOURCES", str(ROOT / "src")),
    }
    return variables | ({"TRUEATTN_TEST_SECONDS": "1200"} if args.rehearse else {})


def run_stage(name: str, setup: Setup, runner: Runner, report: Report) -> bool:
    report.begin(name)
    stage, passed = STAGES[name](setup), True
    with contextlib.suppress(StopIteration):
        steps = next(stage)
        while True:
            outcomes = []
            for outcome in runner.run_together(steps):
                report.add(name, outcome)
                outcomes.append(outcome)
                passed &= outcome.is_good
            steps = stage.send(outcomes)
    return passed


def run_stages(args: argparse.Namespace, report: Report) -> int:
    setup = Setup(args.build, args.report, args.conformance, args.rehearse)
    variables = variables_of_steps(args)

    def runner(seconds: float = STAGE_SECONDS) -> Runner:
        return Runner(args.report, variables, args.timeout or seconds)

    if "build" in args.steps and not run_stage("build", setup, runner(BUILD_SECONDS), report):
        return 1
    if args.rehearse:
        report.set_gpu("none: this is a rehearsal on the CPU and the emulator")
    else:
        probe = runner().run(Step("gpu", [stages.PYTHON, "-c", DESCRIBE_GPU]))
        if probe.verdict != PASSED:
            report.set_gpu(f"none is usable, so every GPU step was skipped: {probe.output.strip()}")
            return SKIP_STATUS if probe.verdict == SKIPPED else 1
        report.set_gpu(probe.output.strip())
        is_hopper = "(sm_90)" in probe.output and "portable kernels" not in probe.output
        setup = replace(setup, is_hopper=is_hopper)
    names = [name for name in STAGES if name in args.steps and name != "build"]
    failed = [name for name in names if not run_stage(name, setup, runner(), report)]
    return 1 if failed else 0


def main() -> int:
    args = read_options()
    report = Report(args.report)
    status = run_stages(args, report)
    print(f"Report: {report.path}")
    return status


def main_until_interrupted() -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, end_all_and_exit)
    return main()
