"""The attention problems of the self-test. No length is a multiple of a tile."""

import math
from dataclasses import dataclass, replace

from trueattn import _native
from trueattn._arguments import Layout, read_scalars
from trueattn._expressions import Recorder
from trueattn._operands import (
    COTANGENTS,
    GRADIENTS,
    TRAINED,
    Inputs,
    Op,
    Outputs,
    Tangents,
    named,
    pick,
)
from trueattn._selftest.arrays import Array, array_of, expect_close, random_array
from trueattn._selftest.devices import Cpu, Device

_BATCH = 2
_BUCKETS = 9


def _functions(heads: int) -> tuple[int, ...]:
    """score + table[h, (j - i) % buckets], where j // 100 <= i // 100."""
    trace = Recorder()
    score, h, i, j = (trace.emit(x) for x in (Op.SCORE, Op.HEAD, Op.QUERY, Op.KEY))
    bucket = trace.emit(Op.FLOOR_REMAINDER, trace.emit(Op.SUBTRACT, j, i), trace.integer(_BUCKETS))
    bias = trace.emit(Op.LOAD_REAL, trace.index(bucket, _BUCKETS, trace.index(h, heads, -1)))
    trace.emit(Op.RETURN_SCORE, trace.emit(Op.ADD, score, bias))
    blocks = [trace.emit(Op.FLOOR_DIVIDE, x, trace.integer(100)) for x in (j, i)]
    trace.emit(Op.RETURN_MASK, trace.emit(Op.LESS_EQUAL, *blocks))
    return tuple(trace.words)


