"""TransformerEngine's JAX call `fused_attn`, with its enums and `SequenceDescriptor`."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trueattn._arguments import read_flag, read_integer, read_real
from trueattn.compat import _transformer_engine_sequences as sequences
from trueattn.compat._transformer_engine_types import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    SequenceDescriptor,
)
from trueattn.jax import attention, ring_attention
from trueattn.jax._conventions import as_bias, score_dtype

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVLayout",
    "SequenceDescriptor",
    "fused_attn",
]


def _check_member(name: str, value: object, kind: type[enum.Enum]) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}; expected a member of {__name__}.{kind.__name__}")


def _unstack(qkv: Sequence[jax.Array], layout: QKVLayout) -> list[jax.Array]:
    counts = (3,) if layout.is_qkvpacked() else (1, 2) if layout.is_kvpacked() else (1, 1, 1)
    shapes = [jnp.shape(x) for x in qkv] if isinstance(qkv, (tuple, list)) else []
    if len(shapes) != len(counts) or not all(
        len(shape) == 4 if count == 1 else len(shape) == 5 and shape[2] == count
        for shape, count in zip(shapes, counts, strict=True)
    ):
        expected = ", ".join("(B, L, H, D)" if n == 1 else f"(B, L, {n}, H, D)" for n in counts)
        raise ValueError(f"qkv has shapes {shapes}; {layout.name} expects a tuple of {expected}")
    arrays = [jnp.asarray(x) for x in qkv]
    return [part for x in arrays for part in (jnp.unstack(x, axis=2) if x.ndim == 5 else [x])]


def _bias(bias: Any, kind: AttnBiasType, scale: float, q: jax.Array) -> jax.Array | None:
    if (bias is None) != (kind is AttnBiasType.NO_BIAS):
        given = "None" if bias is None else "given"
        raise ValueError(f"bias is {given}, which contradicts attn_bias_type {kind.name}")
    if kind is AttnBiasType.PRE_SCALE_BIAS:
        return jnp.asarray(bias).astype(score_dtype(q)) * scale
    return as_bias(bias, q)


def _sinks(offset: Any, kind: AttnSoftmaxType, heads: int) -> jax.Array | None:
    if (offset is None) == (kind is AttnSoftmaxType.LEARNABLE_SOFTMAX):
        given = "None" if offset is None else "given"
        raise ValueError(f"softmax_offset is {given}, which contradicts softmax_type {kind.name}")
    if offset is None:
        return jnp.zeros(heads, jnp.float32) if kind is AttnSoftmaxType.OFF_BY_ONE_SOFTMAX else None
    if jnp.shape(offset) != (1, heads, 1, 1):
        raise ValueError(f"softmax_offset has shape {jnp.shape(offset)}; expected {1, heads, 1, 1}")
    return jnp.reshape(offset, heads)


def _window(window_size: Any) -> tuple[int | None, int | None] | None:
    if window_size is None:
        return None
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; expected (left, right) or None")
    left, right = (read_integer("window_size", bound) for bound in window_size)
    if left < 0 and right < 0:
        return None
    return None if left < 0 else left, None if right < 0 else right


def _dropout(probability: float, is_training: bool, seed: Any) -> dict[str, Any]:
    if read_real("dropout_probability", probability) == 0 or not is_training:
        return {}
    if seed is None:
        raise ValueError(f"seed is None; dropout_probability {probability} expects a PRNG key")
    is_key = jnp.issubdtype(jnp.asarray(seed).dtype, jax.dtypes.prng_key)
    words = jnp.ravel(jax.random.key_data(seed) if is_key else seed)
    if len(words) < 2:
        raise ValueError(f"seed has shape {jnp.shape(seed)}; expected a PRNG key")
    # Callers pass a key for each device. The first is enough for a mask that ignores sharding.
    key = jax.random.wrap_key_data(words[:2].astype(jnp.uint32), impl="threefry2x32")
    return {"dropout": probability, "seed": key}


def _ring_size(axis: str, q: jax.Array) -> int:
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(q).sharding.mesh
    for mesh in meshes:
        if axis in mesh.manual_axes:
            raise NotImplementedError(
                f"context_parallel_axis {axis!r} is inside a shard_map, but fused_attn takes whole "
                "arrays; use trueattn.jax.ring_attention there"
            )
        if axis in mesh.axis_names:
            return int(mesh.shape[axis])
    raise ValueError(
        f"context_parallel_axis is {axis!r}; expected an axis of the mesh that jax.set_mesh has "
        f"set or that qkv is sharded on, which have {[mesh.axis_names for mesh in meshes]}"
    )


def _swap_stripes(x: jax.Array, shape: tuple[int, int, int], axis: int = 1) -> jax.Array:
    """Splits the tokens into `shape` and swaps its first two axes: into or out of striped order."""
    if x.shape[axis] % abs(shape[0] * shape[1] * shape[2]):
        raise ValueError(
            f"a length of {x.shape[axis]} cannot be striped; expected a multiple of stripe_size "
            "times the size of context_parallel_axis"
        )
    order = jnp.arange(x.shape[axis]).reshape(shape).swapaxes(0, 1).ravel()
    sharding = jax.typeof(x).sharding
    tokens = x.at[(slice(None),) * (axis % x.ndim) + (order,)]
    return tokens.get(unique_indices=True, out_sharding=sharding if any(sharding.spec) else None)


def _replicated(x: Any) -> Any:
    """Sorting needs the whole of an axis, and a descriptor is small."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def _unstripe_descriptor(descriptor: Any, shape: tuple[int, int, int]) -> Any:
    """Ids and positions are striped like the tokens. Lengths and offsets know no order."""
    if not isinstance(descriptor, SequenceDescriptor) or descriptor.segment_ids is None:
        return descriptor
    per_token = descriptor.segment_ids, descriptor.segment_pos
    ids, positions = jax.tree.map(lambda x: _swap_stripes(x, shape, -1), per_token)
    return dataclasses.replace(descriptor, segment_ids=ids, segment_pos=positions)


