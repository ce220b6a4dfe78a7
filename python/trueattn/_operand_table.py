"""Written by scripts/generate-tables from src/formulas/attention/operands.h and include/trueattn/functions.h."""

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
    "sinks": InputSpec("sinks", "h", "float", "optional", "softmax", "trained", "once"),
    "q_dropout_words": InputSpec("q_dropout_words", "hT2", "words", "dropout", "softmax", "none", "stays"),
    "kv_dropout_words": InputSpec("kv_dropout_words", "hS2", "words", "dropout", "softmax", "none", "travels"),
    "q_starts": InputSpec("q_starts", "M", "index", "optional", "layout", "none", "never"),
    "kv_starts": InputSpec("kv_starts", "M", "index", "optional", "layout", "none", "never"),
    "page_table": InputSpec("page_table", "P", "index", "optional", "layout", "none", "never"),
    "real_tables": InputSpec("real_tables", "R", "float", "function", "function", "trained", "stays"),
    "integer_tables": InputSpec("integer_tables", "I", "index", "function", "function", "none", "stays"),
    "bool_tables": InputSpec("bool_tables", "F", "bool", "function", "function", "none", "stays"),
    "entry_numbers": InputSpec("entry_numbers", "", "index", "function", "function", "none", "stays"),
    "head_origin": InputSpec("head_origin", "", "index", "function", "function", "none", "stays"),
    "key_origin": InputSpec("key_origin", "", "index", "function", "function", "none", "key_origin"),
    "alibi_slopes": InputSpec("alibi_slopes", "h", "float", "optional", "distance", "trained", "stays"),
    "scales": InputSpec("scale", "", "float", "optional", "score", "refused", "stays"),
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
    "expressions",
    "constants",
    "real_tables",
    "integer_tables",
    "bool_tables",
    "entry_numbers",
    "head_origin",
    "key_origin",
    "scales",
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
    sinks: Array | None = None
    q_dropout_words: Array | None = None
    kv_dropout_words: Array | None = None
    q_starts: Array | None = None
    kv_starts: Array | None = None
    page_table: Array | None = None
    real_tables: Array | None = None
    integer_tables: Array | None = None
    bool_tables: Array | None = None
    entry_numbers: Array | None = None
    head_origin: Array | None = None
    key_origin: Array | None = None
    alibi_slopes: Array | None = None
    scales: Array | None = None


class Outputs(NamedTuple, Generic[Array]):
    out: Array
    out_residue: Array | None = None
    lse: Array | None = None
    row_stats: Array | None = None


class Tangents(NamedTuple, Generic[Array]):
    t_out: Array | None = None
    t_out_residue: Array | None = None
    t_lse: Array | None = None
    t_d_out: Array | None = None
    t_d_lse: Array | None = None
    t_q: Array | None = None
    t_k: Array | None = None
    t_v: Array | None = None
    t_bias: Array | None = None
    t_sinks: Array | None = None
    t_real_tables: Array | None = None
    t_alibi_slopes: Array | None = None


class Scalars(NamedTuple):
    flags: int = 0
    q_offset: int = 0
    window_left: int = 0
    window_right: int = 0
    scale: float = 0.0
    softcap: float = 0.0
    dropout: float = 0.0
    expressions: tuple[int, ...] = ()
    constants: tuple[float, ...] = ()


class Op:
    SCORE = 1
    BATCH = 2
    HEAD = 3
    QUERY = 4
    KEY = 5
    INTEGER = 6
    REAL = 7
    ADD = 8
    SUBTRACT = 9
    MULTIPLY = 10
    DIVIDE = 11
    FLOOR_DIVIDE = 12
    FLOOR_REMAINDER = 13
    TRUNC_DIVIDE = 14
    TRUNC_REMAINDER = 15
    POWER = 16
    MINIMUM = 17
    MAXIMUM = 18
    LESS = 19
    LESS_EQUAL = 20
    EQUAL = 21
    NOT_EQUAL = 22
    AND = 23
    OR = 24
    XOR = 25
    SHIFT_LEFT = 26
    SHIFT_RIGHT = 27
    NEGATE = 28
    ABS = 29
    FLOOR = 30
    STOP_GRADIENT = 31
    TO_REAL = 32
    EXP = 33
    EXP2 = 34
    EXPM1 = 35
    LOG = 36
    LOG2 = 37
    LOG1P = 38
    SQRT = 39
    RSQRT = 40
    TANH = 41
    SIGMOID = 42
    ERF = 43
    SIN = 44
    COS = 45
    TO_INTEGER = 46
    WRAP = 47
    WHERE = 48
    INDEX = 49
    LOAD_REAL = 50
    LOAD_INTEGER = 51
    LOAD_BOOL = 52
    RETURN_SCORE = 53
    RETURN_MASK = 54
