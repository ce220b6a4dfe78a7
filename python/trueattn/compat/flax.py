"""trueattn as the `attention_fn` of Flax's attention layers, in linen and in nnx.

nn.MultiHeadDotProductAttention(num_heads=8, attention_fn=attention_fn)
"""

import sys
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp

from trueattn._arguments import read_real
from trueattn.compat._values import read_truth
from trueattn.jax._attention import attend
from trueattn.jax._conventions import as_bias
from trueattn.jax._weights import weights_of

__all__ = ["attention_fn"]


def _promote(arrays: tuple[Any, ...], dtype: Any) -> list[jax.Array]:
    if dtype is None:
        dtype = jnp.result_type(*arrays)
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    return [jnp.asarray(x, dtype) for x in arrays]


def _sow(module: Any, weights: jax.Array) -> None:
    nnx = sys.modules.get("flax.nnx")
    kind = (
        nnx.Intermediate if nnx is not None and isinstance(module, nnx.Module) else "intermediates"
    )
    module.sow(kind, "attention_weights", weights)


# linen passes only the keywords that this signature names, so **kwargs would lose the mask.
def attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., jax.Array] | None = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
) -> jax.Array:
    """Flax's `dot_product_attention`, computed by trueattn.

    Args:
        query: (..., T, H, D).
        key: (..., S, G, D), where G divides H.
        value: (..., S, G, E).
        bias: Added to the scores. Broadcasts to (..., H, T, S).
        mask: Of any type, nonzero where visible. Broadcasts to (..., H, T, S).
        broadcast_dropout: All batch entries and heads share one dropout pattern.
        dropout_rng: The PRNG key of that pattern.
        dropout_rate: The probability of dropping a weight.
        deterministic: Turns dropout off.
        dtype: The type of the computation; by default the inputs' common one.
        precision: Any is met: products are always taken at the highest.
        module: Gets the weights before dropout, as "attention_weights" among its intermediates.
        force_fp32_for_softmax: Always met.
        einsum_dot_general: Must be None, like the next two: the products are fused.
        promote_dtype: nnx's hook that casts (query, key, value).
        is_causal: Query i sees the keys up to i. One query with a mask is a step of decoding, and
            sees what the mask shows.

    Returns:
        (..., T, H, E), with zeros in rows that see no key.
    """
    products = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, product in products.items():
        if product is not None:
            raise NotImplementedError(f"{name} replaces a product that trueattn's kernel fuses")
    q, k, v = (promote_dtype or _promote)((query, key, value), dtype=dtype)
    # When it decodes, nnx 0.12.8 passes is_causal beside the mask of the cache's filled part, which
    # would leave only key 0. Later versions leave it out.
    is_decoding = mask is not None and jnp.shape(q)[-3:-2] == (1,)
    is_causal = read_truth("is_causal", is_causal) and not is_decoding
    arguments = {"q": q, "k": k, "v": v, "bias": as_bias(bias, q), "causal": is_causal}
    if mask is not None:
        arguments["mask"] = jnp.asarray(mask).astype(bool)
    if is_causal:
        arguments["q_offset"] = 0
    if module is not None:
        _sow(module, weights_of(arguments).astype(q.dtype))
    drops = not deterministic and read_real("dropout_rate", dropout_rate) != 0
    if drops:
        if dropout_rng is None:
            raise ValueError(f"dropout_rng is None; dropout_rate {dropout_rate} expects a PRNG key")
        arguments |= {"dropout": dropout_rate, "seed": dropout_rng}
    return cast(jax.Array, attend(arguments, shared_dropout=drops and bool(broadcast_dropout)))
