"""Reads a file of (source, target) pairs, one to a line. Run it on a file to see what it reads.

The two columns are separated by a tab, or by a comma, semicolon or bar as spreadsheets save them.
A header that names the columns "source" and "target" (or "input" and "output") is optional; with
one, they may stand among other columns in any order. JSON and JSON Lines use the same names.
"""

import argparse
import codecs
import csv
import io
import json
import re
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


def _hides_rows(lines: list[str], cells: list[str], separator: str, width: int) -> bool:
    """Whether one quoted row could as well be several, with a stray quote in the first and last."""
    if len(lines) == 1:
        return False
    if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        return True
    # A comma in prose has a space after it. That tells it apart if the separating ones have none.
    unspaced = re.compile(re.escape(separator) + r"\S")
    if unspaced.search("\n".join(lines)) and not any(map(unspaced.search, cells)):
        return False
    rows = [[cell.strip(' "') for cell in line.split(separator)] for line in lines if line.strip()]
    return all(len(row) >= width and sum(map(bool, row)) > 1 for row in rows)


def _quoted_rows(text: str, separator: str, is_sure: bool) -> Iterator[Line]:
    """The rows as spreadsheets write them, each with the number of its first line."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    lines, first, columns = text.split("\n"), 1, None
    try:
        for cells in reader:
            # A pair may leave out the columns that come after its source and target.
            columns = columns or _named_columns(cells)
            width = max(columns) + 1 if columns else len(cells)
            own_lines = lines[first - 1 : reader.line_num]
            if not is_sure and _hides_rows(own_lines, cells, separator, width):
                raise ValueError(
                    f"line {first} opens a quotation that closes on line {reader.line_num}; pass "
                    "--quotes text if each line is a pair, or --quotes cells if they are one"
                )
            yield first, cells
            first = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {first} is not valid CSV: {error}") from None


def _split(text: str, separator: str, quotes: str | None) -> list[Line]:
    """The lines that are not empty, with their numbers."""
    lines = [(number, line.split(separator)) for number, line in enumerate(text.split("\n"), 1)]
    if quotes != "text":
        try:
            lines = list(_quoted_rows(text, separator, is_sure=quotes == "cells"))
        except csv.Error as error:
            # Between tabs, quotes that no spreadsheet would write belong to the text.
            if separator != "\t" or quotes == "cells":
                raise ValueError(f"{error}; if quotes are part of it, pass --quotes text") from None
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


def _table_lines(text: str, separator: str, quotes: str | None) -> list[Line]:
    lines = _split(text, separator, quotes)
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


def _separator(text: str, quotes: str | None) -> str:
    """The one that a header shows, else a tab, else the only one that gives two columns."""
    for line in text.split("\n"):
        for separator in SEPARATORS:
            if _named_columns([cell.strip(' \t"') for cell in line.split(separator)]):
                return separator
    if any("\t" in line.strip() for line in text.split("\n")):
        return "\t"
    fitting = [mark for mark in SEPARATORS if _gives_two_columns(text, mark, quotes)]
    if len(fitting) > 1:
        names = " or the ".join(SEPARATORS[separator] for separator in fitting)
        raise ValueError(f"the {names} could separate the columns; use tabs, or add a header")
    return fitting[0] if fitting else max(SEPARATORS, key=text.count)


def _gives_two_columns(text: str, separator: str, quotes: str | None) -> bool:
    try:
        return bool(_table_lines(text, separator, quotes))
    except ValueError:
        return False


def read_pairs(path: Path, encoding: str | None = None, quotes: str | None = None) -> list[Pair]:
    """Raises ValueError, naming the line, for anything that it would have to guess."""
    text = _decode(path.read_bytes(), encoding)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    pairs, unit = [], "record" if is_json else "line"
    lines = _json_records(text) if is_json else _table_lines(text, _separator(text, quotes), quotes)
    for number, cells in lines:
        source, target = map(_tidy, cells)
        if not source or not target:
            raise ValueError(f"{unit} {number} has no {'target' if source else 'source'}")
        pairs.append((source, target))
    if not pairs:
        raise ValueError("the file holds no pairs")
    return pairs


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", help="of the file, if it is not Unicode")
    parser.add_argument(
        "--quotes",
        choices=("text", "cells"),
        help="whether double quotes in the file are part of the text or enclose cells, if in doubt",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    add_reading_options(parser)
    args = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(*read_pairs(args.file, args.encoding, args.quotes), sep="\n")
    except (OSError, ValueError) as problem:
        sys.exit(f"{args.file}: {problem}")


if __name__ == "__main__":
    main()
