"""The public attention calls."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from trueattn._arguments import NAN_FOR_BAD_INDICES, read_flag, read_scalars
from trueattn._operands import INPUTS, Inputs, Scalars, replaced
from trueattn.torch import _shortcut
from trueattn.torch._distributed import dtensor
from trueattn.torch._functions.tracing import MaskMod, ScoreMod, with_functions
from trueattn.torch._operators import dropout_words
from trueattn.torch._operators.attention import attend_locally, record
from trueattn.torch._operators.inputs import read_inputs, split_offset, with_scale
from trueattn.torch._runtime import is_dtensor, is_on_tpu


class Options(TypedDict, total=False):
    """The keywords that do not change the result's type."""

    bias: Tensor | None
    mask: Tensor | None
    causal: bool
    window: tuple[int | None, int | None] | None
    q_offset: int | Tensor | None
    q_positions: Tensor | None
    q_lengths: int | Tensor | None
    kv_lengths: int | Tensor | None
    q_segment_ids: Tensor | None
    kv_segment_ids: Tensor | None
    scale: float | Tensor | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout: float
    seed: int | Tensor | None
    dropout_origin: Sequence[int | Tensor] | Tensor | None
    page_table: Tensor | None
    row_invariant: bool
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None


KEYWORDS = tuple(Options.__annotations__)


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: int | Tensor | None = None,
    q_positions: Tensor | None = None,
    q_lengths: int | Tensor | None = None,
    kv_lengths: int | Tensor | None = None,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    scale: float | Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    dropout_origin: Sequence[int | Tensor] | Tensor | None = None,
    return_lse: bool = False,
    page_table: Tensor | None = None,
    row_invariant: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact fused attention on CPU, CUDA or TPU tensors, with the same bits on every run.

    B stands for none to four batch axes of `q`; those of every other tensor broadcast to them.

    Args:
        q: Queries, (B, T, H, D), of bfloat16, float16, float32 or float64, with any strides.
        k: Keys, (B, S, G, D). Head h reads key head h // (H / G).
        v: Values, (B, S, G, E).
        bias: Added to the scores. Broadcasts to (B, H, T, S); q's type or float32. Trainable.
        mask: Boolean, broadcasts to (B, H, T, S). True means visible.
        causal: Key j is visible to the query at position p if j <= p.
        window: (left, right): key j is visible if p - left <= j <= p + right. None is no bound.
        q_offset: An int or (B). Query i stands at p = i + q_offset. If T != S, `causal`, `window`
            and `alibi_slopes` need this or `q_positions`.
        q_positions: (B, T), the positions p themselves.
        q_lengths: An int or (B). Queries from that index on are padding.
        kv_lengths: An int or (B). Keys from that index on are padding.
        q_segment_ids: (B, T). A key is visible if its id equals the query's.
        kv_segment_ids: (B, S).
        scale: Multiplies the products of q and k; 1 / sqrt(D) by default. A 0-d tensor may stand
            for the number, and is trainable.
        softcap: Turns a score x into softcap * tanh(x / softcap), before the bias.
        alibi_slopes: (B, H). Subtracts slope * abs(p - j). Trainable.
        sinks: (B, H). One more logit for each row, with no value. Trainable.
        dropout: The probability of dropping a weight. There is no training switch.
        seed: An int in [0, 2**64) or a 0-d tensor. None draws from the device's generator.
        dropout_origin: Where this call's (batch, head, query, key) start in a larger problem,
            whose dropout mask it then shares.
        return_lse: Also return the log of each row's denominator, which is differentiable.
        page_table: (B, P). `k` and `v` are then (pages, page size, G, D or E), key j of an entry is
            `k[page_table[b, j // size], j % size]`, and they have no gradient.
        row_invariant: A query's results have the same bits in the whole pass, in a chunk or alone,
            padded on the right, packed or paged. On the CPU they always have.
        score_mod: `score_mod(score, b, h, i, j)` replaces the logit of the query at position i and
            key j. It is written for 0-d tensors, and may index others, which get their gradients.
        mask_mod: `mask_mod(b, h, i, j)` says whether that pair is visible.

    Returns:
        The output, (B, T, H, E) in q's type, with zeros in rows that see no key. With
        `return_lse`, also the LSE, (B, H, T) in float32, or in float64 if q is.

    Raises:
        TypeError, ValueError: An argument is wrong. The message names it.
    """
    offset, q_offsets = split_offset(q_offset)
    given = Inputs(
        q, k, v, bias=bias, mask=mask, q_offsets=q_offsets, q_positions=q_positions,
        q_lengths=q_lengths, kv_lengths=kv_lengths, q_segment_ids=q_segment_ids,
        kv_segment_ids=kv_segment_ids, alibi_slopes=alibi_slopes, sinks=sinks,
        page_table=page_table,
    )  # fmt: skip
    numbers: tuple[Any, ...] = (causal, window, offset, scale, softcap, dropout, row_invariant)
    if score_mod is not None or mask_mod is not None or isinstance(scale, Tensor):
        try:
            given, numbers = with_functions(*with_scale(given, numbers), score_mod, mask_mod)
        except Exception as error:
            return _as_returned(_fail(error, q, k, v), return_lse)
    return _call(given, numbers, seed, dropout_origin, return_lse)


@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    kv_starts: Tensor | None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    kv_starts: Tensor | None,
    *,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    kv_starts: Tensor | None,
    *,
    return_lse: bool,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, Tensor]: ...
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    kv_starts: Tensor | None,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` on N sequences whose tokens lie one after another, in time linear in N.

    The result is that of the batch which padding each sequence would give, dropout included.

    Args:
        q: (tokens, H, D). Up to three batch axes may lead, here and in every other tensor.
        k: (key tokens, G, D), or pages as in `attention`.
        v: (key tokens, G, E), or pages.
        q_starts: N + 1 cumulative counts. Tokens outside the sequences are padding.
        kv_starts: The same for the keys. With `page_table`, (N, P), pass None and `kv_lengths`.
        return_lse: Also return the LSE, (H, tokens).
        **options: Those of `attention`, with N for B. `q_positions` and segment ids are packed like
            their tokens, and `bias` and `mask` are indexed within each sequence. By default
            `q_offset` is each sequence's keys less its queries. `dropout_origin` may be (N, 4).

    Raises:
        TypeError, ValueError: An argument is wrong. Bad starts, a page out of range and a bias that
            is too short raise in an eager call on the CPU, and elsewhere give NaN.
    """
    try:
        if q_starts is None:
            raise TypeError("q_starts is None; expected a tensor of N + 1 cumulative counts")
        given, numbers = split_options("packed_attention", KEYWORDS, q, k, v, dict(options))
    except Exception as error:
        return _as_returned(_fail(error, q, k, v), return_lse)
    given = replaced(given, q_starts=q_starts, kv_starts=kv_starts)
    return _call(given, numbers, options.get("seed"), options.get("dropout_origin"), return_lse)


