"""Written by scripts/generate-tables from src/formulas/attention/operands.h."""

# fmt: off
# ruff: noqa: E501

from typing import Generic, NamedTuple, TypeVar

Array = TypeVar("Array")


class InputSpec(NamedTuple):
    keyword: str
    axes: str
    types: str
    presence: str
    role: str
    derivative: str
    ring: str


INPUTS = {
    "q": InputSpec("q", "THD", "float", "required", "matmul", "trained", "stays"),
    "k": InputSpec("k", "SGD", "like_q", "required", "matmul", "trained", "travels"),
    "v": InputSpec("v", "SGE", "like_q", "required", "matmul", "trained", "travels"),
    "bias": InputSpec("bias", "hts", "like_q_or_float32", "optional", "score", "trained", "columns"),
    "mask": InputSpec("mask", "hts", "bool", "optional", "visibility", "none", "columns"),
    "q_offsets": InputSpec("q_offset", "", "index", "optional", "visibility", "none", "position"),
    "q_positions": InputSpec("q_positions", "T", "index", "optional", "visibility", "none", "position"),
    "q_lengths": InputSpec("q_lengths", "", "index", "optional", "visibility", "none", "query_count"),
    "kv_lengths": InputSpec("kv_lengths", "", "index", "optional", "visibility", "none", "key_count"),
    "q_segment_ids": InputSpec("q_segment_ids", "T", "index", "optional", "visibility", "none", "stays"),
    "kv_segment_ids": InputSpec("kv_segment_ids", "S", "index", "optional", "visibility", "none", "travels"),
    "alibi_slopes": InputSpec("alibi_slopes", "h", "float", "optional", "distance", "refused", "stays"),
    "sinks": InputSpec("sinks", "h", "float", "optional", "softmax", "trained", "once"),
    "q_dropout_words": InputSpec("q_dropout_words", "hT2", "words", "dropout", "softmax", "none", "stays"),
    "kv_dropout_words": InputSpec("kv_dropout_words", "hS2", "words", "dropout", "softmax", "none", "travels"),
    "q_starts": InputSpec("q_starts", "M", "index", "optional", "layout", "none", "never"),
    "kv_starts": InputSpec("kv_starts", "M", "index", "optional", "layout", "none", "never"),
    "page_table": InputSpec("page_table", "P", "index", "optional", "layout", "none", "never"),
}


class OutputSpec(NamedTuple):
    axes: str
    types: str
    derivative: str


OUTPUTS = {
    "out": OutputSpec("THE", "like_q", "trained"),
    "out_residue": OutputSpec("THE", "like_q", "none"),
    "lse": OutputSpec("HT", "sum", "trained"),
    "row_stats": OutputSpec("HT2", "sum", "none"),
}

# The inputs and the scalars, in the order in which they were added.
FIELDS = (
    "q",
    "k",
    "v",
    "bias",
    "mask",
    "q_offsets",
    "q_positions",
    "q_lengths",
    "kv_lengths",
    "q_segment_ids",
    "kv_segment_ids",
    "alibi_slopes",
    "sinks",
    "q_dropout_words",
    "kv_dropout_words",
    "flags",
    "q_offset",
    "window_left",
    "window_right",
    "scale",
    "softcap",
    "dropout",
    "q_starts",
    "kv_starts",
    "page_table",
)


class Inputs(NamedTuple, Generic[Array]):
    q: Array
    k: Array
    v: Array
    bias: Array | None = None
    mask: Array | None = None
    q_offsets: Array | None = None
    q_positions: Array | None = None
    q_lengths: Array | None = None
    kv_lengths: Array | None = None
    q_segment_ids: Array | None = None
    kv_segment_ids: Array | None = None
    alibi_slopes: Array | None = None
    sinks: Array | None = None
    q_dropout_words: Array | None = None
    kv_dropout_words: Array | None = None
    q_starts: Array | None = None
    kv_starts: Array | None = None
    page_table: Array | None = None


class Outputs(NamedTuple, Generic[Array]):
    out: Array
    out_residue: Array | None = None
    lse: Array | None = None
    row_stats: Array | None = None


class Scalars(NamedTuple):
    flags: int = 0
    q_offset: int = 0
    window_left: int = 0
    window_right: int = 0
    scale: float = 0.0
    softcap: float = 0.0
    dropout: float = 0.0
