"""Checks that wheels are fit to release: `python tests/wheel/check.py WHEEL...`."""

import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# Words from each licence, so that a file of the right name and another content does not pass.
LICENSES = {
    "gcc-runtime-exception": "GCC RUNTIME LIBRARY EXCEPTION",
    "gcc-runtime-gpl-3": "GENERAL PUBLIC LICENSE",
    "highway": "Apache License",
    "nanobind": "Wenzel Jakob",
    "robin-map": "MIT License",
    "xla": "Apache License",
}
# A library beyond these needs its licence above.
LIBRARIES = {"_native", "libgomp", "libtrueattn"}


def faults_of(wheel, folder):
    if not re.search(r"-(cp311-cp311|cp312-abi3)-.*manylinux_2_28_", wheel.name):
        yield "its tags are not those of a release"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    for name, words in LICENSES.items():
        texts = folder.glob(f"*.dist-info/licenses/third-party/{name}.txt")
        if not any(words in text.read_text() for text in texts):
            yield f"the licence text of {name} is missing"

    libraries = list(folder.rglob("*.so*"))
    # A renamed libgomp would be a second OpenMP runtime beside PyTorch's.
    if (found := sorted(path.name.split(".")[0] for path in libraries)) != sorted(LIBRARIES):
        yield f"it holds the libraries {found}; expected {sorted(LIBRARIES)}"
    for library in libraries:
        dynamic = subprocess.check_output(["readelf", "--dynamic", library], text=True)
        for paths in re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", dynamic):
            if not all(path.startswith("$ORIGIN") for path in paths.split(":")):
                yield f"{library.name} searches outside the wheel, in {paths}"


def main(wheels):
    faults = []
    for wheel in map(Path, wheels):
        with tempfile.TemporaryDirectory() as folder:
            faults += [f"{wheel.name}: {fault}" for fault in faults_of(wheel, Path(folder))]
    return "\n".join(faults) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
