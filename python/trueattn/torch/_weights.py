"""The public call for the attention weights."""

from typing import Any, Unpack

from torch import Tensor

from trueattn._arguments import read_flag, read_scalars
from trueattn._arrays import Arrays
from trueattn._operands import INPUTS, TRAINED, Inputs, Scalars, named
from trueattn._weights import weights
from trueattn.torch._attention import KEYWORDS, Options, split_options
from trueattn.torch._operators import dropout_words, kernels
from trueattn.torch._operators.attention import ONE_DEVICE
from trueattn.torch._operators.inputs import read_inputs
from trueattn.torch._ops import ARRAY_OPS
from trueattn.torch._runtime import (
    is_checked_without_data,
    is_dtensor,
    is_on_tpu,
    readable,
    unwrapped,
)


def attention_weights(
    q: Tensor, k: Tensor, *, sum_queries: bool = False, **options: Unpack[Options]
) -> Tensor:
    """The weights by which `attention` multiplies v, dropout included. They are differentiable.

    Args:
        q: Queries, (B, T, H, D).
        k: Keys, (B, S, G, D).
        sum_queries: Sum over the queries, in linear memory: how much attention each key gets.
        **options: Those of `attention`. Pass the same `seed` for the same dropout.

    Returns:
        (B, H, T, S), or (B, H, S) with `sum_queries`, in float32, or in float64 if q is.
    """
    given, numbers = split_options("attention_weights", KEYWORDS, q, k, k, dict(options))
    inputs, scalars = read_inputs(given), read_scalars(*numbers)
    for name, tensor in named(INPUTS, inputs).items():
        if is_dtensor(unwrapped(tensor)) or is_on_tpu(tensor):
            raise NotImplementedError(
                f"{INPUTS[name].keyword} is a DTensor or on a TPU; expected a plain tensor on the "
                "CPU or CUDA in attention_weights"
            )
        readable(name, tensor)
    if is_checked_without_data(()):
        kernels.check(inputs, scalars)
    inputs = dropout_words.with_words(
        inputs, scalars, options.get("seed"), options.get("dropout_origin")
    )
    sums = read_flag("sum_queries", sum_queries)
    return weights(ARRAY_OPS, named(INPUTS, inputs), scalars, sums, _pull_back)  # type: ignore[no-any-return]


def _pull_back(
    inputs: Arrays, scalars: Scalars, name: str, cotangents: Any, first_query: int
) -> Tensor:
    given: Inputs[Any] = Inputs(**inputs)
    out, _, row_stats = ONE_DEVICE.forward(given, scalars, (), True)
    d_out, d_lse = cotangents(out)
    rows = kernels.Rows(d_out, d_lse, out.detach(), row_stats, None)
    return ONE_DEVICE.backward(given, scalars, (), rows, [x == name for x in TRAINED])[0]