def split_options(
    function: str, keywords: Collection[str], q: Any, k: Any, v: Any, options: dict[str, Any]
) -> tuple[Inputs[Any], tuple[Any, ...]]:
    """The arguments of `read_inputs` and of `read_scalars`."""
    for name in options:
        if name not in keywords:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    offset, q_offsets = split_offset(options.get("q_offset"))
    given = {**options, "q": q, "k": k, "v": v, "q_offset": q_offsets, "scale": None}
    inputs = Inputs(*[given.get(spec.keyword) for spec in INPUTS.values()])
    numbers = (
        options.get("causal", False),
        options.get("window"),
        offset,
        options.get("scale"),
        options.get("softcap"),
        options.get("dropout", 0.0),
        options.get("row_invariant", False),
    )
    return with_functions(
        *with_scale(inputs, numbers), options.get("score_mod"), options.get("mask_mod")
    )


def _as_returned(results: Sequence[Tensor], return_lse: Any) -> Tensor | tuple[Tensor, Tensor]:
    return (results[0], results[1]) if return_lse else results[0]


def _fail(error: Exception, q: Any, k: Any, v: Any) -> Sequence[Tensor]:
    if not (is_dtensor(q) or is_dtensor(k) or is_dtensor(v)):
        raise error
    return dtensor.fail(error, q, k, v)


def _call(
    given: Inputs[Any], numbers: tuple[Any, ...], seed: Any, origin: Any, return_lse: Any
) -> Tensor | tuple[Tensor, Tensor]:
    if return_lse is False and not torch.compiler.is_compiling():
        result: Any = _shortcut.attend(given, numbers, False)
        if result is not None:
            return record(given, *result) if type(result) is tuple else result
    try:
        inputs, scalars = read_inputs(given), read_scalars(*numbers)
        return_lse = read_flag("return_lse", return_lse)
    except Exception as error:
        results = _fail(error, given.q, given.k, given.v)
    else:
        # A compiled program gives the same on every device. A rank must not raise alone.
        has_indices = inputs.q_starts is not None or inputs.page_table is not None
        if has_indices and (torch.compiler.is_compiling() or is_dtensor(inputs.q)):
            scalars = replaced(scalars, flags=scalars.flags | NAN_FOR_BAD_INDICES)
        run = dtensor.attend if is_dtensor(inputs.q) else _attend
        results = run(inputs, scalars, seed, origin, return_lse)
    return _as_returned(results, return_lse)


def _attend(
    inputs: Inputs[Any], scalars: Scalars, seed: Any, origin: Any, lse: bool
) -> Sequence[Tensor]:
    q = inputs.q
    if is_on_tpu(q):
        from trueattn.torch._tpu.attention import attend  # It imports JAX.

        return attend(inputs, scalars, seed, origin, lse)  # type: ignore[no-any-return]
    return attend_locally(dropout_words.with_words(inputs, scalars, seed, origin), scalars, lse)
