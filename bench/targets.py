"""The project's speed, memory and accuracy targets, checked against one run's measurements."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from bench.contenders import OURS
from bench.measure import MIB
from bench.report import Row, Table
from bench.workloads import Workload

CPU_SPEEDUPS = {"masked": 3.0, "hard": 3.0, "decode": 1.5}
CPU_ANY_SPEEDUP, CPU_SHORT_SPEEDUP, SHORT_SECONDS = 1.2, 1.0, 1e-4
CPU_SHARES_OF_PEAK = {"plain": 0.8, "masked": 0.65, "hard": 0.62}
CPU_SHARES_OF_BANDWIDTH = {"float32": 0.75, "bfloat16": 0.55, "float16": 0.55}
CPU_BFLOAT16_GAIN = 1.4
CPU_LINEAR_SPEEDUP = 0.9
CPU_LINEAR_ROWS = (1, 512)
PORTABLE_SPEEDUPS = {"plain": 0.9, "hard": 1.0, "decode": 1 / 1.1}
HOPPER_SPEEDUPS = {"plain": 1.05, "masked": 1.1, "hard": 1.2, "decode": 1.0}
HOPPER_HARD_MEAN = 2.0
HOPPER_ERROR = 3e-3
SCRATCH_MIB = 256


@dataclass
class Outcome:
    """One contender's measurements on one problem."""

    seconds: float = math.nan
    share_of_peak: float | None = None
    share_of_bandwidth: float | None = None
    peak_bytes: int | None = None
    scratch_bytes: int | None = None
    error: float | None = None
    repeats: bool | None = None


@dataclass
class Race:
    """Every contender's outcome on one problem, and why the others refused it."""

    workload: Workload
    dtype: str
    mode: str
    flops: float
    input_elements: int
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)

    @property
    def is_headline(self) -> bool:
        """Targets are for a step, but decoding has no backward pass."""
        return self.mode == "step" or self.workload.is_decoding

    @property
    def label(self) -> Row:
        w = self.workload
        return {"workload": w.name, "layout": w.layout, "type": self.dtype, "mode": self.mode}

    def pytorch_peers(self) -> list[str]:
        others = (OURS, "jax", "ort", "flash3")
        return [name for name in self.outcomes if not name.startswith(others)]

    def speedup(self, peers: Iterable[str]) -> tuple[str, float] | None:
        """The fastest of these peers, and its time over ours."""
        times = {name: self.outcomes[name].seconds for name in peers if name in self.outcomes}
        if not times:
            return None
        fastest = min(times, key=times.__getitem__)
        return fastest, times[fastest] / self.outcomes[OURS].seconds


def verdict(measure: str, value: float, bound: float, at_most: bool = False) -> Row:
    """The cells of VERDICT_COLUMNS."""
    return {
        "measure": measure,
        "value": value,
        "target": f"{'<=' if at_most else '>='} {bound:.3g}",
        "met": value <= bound if at_most else value >= bound,
    }


VERDICT_COLUMNS = {"measure": "<34", "value": ">8.3g", "target": "<8", "met": "<3"}


def _against(race: Race, peers: Iterable[str], bound: float | None) -> Iterator[Row]:
    found = race.speedup(peers)
    if found and bound:
        yield verdict(f"speed over {found[0]}", found[1], bound)


def _cpu(race: Race) -> Iterator[Row]:
    kind, ours = race.workload.kind, race.outcomes[OURS]
    if race.is_headline and kind in CPU_SPEEDUPS:
        yield from _against(race, ["sdpa"], CPU_SPEEDUPS[kind])
    else:
        bound = CPU_SHORT_SPEEDUP if ours.seconds < SHORT_SECONDS else CPU_ANY_SPEEDUP
        yield from _against(race, ["sdpa", "ort"], bound)
    has_share = (race.dtype, race.mode) == ("float32", "step") and kind in CPU_SHARES_OF_PEAK
    if has_share and ours.share_of_peak is not None:
        yield verdict(
            "share of the multiply-add peak", ours.share_of_peak, CPU_SHARES_OF_PEAK[kind]
        )
    if ours.share_of_bandwidth is not None:
        bound = CPU_SHARES_OF_BANDWIDTH[race.dtype]
        yield verdict("share of the read bandwidth", ours.share_of_bandwidth, bound)


def _portable(race: Race) -> Iterator[Row]:
    peers = race.pytorch_peers()
    if race.workload.kind == "plain":
        peers = ["flash2"]
    elif race.workload.kind == "hard":
        peers = [name for name in peers if race.outcomes[name].repeats]
    if race.is_headline:
        yield from _against(race, peers, PORTABLE_SPEEDUPS.get(race.workload.kind))


def _hopper(race: Race) -> Iterator[Row]:
    if not race.is_headline:
        yield from _against(race, race.pytorch_peers(), 1 if race.workload.kind == "plain" else 0)
        return
    yield from _against(race, race.pytorch_peers(), HOPPER_SPEEDUPS.get(race.workload.kind))
    ours = race.outcomes[OURS]
    if ours.error is not None:
        yield verdict("relative error", ours.error, HOPPER_ERROR, at_most=True)
    if ours.scratch_bytes is not None:
        # Beside the fixed scratch, float32 copies of the inputs: linear, or the bias's own shape.
        bound = SCRATCH_MIB + 4 * race.input_elements / MIB
        yield verdict("scratch, MiB", ours.scratch_bytes / MIB, bound, at_most=True)


def _bfloat16_gain(race: Race, races: Sequence[Race]) -> Iterator[Row]:
    if (race.workload.kind, race.dtype, race.mode) != ("plain", "bfloat16", "step"):
        return
    for other in races:
        if (other.workload, other.dtype, other.mode) == (race.workload, "float32", "step"):
            gain = other.outcomes[OURS].seconds / race.outcomes[OURS].seconds
            yield verdict("speed over our float32", gain, CPU_BFLOAT16_GAIN)


def _hard_mean(races: Sequence[Race]) -> Iterator[Row]:
    hard = [race for race in races if race.workload.kind == "hard" and race.is_headline]
    ratios = [found[1] for race in hard if (found := race.speedup(race.pytorch_peers()))]
    if ratios:
        mean = verdict("geometric mean speed", statistics.geometric_mean(ratios), HOPPER_HARD_MEAN)
        yield {"workload": f"{len(ratios)} hard", "type": "bfloat16", "mode": "step", **mean}


def linear_is_met(speedup: float, rows: int, device: str) -> bool | None:
    """None where the float32 forward pass of a linear layer has no target."""
    has_target = device == "cpu" and rows in CPU_LINEAR_ROWS
    return speedup >= CPU_LINEAR_SPEEDUP if has_target else None


def table(races: Sequence[Race], kernels: str, has_bfloat16_dots: bool = False) -> Table:
    """`kernels` is "cpu", "portable" or "hopper"."""
    if kernels != "cpu":
        races = [race for race in races if race.dtype == "bfloat16"]
    rows: list[Row] = []
    for race in races:
        verdicts = list({"cpu": _cpu, "portable": _portable, "hopper": _hopper}[kernels](race))
        if has_bfloat16_dots:
            verdicts += _bfloat16_gain(race, races)
        rows += [{**race.label, **row} for row in verdicts]
    if kernels == "hopper":
        rows += _hard_mean(races)
    columns = {"workload": "<14", "layout": "<6", "type": "<8", "mode": "<7", **VERDICT_COLUMNS}
    met = sum(row["met"] for row in rows)
    return Table(f"Targets of the {kernels} kernels", columns, rows, f"{met} of {len(rows)} met.")
