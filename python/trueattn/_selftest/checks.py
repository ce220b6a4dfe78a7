"""What is checked on each GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from trueattn._arguments import Layout
from trueattn._selftest.arrays import Array
from trueattn._selftest.attention import DECODING, ROW_INVARIANT, TANGENTS, TRAINING
from trueattn._selftest.devices import Device
from trueattn._selftest.layers import LAYERS

_NARROW_TYPES = ("bfloat16", "float16")


@dataclass(frozen=True)
class Check:
    family: str  # The kernels that must serve it, as `call_counts` names them after "cuda/".
    dtype: str
    label: str
    problem: Callable[[str, Device], dict[str, Layout]]

    @property
    def name(self) -> str:
        return f"{self.family}/{self.dtype}/{self.label}"

    def results_on(self, device: Device) -> dict[str, Array]:
        with device:
            return {name: device.get(x) for name, x in self.problem(self.dtype, device).items()}


def _all_checks() -> list[Check]:
    families: dict[str, dict[str, Callable[[str, Device], dict[str, Layout]]]] = {
        "hopper": {**TRAINING},
        "portable": {**TRAINING, "tangents": TANGENTS, "decoding": DECODING, **ROW_INVARIANT},
        "layers": LAYERS,
    }
    narrow = [
        Check(family, dtype, label, problem)
        for family, problems in families.items()
        for dtype in _NARROW_TYPES
        for label, problem in problems.items()
    ]
    return [*narrow, Check("portable", "float32", "bias-dropout", TRAINING["bias-dropout"])]


CHECKS = {check.name: check for check in _all_checks()}
