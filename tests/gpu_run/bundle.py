"""Makes an archive that runs `scripts/test-gpu` with no network and no build. It needs no GPU.

The other machine needs x86-64 Linux no older than this one's, and the same version of Python with
PyTorch, JAX and pytest.
"""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from gpu_run import BUILD, BUNDLE_NOTE, ROOT
from gpu_run.steps import CORES

MOST_BYTES = 60 * 2**20
NAME = "trueattn-gpu"
WORK = ROOT / "build-bundle"
TRACKED = [
    "bench",
    "examples",
    "include",
    "julia",
    "python",
    "scripts/test-gpu",
    "src",
    "tests/gpu_run",
    "tests/python",
    "tests/released",
    "pyproject.toml",
]
BUILT = ["libtrueattn.so.0", "gpu-tests/*", "tests/emulator/*.so"]
# Used only where the other machine cannot import the first name. PyTorch, JAX and pytest bring the
# packages that follow.
WHEELS = {"xdist": "pytest-xdist", "transformers": "transformers"}
PRESENT = (
    "numpy",
    "pytest",
    "pluggy",
    "iniconfig",
    "packaging",
    "pygments",
    "filelock",
    "fsspec",
    "typing_extensions",
)


def run(*words: str | Path) -> str:
    done = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}bundle-gpu: {words[0]} failed with status {done.returncode}")
    return done.stdout.strip()


def build_environment(version: str) -> Path:
    """A Python of that version with the headers that the module needs."""
    prefix = WORK / f"python-{version}"
    python = prefix / "bin/python"
    if not python.exists():
        if shutil.which("micromamba"):
            channel = ["--override-channels", "--channel", "conda-forge"]
            run(
                "micromamba",
                "create",
                "--yes",
                "--prefix",
                prefix,
                *channel,
                f"python={version}",
                "pip",
            )
        elif shutil.which(f"python{version}"):
            run(f"python{version}", "-m", "venv", prefix)
        else:
            sys.exit(f"bundle-gpu: install python{version}, or micromamba to have it fetched")
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    run(python, "-m", "pip", "install", "--no-deps", *needs)
    return python


def add_build(folder: Path, python: Path) -> None:
    """The bundle has the layout of a checkout, so its libraries are found by relative paths."""
    build = WORK / "cmake"
    launcher = ["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"] if shutil.which("ccache") else []
    run(
        *("cmake", "--fresh", "-B", build, *launcher, f"-DPython_EXECUTABLE={python}"),
        *("-DTRUEATTN_BUILD_TESTS=ON", "-DTRUEATTN_BUILD_PYTHON=ON"),
        *(
            "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
            f"-DCMAKE_BUILD_RPATH=$ORIGIN;$ORIGIN/../../{BUILD}",
        ),
        f"-DTRUEATTN_MODULE_FOLDER={build / 'module'}",
    )
    run("cmake", "--build", build, "--parallel", str(CORES), "--target", "_native", "gpu_tests")
    suffix = run(python, "-c", "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))")
    files = {folder / BUILD / x.relative_to(build): x for name in BUILT for x in build.glob(name)}
    files[folder / f"python/trueattn/_native{suffix}"] = build / f"module/_native{suffix}"
    files[folder / BUILD / "libgomp.so.1"] = Path(run("c++", "-print-file-name=libgomp.so.1"))
    for target, source in files.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
        if target.suffix != ".json":
            run("strip", "--strip-unneeded", target)


def add_sources(folder: Path, conformance: Path | None) -> None:
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", "-z", *TRACKED)
    for name in filter(None, listed.split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    if conformance:
        for source in conformance.rglob("*.py"):
            target = folder / "conformance" / source.relative_to(conformance)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


def add_wheels(folder: Path, python: Path) -> None:
    pins = ["--constraint", ROOT / "requirements/dev.txt"]
    for module, package in WHEELS.items():
        target = folder / "wheels" / module
        run(
            python, "-m", "pip", "download", "--only-binary=:all:", "--dest", target, *pins, package
        )
        for wheel in target.iterdir():
            if wheel.name.partition("-")[0].lower() in PRESENT:
                wheel.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", metavar="VERSION", help="default: %(default)s")
    parser.add_argument("--conformance", type=Path, metavar="FOLDER", help="a suite to take along")
    parser.add_argument("--output", type=Path, default=ROOT / "dist", metavar="FOLDER")
    args = parser.parse_args()
    if args.conformance and not args.conformance.is_dir():
        parser.error(f"--conformance is {args.conformance}; expected a folder")
    args.output.mkdir(parents=True, exist_ok=True)
    archive = args.output / f"{NAME}.tar.gz"
    print("Building; this takes some minutes.", flush=True)
    python = build_environment(args.python)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / NAME
        add_sources(folder, args.conformance)
        add_build(folder, python)
        add_wheels(folder, python)
        commit = run("git", "describe", "--always", "--dirty")
        (folder / BUNDLE_NOTE).write_text(f"trueattn {commit} for Python {args.python}\n")
        with tarfile.open(archive, "w:gz") as packed:
            packed.add(folder, NAME)
    size = archive.stat().st_size
    print(f"{archive}: {size / 2**20:.1f} MiB. On the other machine:")
    print(f"    tar xf {archive.name} && python{args.python} {NAME}/scripts/test-gpu")
    if size >= MOST_BYTES:
        sys.exit(f"bundle-gpu: expected under {MOST_BYTES >> 20} MiB")
    return 0
