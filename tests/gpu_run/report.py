"""report.json and report.md. A folder gathers the stages of several runs: the latest of each."""

import json
from pathlib import Path
from typing import Any

from gpu_run.steps import Outcome


class Report:
    """Written anew after each step, so that an interrupted run leaves one too."""

    def __init__(self, folder: Path) -> None:
        self.path, self._json = folder / "report.md", folder / "report.json"
        self._data: dict[str, Any] = {"gpu": "not reached", "stages": {}}
        if self._json.exists():
            self._data = json.loads(self._json.read_text())

    def set_gpu(self, description: str) -> None:
        print(f"GPU: {description}", flush=True)
        self._data["gpu"] = description
        self._write()

    def begin(self, stage: str) -> None:
        self._data["stages"][stage] = []

    def add(self, stage: str, outcome: Outcome) -> None:
        step = outcome.step
        print(f"{step.name}: {outcome.verdict} in {outcome.seconds:.0f} s", flush=True)
        if not outcome.is_good:
            print(*(f"    {line}" for line in outcome.tail[-12:]), sep="\n", flush=True)
        record = {
            "step": step.name,
            "verdict": outcome.verdict,
            "seconds": round(outcome.seconds, 1),
            "command": str(step),
            "output": outcome.tail,
        }
        if step.figures and (step.figures / "report.json").exists():
            record["figures"] = json.loads((step.figures / "report.json").read_text())
        self._data["stages"][stage].append(record)
        self._write()

    def _write(self) -> None:
        records = [record for stage in self._data["stages"].values() for record in stage]
        lines = ["# GPU report", "", f"GPU: {self._data['gpu']}", ""]
        lines += ["| Step | Result | Seconds | Command |", "|---|---|---|---|"]
        for x in records:
            step = f"[{x['step']}]({x['step']}.log)"
            lines += [f"| {step} | {x['verdict']} | {x['seconds']:.0f} | `{x['command']}` |"]
        for x in records:
            lines += ["", f"## {x['step']}", "", "```", *x["output"], "```"]
            if "figures" in x:
                lines += ["", f"[Its figures]({x['step']}/report.md)"]
        self.path.write_text("\n".join(lines) + "\n")
        unfinished = self._json.with_suffix(".part")
        unfinished.write_text(json.dumps(self._data, indent=1))
        unfinished.replace(self._json)
