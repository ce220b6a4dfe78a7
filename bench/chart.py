"""The chart of the results: trueattn's speed over the fastest peer, for each workload."""

from collections.abc import Sequence
from pathlib import Path

from bench.contenders import OURS
from bench.targets import Race

BAR_HEIGHT = 0.38


def draw(races: Sequence[Race], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.6 + 0.42 * len(races)), layout="constrained")
    axes = figure.subplots()
    series = (
        ("over the fastest peer", "#1f5fa8", False, -BAR_HEIGHT / 2),
        ("over the fastest peer that repeats its bits", "#9cc0e6", True, BAR_HEIGHT / 2),
    )
    for label, color, must_repeat, shift in series:
        bars = {}
        for position, race in enumerate(races):
            peers = [
                name
                for name, outcome in race.outcomes.items()
                if not name.startswith(OURS) and (outcome.repeats or not must_repeat)
            ]
            if found := race.speedup(peers):
                bars[position + shift] = found
        if bars:
            ratios = [ratio for _, ratio in bars.values()]
            drawn = axes.barh(list(bars), ratios, BAR_HEIGHT, color=color, label=label)
            labels = [f"{ratio:.2f}x {peer}" for peer, ratio in bars.values()]
            axes.bar_label(drawn, labels, padding=3, fontsize=8)
    axes.axvline(1, color="#555555", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(races)), [race.workload.name for race in races])
    axes.invert_yaxis()
    axes.margins(x=0.22, y=0.02)
    axes.set_xlabel("the peer's time over trueattn's")
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})
