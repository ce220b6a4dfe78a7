"""Reads a file of (source, target) pairs, one to a line. Run it on a file to see what it reads.

The two columns are separated by a tab, or by a comma, semicolon or bar as spreadsheets save them.
A header that names the columns "source" and "target" (or "input" and "output") is optional; with
one, they may stand among other columns in any order. JSON and JSON Lines use the same names.
"""

import codecs
import csv
import io
import json
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Pair = tuple[str, str]
Line = tuple[int, list[str]]

HEADINGS = (("source", "target"), ("input", "output"), ("src", "tgt"))
SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
END_OF_DOS_FILE = "\x1a"


def _decode(data: bytes, encoding: str | None) -> str:
    marked = (name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark))
    encoding = encoding or next(marked, "utf-8")
    advice = "name its encoding, as in --encoding cp1252 or --encoding utf-16-le"
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {encoding} text; {advice}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a NUL character; remove it, or {advice}")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return text.rstrip(END_OF_DOS_FILE)


def _tidy(text: str) -> str:
    """Removes differences that nobody sees: the form of accents and of spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"line {line} is not valid JSON: {error.msg}") from None


def _json_records(text: str) -> Iterator[Line]:
    if text.lstrip().startswith("["):
        records = list(enumerate(_parse_json(text, 1), 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        records = [(number, _parse_json(line, number)) for number, line in lines if line.strip()]
    for number, record in records:
        columns = _named_columns(list(record)) if isinstance(record, dict) else None
        cells = [list(record.values())[at] for at in columns or ()]
        if not cells or not all(isinstance(cell, str) for cell in cells):
            raise ValueError(f'record {number} lacks the strings "source" and "target"')
        yield number, cells


def _split(text: str, separator: str) -> list[Line]:
    """The lines that are not empty, with their numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        lines = [(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        if separator != "\t":
            raise ValueError(f"line {reader.line_num} is not valid CSV: {error}") from None
        # Quotes that no spreadsheet would write belong to the text.
        lines = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1)]
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in lines)
    return [(number, cells) for number, cells in stripped if any(cells)]


def _named_columns(cells: Sequence[str]) -> tuple[int, int] | None:
    names = [cell.strip().lower() for cell in cells]
    found = ((names.index(a), names.index(b)) for a, b in HEADINGS if a in names and b in names)
    return next(found, None)


def _under_header(lines: list[Line], columns: tuple[int, int], separator: str) -> Iterator[Line]:
    header = lines[0][1]
    width = max(at for at, name in enumerate(header) if name) + 1
    for number, cells in lines[1:]:
        if any(cells[width:]):
            raise ValueError(
                f"line {number} has more columns than the header; put text that contains a "
                f"{SEPARATORS[separator]} in double quotes"
            )
        if _named_columns(cells) != columns:
            yield number, [cells[at] if at < len(cells) else "" for at in columns]


def _table_lines(text: str, separator: str) -> list[Line]:
    lines = _split(text, separator)
    for at, (_, cells) in enumerate(lines):
        if columns := _named_columns(cells):
            return list(_under_header(lines[at:], columns, separator))
        if sum(map(bool, cells)) > 1:
            break  # Only titles may stand above a header.
    for number, cells in lines:
        if len(cells) < 2 or any(cells[2:]):
            raise ValueError(
                f"line {number} has {len(cells)} column(s); expected a source and a target with "
                f'a {SEPARATORS[separator]} between them, or a header with "source" and "target"'
            )
    return [(number, cells[:2]) for number, cells in lines]


def _separator(text: str) -> str:
    """The one that a header shows, else a tab, else the only one that gives two columns."""
    for line in text.split("\n"):
        for separator in SEPARATORS:
            if _named_columns([cell.strip(' \t"') for cell in line.split(separator)]):
                return separator
    if any("\t" in line.strip() for line in text.split("\n")):
        return "\t"
    fitting = [separator for separator in SEPARATORS if _gives_two_columns(text, separator)]
    if len(fitting) > 1:
        names = " or the ".join(SEPARATORS[separator] for separator in fitting)
        raise ValueError(f"the {names} could separate the columns; use tabs, or add a header")
    return fitting[0] if fitting else max(SEPARATORS, key=text.count)


def _gives_two_columns(text: str, separator: str) -> bool:
    try:
        return bool(_table_lines(text, separator))
    except ValueError:
        return False


def read_pairs(path: Path, encoding: str | None = None) -> list[Pair]:
    """Raises ValueError, naming the line, for anything that it would have to guess."""
    text = _decode(path.read_bytes(), encoding)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    pairs, unit = [], "record" if is_json else "line"
    for number, cells in _json_records(text) if is_json else _table_lines(text, _separator(text)):
        source, target = map(_tidy, cells)
        if not source or not target:
            raise ValueError(f"{unit} {number} has no {'target' if source else 'source'}")
        pairs.append((source, target))
    if not pairs:
        raise ValueError("the file holds no pairs")
    return pairs


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} FILE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(*read_pairs(Path(sys.argv[1])), sep="\n")
    except (OSError, ValueError) as problem:
        sys.exit(f"{sys.argv[1]}: {problem}")
