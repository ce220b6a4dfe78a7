"""The drop-in for `jax.nn.dot_product_attention`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from trueattn._arguments import is_integer, read_integer
from trueattn.compat._values import read_truth
from trueattn.jax._attention import attention
from trueattn.jax._conventions import as_bias, score_dtype


def _four_axes(name: str, array: ArrayLike) -> jax.Array:
    array = jnp.asarray(array)
    if array.ndim > 4:
        raise ValueError(f"{name} has shape {array.shape}; expected at most four axes")
    return jnp.expand_dims(array, range(4 - array.ndim))


def _band(local_window_size: Any, is_causal: bool, kv_len: int) -> dict[str, Any]:
    """The original takes a negative bound literally, which here is a window around another key."""
    if local_window_size is None:
        return {"causal": True, "q_offset": 0} if is_causal else {}
    bounds = (local_window_size,) * 2 if is_integer(local_window_size) else local_window_size
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise TypeError(f"local_window_size is {bounds!r}; expected an int or (left, right)")
    left, right = (read_integer("local_window_size", bound) for bound in bounds)
    right = min(right, 0) if is_causal else right
    if left + right < 0:
        return {"window": (0, 0), "q_offset": kv_len}
    shift = min(right, 0) - min(left, 0)
    return {"window": (left + shift, right - shift), "q_offset": shift}


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """JAX's call of this name, computed by trueattn.

    Args:
        query: (B, T, H, D) or (T, H, D).
        key: (B, S, G, D) or (S, G, D), where G divides H.
        value: Like `key`.
        bias: Added to the scores. Broadcasts to (B, H, T, S).
        mask: Boolean, broadcasts to (B, H, T, S). True means visible.
        scale: 1 / sqrt(D) by default. A traced scale is differentiable.
        is_causal: Query i sees the keys up to i.
        query_seq_lengths: (B). Later queries give zeros.
        key_value_seq_lengths: (B). Later keys are hidden.
        local_window_size: (left, right), or one int for both: query i sees the keys from
            i - left to i + right.
        implementation: Any of the original's choices; trueattn stands in for each.
        return_residual: Also return the LSE, (B, T, H) in the inputs' type, without a gradient.

    Returns:
        The output, with zeros in rows that see no key, or (output, residual).
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}; expected 'xla', 'cudnn' or None")
    q, k, v = _four_axes("query", query), _four_axes("key", key), _four_axes("value", value)
    added_axes = (0,) * (4 - jnp.ndim(query))
    if scale is not None and jnp.size(scale) != 1:
        raise ValueError(f"scale has shape {jnp.shape(scale)}; expected one number")
    factor: Any = scale
    if isinstance(scale, jax.core.Tracer):
        factor = scale.astype(score_dtype(q)).reshape(())
    elif hasattr(scale, "item"):
        factor = float(factor.item())

    optional = {"mask": mask, "q_lengths": query_seq_lengths, "kv_lengths": key_value_seq_lengths}
    options: dict[str, Any] = {n: jnp.asarray(x) for n, x in optional.items() if x is not None}
    options |= _band(local_window_size, read_truth("is_causal", is_causal), k.shape[1])
    options |= {"bias": as_bias(bias, q), "scale": factor}
    if not read_truth("return_residual", return_residual):
        return attention(q, k, v, **options)[added_axes]
    out, lse = attention(q, k, v, **options, return_lse=True)
    residual = jax.lax.stop_gradient(lse).swapaxes(1, 2)
    return out[added_axes], residual.astype(q.dtype)[added_axes]