@dataclass(frozen=True)
class Problem:
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    ragged: bool = False  # The batch's last entry ends in padding.
    bias: bool = False
    dropout: float = 0.0
    masks: bool = False  # A boolean mask, segment ids and a window.
    softcap: float | None = None
    alibi_and_sinks: bool = False
    trains: bool = True
    packed: bool = False  # Each entry is a pack of three sequences.
    page_size: int | None = None
    row_invariant: bool = False
    functions: bool = False
    tangents: bool = False  # Each pass after the first is its tangent.

    def inputs(self, dtype: str) -> dict[str, Array]:
        keys: tuple[int, ...] = (_BATCH, self.kv_len, self.kv_heads, self.dim)
        if self.page_size is not None:
            keys = (_BATCH * self.kv_len // self.page_size, self.page_size, *keys[2:])
        shapes = {"q": (_BATCH, self.q_len, self.heads, self.dim), "k": keys, "v": keys}
        if self.bias:
            shapes["bias"] = (self.heads, self.q_len, self.kv_len)
        arrays = {name: random_array(name, dtype, shape) for name, shape in shapes.items()}
        for side, length in (("q", self.q_len), ("kv", self.kv_len)):
            if self.ragged:
                lengths = [length, math.ceil(0.7 * length)]
                arrays[f"{side}_lengths"] = array_of("int32", (_BATCH,), lengths)
            if self.packed:
                starts = [0, 1, math.ceil(0.4 * length), length - 9]
                arrays[f"{side}_starts"] = array_of("int32", (len(starts),), starts)
            if self.masks:
                ids = [token // 190 for token in range(length)]
                arrays[f"{side}_segment_ids"] = array_of("int32", (length,), ids)
        if self.page_size is not None:
            pages = list(reversed(range(keys[0])))
            arrays["page_table"] = array_of("int32", (_BATCH, len(pages) // _BATCH), pages)
        if self.masks:
            arrays["mask"] = random_array("mask", "bool", (_BATCH, 1, self.q_len, self.kv_len))
        if self.alibi_and_sinks:
            slopes = [2.0 ** -(head + 4) for head in range(self.heads)]
            arrays["alibi_slopes"] = array_of("float32", (self.heads,), slopes)
            arrays["sinks"] = random_array("sinks", "float32", (self.heads,))
        if self.functions:
            arrays["real_tables"] = random_array("real_tables", "float32", (self.heads * _BUCKETS,))
        return arrays

    def __call__(self, dtype: str, device: Device) -> dict[str, Layout]:
        """Runs the passes, and returns the results that back ends must agree on."""
        arrays = {name: device.put(array) for name, array in self.inputs(dtype).items()}
        if self.dropout:
            arrays |= self._dropout_words(device)
        inputs = Inputs(**arrays)
        window = (150, 90) if self.masks else None
        offset = None if self.packed else self.kv_len - self.q_len
        scalars = read_scalars(
            self.causal, window, offset, None, self.softcap, self.dropout, self.row_invariant
        )
        if self.functions:
            scalars = scalars._replace(expressions=_functions(self.heads))
        shape, rows = tuple(inputs.q.shape), (_BATCH, self.heads, self.q_len)

        def new_outputs(row_stats: Layout | None = None) -> Outputs[Layout]:
            residue = None if dtype == "float32" else device.empty(dtype, shape)
            out, lse = device.empty(dtype, shape), device.empty("float32", rows)
            return Outputs(out=out, out_residue=residue, lse=lse, row_stats=row_stats)

        outputs = new_outputs(device.empty("float32", (*rows, 2)))
        _native.attention_forward(inputs, scalars, outputs, device.context)
        results = named(("out", "lse"), (outputs.out, outputs.lse))
        if not self.trains:
            return results

        # Only the portable kernels train slopes.
        trained = [x for x in TRAINED if x in arrays and (self.tangents or x != "alibi_slopes")]
        like = {name: (arrays[name].dtype, tuple(arrays[name].shape)) for name in trained}
        directions: tuple[Tangents[Layout], ...] = ()
        if self.tangents:
            moves = {f"t_{x}": device.put(random_array(f"t_{x}", *like[x])) for x in trained}
            first, second = new_outputs(), new_outputs()
            along = Tangents(**moves)
            _native.attention_tangent(inputs, scalars, outputs, (along,), first, device.context)
            along = along._replace(
                t_out=first.out, t_out_residue=first.out_residue, t_lse=first.lse
            )
            _native.attention_tangent(
                inputs, scalars, outputs, (along, along), second, device.context
            )
            results |= named(("t_out", "t_lse", "second_t_out"), (first.out, first.lse, second.out))
            directions = (along,)

        gradients = {f"d_{name}": device.empty(*like[name]) for name in trained}
        d_out = device.put(random_array("d_out", dtype, shape))
        fields = pick(COTANGENTS + GRADIENTS, gradients | {"d_out": d_out})
        _native.attention_backward(inputs, scalars, outputs, fields, directions, device.context)
        return results | gradients

    def _dropout_words(self, device: Device) -> dict[str, Layout]:
        words = {
            f"{side}_dropout_words": device.empty("int32", (_BATCH, self.heads, length, 2))
            for side, length in (("q", self.q_len), ("kv", self.kv_len))
        }
        _native.dropout_words((*words.values(), *[None] * 4), 7, (0, 0, 0, 0), 0, device.context)
        return words


TRAINING = {
    # More tiles than an H100 has multiprocessors, so that a block goes on to a second one.
    "causal": Problem(653, 653, 12, 4, 128, causal=True, ragged=True),
    # Without dropout's words a bias tile is handed back sooner, so each has its own problem.
    "bias": Problem(333, 517, 4, 4, 64, bias=True),
    "bias-dropout": Problem(333, 517, 4, 2, 64, ragged=True, bias=True, dropout=0.2),
    "masks": Problem(411, 411, 4, 1, 64, masks=True, softcap=5.0, alibi_and_sinks=True),
    "packed": Problem(397, 461, 4, 2, 128, causal=True, packed=True),
    "functions": Problem(269, 333, 2, 2, 64, functions=True),
}
TANGENTS = replace(TRAINING["bias-dropout"], alibi_and_sinks=True, softcap=5.0, tangents=True)
DECODING = Problem(1, 1500, 8, 2, 128, causal=True, ragged=True, trains=False)
ROW_INVARIANT = {
    "paged-decoding": replace(DECODING, page_size=12, row_invariant=True),
    "paged-prefill": replace(DECODING, q_len=70, page_size=12, row_invariant=True),
}


def check_cpu() -> None:
    """Holds the CPU back end, which the GPUs are compared with, to the plain formula."""
    problem = Problem(37, 37, 1, 1, 16, causal=True, trains=False)
    q, k, v = (_rows(problem.inputs("float32")[name]) for name in "qkv")
    exact = []
    for query, row in enumerate(q):
        seen = range(query - query % problem.q_len, query + 1)
        scores = (sum(map(float.__mul__, row, k[key])) for key in seen)
        weights = [math.exp(score / math.sqrt(problem.dim)) for score in scores]
        for column in zip(*(v[key] for key in seen), strict=True):
            exact.append(sum(map(float.__mul__, weights, column)) / sum(weights))
    with Cpu() as cpu:
        out = cpu.get(problem("float32", cpu)["out"])
    expect_close("out", out, array_of("float32", out.shape, exact), "float32")


def _rows(array: Array) -> list[list[float]]:
    values, size = array.values(), array.shape[-1]
    return [list(values[start : start + size]) for start in range(0, len(values), size)]
