"""The public attention calls."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from trueattn._arguments import read_flag
from trueattn._arrays import Arrays
from trueattn._operands import Inputs, form_of
from trueattn.jax import _derivatives  # noqa: F401
from trueattn.jax._backends.choice import chosen_name
from trueattn.jax._call import Call, operand_axes, spec_of
from trueattn.jax._functions.tracing import MaskMod, ScoreMod
from trueattn.jax._inputs import entry_numbers, entry_origins, read_arguments, seed_words
from trueattn.jax._primitives import bind, forward_p
from trueattn.jax._validation import check_indices, validate

Operand: TypeAlias = Array | NDArray[Any]
Integer: TypeAlias = int | np.integer[Any] | Operand


class Options(TypedDict, total=False):
    """The keywords that do not change the result's type."""

    bias: Operand | None
    mask: Operand | None
    causal: bool
    window: tuple[int | None, int | None] | None
    q_offset: Integer | None
    q_positions: Operand | None
    q_lengths: Integer | None
    kv_lengths: Integer | None
    q_segment_ids: Operand | None
    kv_segment_ids: Operand | None
    scale: float | Operand | None
    softcap: float | None
    alibi_slopes: Operand | None
    sinks: Operand | None
    dropout: float
    seed: Integer | None
    dropout_origin: Sequence[Integer] | Operand | None
    page_table: Operand | None
    row_invariant: bool
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None


@overload
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Array: ...
@overload
def attention(
    q: Operand, k: Operand, v: Operand, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Operand, k: Operand, v: Operand, *, return_lse: bool, **options: Unpack[Options]
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    bias: Operand | None = None,
    mask: Operand | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: Integer | None = None,
    q_positions: Operand | None = None,
    q_lengths: Integer | None = None,
    kv_lengths: Integer | None = None,
    q_segment_ids: Operand | None = None,
    kv_segment_ids: Operand | None = None,
    scale: float | Operand | None = None,
    softcap: float | None = None,
    alibi_slopes: Operand | None = None,
    sinks: Operand | None = None,
    dropout: float = 0.0,
    seed: Integer | None = None,
    dropout_origin: Sequence[Integer] | Operand | None = None,
    return_lse: bool = False,
    page_table: Operand | None = None,
    row_invariant: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """Exact fused attention on any of JAX's platforms, with the same bits on every run.

    It works under `jit`, `vmap`, `remat`, `scan`, `shard_map` and any two of `grad` and `jvp`, and
    with batch, heads or queries sharded. B stands for none to four batch axes of `q`, those that
    `vmap` adds included; the batch axes of every other array broadcast to them.

    Args:
        q: Queries, (B, T, H, D), of bfloat16, float16, float32 or float64.
        k: Keys, (B, S, G, D); G divides H, and consecutive heads share a key head.
        v: Values, (B, S, G, E).
        bias: A trainable term of the scores, in q's type or float32; broadcasts to (B, H, T, S).
        mask: Booleans that broadcast to (B, H, T, S), True where a key is visible.
        causal: The query at position p sees the keys j <= p. Static.
        window: (left, right): it sees keys p - left to p + right. None is no bound. Static.
        q_offset: An int or (B), which puts query i at p = i + q_offset. `causal`, `window` and
            `alibi_slopes` need this or `q_positions` if T != S.
        q_positions: (B, T): each query's p.
        q_lengths: An int or (B): how many queries come before the padding.
        kv_lengths: An int or (B): how many keys come before the padding.
        q_segment_ids: (B, T). A query sees the keys that have its id.
        kv_segment_ids: (B, S).
        scale: The factor of q . k, by default 1 / sqrt(D). It may be traced, and is trainable.
        softcap: Bends a score x to softcap * tanh(x / softcap), before the bias. Static.
        alibi_slopes: (B, H): each score loses slope * abs(p - j). Trainable.
        sinks: (B, H): a trainable logit that joins each row and has no value.
        dropout: The probability that a weight is dropped. Static.
        seed: Needed if dropout > 0: a PRNG key, an int in [0, 2**64) or a 0-d integer array.
        dropout_origin: The (batch, head, query, key) at which this call starts within a larger
            one, so that both drop the same weights.
        return_lse: Also return the log of each row's denominator. It is differentiable.
        page_table: (B, P). `k` and `v` are then (pages, page size, G, D or E), key j of an entry is
            `k[page_table[b, j // size], j % size]`, and they have no gradient.
        row_invariant: A query's results have the same bits in the whole pass, in a chunk or alone,
            padded on the right, packed or paged. It needs the native back end. Static.
        score_mod: `score_mod(score, b, h, i, j)` gives a new logit for the query at position i and
            key j. It is written for scalars, and may index arrays, which are differentiable.
        mask_mod: `mask_mod(b, h, i, j)` is True where that pair is visible.

    Returns:
        The output, (B, T, H, E) in q's type; a row that sees no key is 0. With `return_lse`, also
        the LSE, (B, H, T) in float32, or in float64 if q is.

    Raises:
        TypeError, ValueError: While tracing, if an argument is wrong. The message names it.
        NotImplementedError: For a third derivative.
    """
    return attend(locals())


@overload
def packed_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    q_starts: Operand,
    kv_starts: Operand | None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Array: ...
@overload
def packed_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    q_starts: Operand,
    kv_starts: Operand | None,
    *,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...
@overload
def packed_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    q_starts: Operand,
    kv_starts: Operand | None,
    *,
    return_lse: bool,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]: ...
