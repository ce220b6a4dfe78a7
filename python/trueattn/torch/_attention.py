"""The public attention call."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from torch import Tensor

from trueattn._arguments import read_flag, read_scalars
from trueattn._operands import Inputs, Scalars, replaced
from trueattn.torch._distributed import dtensor
from trueattn.torch._operators import dropout_words
from trueattn.torch._operators.attention import attend_locally
from trueattn.torch._operators.inputs import read_inputs, split_offset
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
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout: float
    seed: int | Tensor | None
    dropout_origin: Sequence[int | Tensor] | Tensor | None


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
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    dropout_origin: Sequence[int | Tensor] | Tensor | None = None,
    return_lse: bool = False,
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
        scale: Multiplies the products of q and k; 1 / sqrt(D) by default.
        softcap: Turns a score x into softcap * tanh(x / softcap), before the bias.
        alibi_slopes: (B, H). Subtracts slope * abs(p - j).
        sinks: (B, H). One more logit for each row, with no value. Trainable.
        dropout: The probability of dropping a weight. There is no training switch.
        seed: An int in [0, 2**64) or a 0-d tensor. None draws from the device's generator.
        dropout_origin: Where this call's (batch, head, query, key) start in a larger problem,
            whose dropout mask it then shares.
        return_lse: Also return the log of each row's denominator, which is differentiable.

    Returns:
        The output, (B, T, H, E) in q's type, with zeros in rows that see no key. With
        `return_lse`, also the LSE, (B, H, T) in float32, or in float64 if q is.

    Raises:
        TypeError, ValueError: An argument is wrong. The message names it.
    """
    results: Sequence[Tensor]
    try:
        offset, q_offsets = split_offset(q_offset)
        given = Inputs(
            q, k, v, bias=bias, mask=mask, q_offsets=q_offsets, q_positions=q_positions,
            q_lengths=q_lengths, kv_lengths=kv_lengths, q_segment_ids=q_segment_ids,
            kv_segment_ids=kv_segment_ids, alibi_slopes=alibi_slopes, sinks=sinks,
        )  # fmt: skip
        inputs = read_inputs(given)
        scalars = read_scalars(causal, window, offset, scale, softcap, dropout)
        return_lse = read_flag("return_lse", return_lse)
    except Exception as error:
        if not (is_dtensor(q) or is_dtensor(k) or is_dtensor(v)):
            raise
        results = dtensor.fail(error, q, k, v)
    else:
        run = dtensor.attend if is_dtensor(q) else _attend
        results = run(inputs, scalars, seed, dropout_origin, return_lse)
    return (results[0], results[1]) if return_lse else results[0]


def _attend(
    inputs: Inputs[Any], scalars: Scalars, seed: Any, origin: Any, lse: bool
) -> Sequence[Tensor]:
    q = inputs.q
    if is_on_tpu(q):
        from trueattn.torch._tpu.attention import attend  # It imports JAX.

        return attend(inputs, scalars, seed, origin, lse)  # type: ignore[no-any-return]
    if scalars.dropout > 0:
        origin = dropout_words.check_origin(origin, q.device)
        seed = dropout_words.check_seed(seed, q.device)
        inputs = replaced(inputs, **dropout_words.words(q, inputs.k.shape[-3], seed, origin))
    return attend_locally(inputs, scalars, lse)
