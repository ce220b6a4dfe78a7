"""Tables, printed as Markdown while they are measured and saved as Markdown and JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Table:
    """`columns` maps each heading to a format with a width, such as "<12" or ">8.2f".

    A row maps headings to values. A missing value or None leaves the cell empty, and other keys
    reach only the JSON report. `rows` may be a generator: each is printed when it arrives.
    """

    title: str
    columns: Mapping[str, str]
    rows: Iterable[Row]
    note: str = ""


def _layout(heading: str, spec: str) -> tuple[str, int, str]:
    """Splits a column's format into alignment, width and the format of a number."""
    number = spec[1:].lstrip("0123456789")
    width = int(spec[1:].removesuffix(number))
    return spec[0], max(width, len(heading), 3), number


def _cell(value: object, align: str, width: int, number: str) -> str:
    if value is None:
        text = ""
    elif isinstance(value, bool):
        text = "yes" if value else "no"
    elif isinstance(value, str):
        text = value.replace("|", "/")
    else:
        text = format(value, number)
    return format(text, f"{align}{width}")


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


class Report:
    """Prints tables and, given a folder, keeps report.md and report.json there up to date."""

    def __init__(self, setting: Mapping[str, str], folder: Path | None) -> None:
        self._setting = setting
        self._folder = folder
        self._lines: list[str] = []
        self._tables: list[dict[str, Any]] = []
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        self._print(["# trueattn benchmark", "", *(f"- {k}: {v}" for k, v in setting.items())])

    def add(self, table: Table) -> None:
        layouts = {name: _layout(name, spec) for name, spec in table.columns.items()}
        rules = ("-" * (w - 1) + (":" if a == ">" else "-") for a, w, _ in layouts.values())
        headings = (_cell(name, *layout) for name, layout in layouts.items())
        self._print(["", f"## {table.title}", "", _line(headings), _line(rules)])
        rows: list[Row] = []
        self._tables.append({"title": table.title, "note": table.note, "rows": rows})
        for row in table.rows:
            rows.append(row)
            self._print([_line(_cell(row.get(name), *layout) for name, layout in layouts.items())])
        if table.note:
            self._print(["", table.note])

    def _print(self, lines: Sequence[str]) -> None:
        print(*lines, sep="\n", flush=True)
        self._lines += lines
        # Saved after every row, so that a run that is cut short keeps what it measured.
        if self._folder:
            content = {"setting": self._setting, "tables": self._tables}
            (self._folder / "report.md").write_text("\n".join([*self._lines, ""]), "utf-8")
            (self._folder / "report.json").write_text(json.dumps(content, indent=1), "utf-8")
