"""The code of `scripts/test-gpu` and `scripts/bundle-gpu`."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = "build-gpu"
# A bundle has this file, which says what it was made from.
BUNDLE_NOTE = "bundle.txt"
