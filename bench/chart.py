"""The chart of the results: trueattn's speed over the fastest peer, for each workload."""

from collections.abc import Sequence
from pathlib import Path

from bench.contenders import OURS
from bench.targets import Race

BARS_HEIGHT = 0.76


def _bars(races: Sequence[Race], must_repeat: bool) -> dict[int, tuple[str, float]]:
    """The fastest peer of each race that has one, and our speed over it."""
    bars = {}
    for position, race in enumerate(races):
        peers = [
            name
            for name, outcome in race.outcomes.items()
            if not name.startswith(OURS) and (outcome.repeats or not must_repeat)
        ]
        if found := race.speedup(peers):
            bars[position] = found
    return bars


def draw(races: Sequence[Race], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    fastest, repeating = _bars(races, False), _bars(races, True)
    series = [("over the fastest peer", "#1f5fa8", fastest)]
    if repeating != fastest:
        series.append(("over the fastest peer that repeats its bits", "#9cc0e6", repeating))
    height = BARS_HEIGHT / len(series)
    figure = Figure(figsize=(7.5, 1.2 + 0.21 * len(series) * len(races)), layout="constrained")
    axes = figure.subplots()
    for index, (label, color, bars) in enumerate(series):
        places = [position + (index + 0.5) * height - BARS_HEIGHT / 2 for position in bars]
        ratios = [ratio for _, ratio in bars.values()]
        drawn = axes.barh(places, ratios, height, color=color, label=label)
        labels = [f"{ratio:.2f}x {peer}" for peer, ratio in bars.values()]
        axes.bar_label(drawn, labels, padding=3, fontsize=8)
    axes.axvline(1, color="#555555", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(races)), [race.workload.name for race in races])
    axes.invert_yaxis()
    axes.margins(x=0.22, y=0.02)
    axes.set_xlabel("the peer's time over trueattn's")
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    if len(series) > 1:
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})
