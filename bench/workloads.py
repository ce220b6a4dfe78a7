"""The problems that are timed: the named ones of workloads.json, or a one-line description."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CLASSES = ("plain", "masked", "hard", "decode", "real")
LAYOUTS = ("tokens", "heads")


@dataclass(frozen=True)
class Workload:
    """`bias` spells a trainable bias's shape: "1hqk" is (1, heads, q_len, kv_len).

    `window` is the left bound, `documents` are packed lengths, and `key_mask` hides a random tenth
    of each batch entry's keys. The last query stands at the last key. `layout` says which of the
    two axes comes first in memory, for trueattn and PyTorch; with None each has its own.
    """

    name: str
    kind: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    causal: bool = False
    window: int | None = None
    documents: tuple[int, ...] = ()
    dropout: float = 0.0
    bias: str | None = None
    key_mask: bool = False
    layout: str | None = None

    def __post_init__(self) -> None:
        for size in ("batch", "heads", "kv_heads", "q_len", "kv_len", "dim"):
            self._expect(size, getattr(self, size) > 0, "a positive integer")
        self._expect("kind", self.kind in CLASSES, f"one of {', '.join(CLASSES)}")
        self._expect("kv_heads", self.heads % self.kv_heads == 0, "a divisor of heads")
        self._expect("kv_len", self.kv_len >= self.q_len or not self.is_banded, "q_len or more")
        self._expect("window", (self.window or 0) >= 0, "0 or more")
        self._expect("dropout", 0 <= self.dropout < 1, "a probability in [0, 1)")
        self._expect("layout", self.layout in (None, *LAYOUTS), " or ".join(LAYOUTS))
        if self.bias is not None:
            is_shape = re.fullmatch("[b1][h1][q1][k1]", self.bias) is not None
            self._expect("bias", is_shape, "bhqk, with 1 for each shared axis")
        if self.documents:
            fills = min(self.documents) > 0 and sum(self.documents) == self.q_len == self.kv_len
            self._expect("documents", fills, "positive lengths that add up to q_len and kv_len")

    def _expect(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{field} is {getattr(self, field)!r}; expected {expected}")

    @property
    def is_banded(self) -> bool:
        return self.causal or self.window is not None

    @property
    def is_decoding(self) -> bool:
        return self.kind == "decode" or self.q_len == 1

    @property
    def q_offset(self) -> int:
        return self.kv_len - self.q_len

    @property
    def bias_shape(self) -> tuple[int, ...]:
        sizes = {"b": self.batch, "h": self.heads, "q": self.q_len, "k": self.kv_len, "1": 1}
        return tuple(sizes[axis] for axis in self.bias or "")

    def without_dropout(self) -> "Workload":
        return dataclasses.replace(self, dropout=0.0)


def _flag(text: str) -> bool:
    return bool(("false", "true").index(text))


_READERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("name", "class", "bias", "layout"), str),
    **dict.fromkeys(("batch", "heads", "kv_heads", "q_len", "kv_len", "dim", "window"), int),
    **dict.fromkeys(("causal", "key_mask"), _flag),
    "dropout": float,
    "documents": lambda text: [int(length) for length in text.split("+")],
}


def _class_of(fields: dict[str, Any]) -> str:
    if fields["q_len"] == 1:
        return "decode"
    if fields.get("bias") or fields.get("dropout"):
        return "hard"
    return "masked" if "window" in fields or "documents" in fields else "plain"


def _from_fields(fields: dict[str, Any]) -> Workload:
    fields = {"batch": 1, "heads": 1, "dim": 64, **fields}
    fields["kind"] = fields.pop("class", None) or _class_of(fields)
    fields["documents"] = tuple(fields.get("documents", ()))
    return Workload(**{"kv_heads": fields["heads"], "kv_len": fields["q_len"], **fields})


def parse(description: str) -> Workload:
    """Reads a line such as "heads=8,q_len=2048,dim=96,causal,documents=1500+548"."""
    fields: dict[str, Any] = {"name": description}
    for item in description.replace(",", " ").split():
        field, has_value, text = item.partition("=")
        if field not in _READERS:
            raise ValueError(f"{field!r} is not a field; expected one of {', '.join(_READERS)}")
        try:
            fields[field] = _READERS[field](text if has_value else "true")
        except ValueError:
            raise ValueError(f"{text!r} is not a value for {field}") from None
    if "q_len" not in fields:
        raise ValueError(f"{description!r} has no q_len")
    return _from_fields(fields)


def named(device: str) -> list[Workload]:
    """Real models' shapes come in both layouts."""
    entries = json.loads(Path(__file__).with_name("workloads.json").read_text())[device]
    return [
        _from_fields({**entry, "layout": layout})
        for entry in entries
        for layout in (LAYOUTS if entry["class"] == "real" else [None])
    ]


def select(wishes: Sequence[str], device: str) -> list[Workload]:
    """The workloads for some names, classes and descriptions; every named one for none."""
    known = named(device)
    chosen: list[Workload] = []
    for wish in wishes:
        matches = [parse(wish)] if "=" in wish else [w for w in known if wish in (w.name, w.kind)]
        if not matches:
            choices = ", ".join(dict.fromkeys([*CLASSES, *(w.name for w in known)]))
            raise ValueError(f"no workload is called {wish!r}; expected one of {choices}")
        chosen += matches
    return list(dict.fromkeys(chosen)) or known