def fused_attn(
    qkv: Sequence[jax.Array],
    bias: jax.Array | None,
    sequence_descriptor: SequenceDescriptor | jax.Array | None,
    seed: jax.Array | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    softmax_type: AttnSoftmaxType,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: tuple[int, int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: jax.Array | None = None,
    stripe_size: int | None = None,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bprop: Callable[..., Any] | None = None,
    score_mod_tensors: Mapping[str, Any] | None = None,
    score_mod_bprop_tensors: Mapping[str, Any] | None = None,
) -> jax.Array:
    """TransformerEngine's call of this name, with every combination of its options.

    Args:
        qkv: (qkv,), (q, kv) or (q, k, v), as `qkv_layout` says.
        bias: Trainable; broadcasts to (B, H, T, S).
        sequence_descriptor: Where the sequences lie. A mask, True where hidden, is only reduced
            to lengths, as in the original.
        seed: A PRNG key, or an array of them, for dropout.
        attn_bias_type: Whether there is a bias, and whether it is scaled with the scores.
        attn_mask_type: Causality, its alignment, and whether lengths count.
        qkv_layout: How q, k and v are stacked, and whether sequences are packed.
        softmax_type: Whether each row has a sink.
        scaling_factor: Multiplies the products of q and k.
        dropout_probability: Applies only if `is_training`.
        is_training: Turns dropout on.
        max_segments_per_seq: A bound that the original needs. Any number of segments works.
        window_size: (left, right) keys around the query; a negative bound is none.
        context_parallel_strategy: Every strategy runs as `trueattn.jax.ring_attention`.
        context_parallel_causal_load_balanced: The tokens come, and go, in the original's balanced
            order: striped for THD layouts, and otherwise that of `trueattn.jax.to_zigzag`.
        context_parallel_axis: The mesh axis over which the sequence is sharded.
        context_checkpoint_name: The output's name for `jax.checkpoint` policies.
        softmax_offset: The sinks of LEARNABLE_SOFTMAX, (1, H, 1, 1).
        stripe_size: Tokens in a stripe of the striped order; 1 by default.
        score_mod: Not supported, like the three arguments after it.

    Returns:
        (B, T, H, E), with zeros for padding and in rows that see no key.
    """
    callbacks = {
        "score_mod": score_mod,
        "score_mod_bprop": score_mod_bprop,
        "score_mod_tensors": score_mod_tensors,
        "score_mod_bprop_tensors": score_mod_bprop_tensors,
    }
    for name, value in callbacks.items():
        if value is not None:
            raise NotImplementedError(f"{name} belongs to a cuDNN graph, which trueattn cannot run")
    _check_member("attn_bias_type", attn_bias_type, AttnBiasType)
    _check_member("attn_mask_type", attn_mask_type, AttnMaskType)
    _check_member("qkv_layout", qkv_layout, QKVLayout)
    _check_member("softmax_type", softmax_type, AttnSoftmaxType)
    _check_member("context_parallel_strategy", context_parallel_strategy, CPStrategy)
    read_integer("max_segments_per_seq", max_segments_per_seq, 1)
    q, k, v = _unstack(qkv, qkv_layout)
    scale = read_real("scaling_factor", scaling_factor)
    bias, window = _bias(bias, attn_bias_type, scale, q), _window(window_size)

    is_balanced = read_flag(
        "context_parallel_causal_load_balanced", context_parallel_causal_load_balanced
    )
    if is_balanced and not context_parallel_axis:
        raise ValueError(
            "context_parallel_causal_load_balanced is True; expected a context_parallel_axis, "
            "whose size gives the order of the tokens"
        )
    if stripe_size is not None and not (is_balanced and qkv_layout.is_thd()):
        raise ValueError(
            f"stripe_size is {stripe_size}; expected None, since only THD layouts with "
            "context_parallel_causal_load_balanced are striped"
        )
    devices = _ring_size(context_parallel_axis, q) if context_parallel_axis else 1
    stripe = 1 if stripe_size is None else read_integer("stripe_size", stripe_size, 1)
    if isinstance(sequence_descriptor, SequenceDescriptor):
        sequence_descriptor = jax.tree.map(_replicated, sequence_descriptor)
    is_striped = devices > 1 and is_balanced and qkv_layout.is_thd()
    if is_striped:
        q, k, v = (_swap_stripes(x, (devices, -1, stripe)) for x in (q, k, v))
        sequence_descriptor = _unstripe_descriptor(sequence_descriptor, (devices, -1, stripe))
        for axis in (-2, -1):
            if bias is not None and bias.ndim >= -axis and bias.shape[axis] > 1:
                bias = _swap_stripes(bias, (devices, -1, stripe), axis)

    causal, lengths = attn_mask_type.is_causal(), (q.shape[1], k.shape[1])
    if qkv_layout.is_thd():
        is_banded = causal or window is not None
        options = sequences.packed(sequence_descriptor, attn_mask_type, *lengths, is_banded)
    else:
        options = sequences.padded(sequence_descriptor, attn_mask_type, *lengths)
    options |= {"bias": bias, "causal": causal, "window": window, "scale": scale}
    options["sinks"] = _sinks(softmax_offset, softmax_type, q.shape[2])
    options |= _dropout(dropout_probability, read_flag("is_training", is_training), seed)

    if devices == 1:
        out = attention(q, k, v, **options)
    else:
        order: Any = "zigzag" if is_balanced and not is_striped else "contiguous"
        out = ring_attention(q, k, v, axis_name=context_parallel_axis, order=order, **options)
    if is_striped:
        out = _swap_stripes(out, (-1, devices, stripe))
    named: jax.Array = checkpoint_name(out, context_checkpoint_name)
    return named