def packed_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    q_starts: Operand,
    kv_starts: Operand | None,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """`attention` on N sequences whose tokens lie one after another, in time linear in N.

    The result is that of the batch which padding each sequence would give, dropout included.

    Args:
        q: (tokens, H, D). Up to three batch axes may lead, here and in every other array.
        k: (key tokens, G, D), or pages as in `attention`.
        v: (key tokens, G, E), or pages.
        q_starts: N + 1 cumulative counts. Tokens outside the sequences are padding.
        kv_starts: The same for the keys. With `page_table`, (N, P), pass None and `kv_lengths`.
        return_lse: Also return the LSE, (H, tokens).
        options: Those of `attention`, with N for B. `q_positions` and segment ids are packed like
            their tokens, and `bias` and `mask` are indexed within each sequence. By default
            `q_offset` is each sequence's keys less its queries. `dropout_origin` may be (N, 4).

    Raises:
        TypeError, ValueError: An argument is wrong. Bad starts, a page out of range and a bias that
            is too short raise if those arrays are on the host and not traced, and else give NaN.
    """
    check_keywords("packed_attention", options)
    if q_starts is None:
        raise TypeError("q_starts is None; expected an array of N + 1 cumulative counts")
    arrays = {"q": q, "k": k, "v": v, "q_starts": q_starts, "kv_starts": kv_starts}
    return attend({**arrays, "return_lse": return_lse, **options})


def check_keywords(function: str, options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")


def attend(
    arguments: Mapping[str, Any], shared_dropout: bool = False, results: tuple[str, ...] = ()
) -> Any:
    """`attention`, given its arguments by name.

    With `shared_dropout`, all batch entries and heads drop what the first does. `results` names
    other outputs of the C ABI to return, starting with "out".
    """
    arrays, scalars = read_arguments(arguments)
    check_indices(arrays, scalars)
    results = results or results_of(arguments)
    call = Call(scalars, (), results, chosen_name(), shared_dropout=shared_dropout)
    return as_returned(run(arrays, call), call)


def as_returned(results: Arrays, call: Call) -> Any:
    return tuple(results[name] for name in call.results) if len(results) > 1 else results["out"]


def results_of(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    return_lse = read_flag("return_lse", arguments.get("return_lse", False))
    return ("out", "lse") if return_lse else ("out",)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def run(arrays: Arrays, call: Call) -> Arrays:
    validate(arrays, call.scalars)
    return run_checked(arrays, call)


def run_checked(arrays: Arrays, call: Call) -> Arrays:
    return bind(forward_p, call, operands_of(arrays, call), call.results)


def operands_of(arrays: Arrays, call: Call) -> Arrays:
    """The inputs as the primitives take them."""
    batch, form = arrays["q"].shape[:-3], form_of(arrays)
    operands = {name: _settled(name, arrays[name]) for name in Inputs._fields if name in arrays}
    entries = (*batch, arrays["q_starts"].shape[-1] - 1) if form.packed else batch
    if call.scalars.expressions:
        operands["entry_numbers"] = entry_numbers(entries)
    if "seed" in arrays:
        operands["seeds"] = seed_words(arrays["seed"])
        operands["origins"] = entry_origins(
            arrays["origin"], () if call.shared_dropout else entries
        )
    for name, array in operands.items():
        operands[name] = lax.expand_dims(
            array, range(len(batch) + len(operand_axes(name, form)) - array.ndim)
        )
    return operands


def _settled(name: str, array: Array) -> Array:
    """The array, with no sum over a mesh axis pending in it or in its gradient."""
    aval = jax.typeof(array)
    if pending := aval.sharding.spec.unreduced | aval.manual_axis_type.unreduced:
        raise ValueError(f"{name} is unreduced over {set(pending)}; expected its sum")
    if aval.sharding.spec.reduced:
        plain = NamedSharding(aval.sharding.mesh, PartitionSpec(*spec_of(aval)))
        return jax.reshard(array, plain)  # type: ignore[no-any-return]
    return array
