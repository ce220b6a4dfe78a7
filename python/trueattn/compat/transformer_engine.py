"""The JAX attention module of TransformerEngine 2.21: `fused_attn`, its enums and its helpers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from trueattn import _native
from trueattn._arguments import Layout, read_integer, read_real, read_scalars
from trueattn._operands import Inputs
from trueattn.compat import _transformer_engine_sequences as sequences
from trueattn.compat._transformer_engine_graph import as_score_mod
from trueattn.compat._transformer_engine_masks import make_swa_mask, run_length_fill
from trueattn.compat._transformer_engine_order import (
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from trueattn.compat._transformer_engine_types import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVFormat,
    QKVLayout,
    ReorderStrategy,
    SequenceDescriptor,
    canonicalize_attn_mask_type,
    check_member,
)
from trueattn.compat._values import read_truth
from trueattn.compat._window import read_window_size
from trueattn.jax._attention import attend
from trueattn.jax._conventions import as_bias, score_dtype
from trueattn.jax._ring import attend_in_ring, mesh_with_axis

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVFormat",
    "QKVLayout",
    "ReorderStrategy",
    "SequenceDescriptor",
    "canonicalize_attn_mask_type",
    "fused_attn",
    "fused_attn_thd",
    "inverse_reorder_causal_load_balancing",
    "is_fused_attn_kernel_available",
    "make_swa_mask",
    "reorder_causal_load_balancing",
    "run_length_fill",
]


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
    mesh = mesh_with_axis("context_parallel_axis", axis, q)
    if axis in mesh.manual_axes:
        raise NotImplementedError(
            f"context_parallel_axis {axis!r} is inside a shard_map, but fused_attn takes whole "
            "arrays; use trueattn.jax.ring_attention there"
        )
    return int(mesh.shape[axis])


def _replicated(x: Any) -> Any:
    """Sorting needs the whole of an axis, and a descriptor is small."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def _unstripe_descriptor(descriptor: Any, unstripe: Callable[..., jax.Array]) -> Any:
    """Ids and positions are striped like the tokens. Lengths and offsets know no order."""
    if not isinstance(descriptor, SequenceDescriptor) or descriptor.segment_ids is None:
        return descriptor
    per_token = descriptor.segment_ids, descriptor.segment_pos
    ids, positions = jax.tree.map(lambda x: unstripe(x, seq_dim=-1), per_token)
    return dataclasses.replace(descriptor, segment_ids=ids, segment_pos=positions)


def _attend(
    run: Callable[..., Any], arguments: dict[str, Any], return_max_logit: bool
) -> tuple[jax.Array, jax.Array | None]:
    """The output and, on request, each head's largest visible logit."""
    if not return_max_logit:
        return run(arguments, results=("out",)), None
    out, row_stats = run(arguments, results=("out", "row_stats"))
    if arguments["sinks"] is not None:
        # A row's maximum in `row_stats` counts the sink, and the original's does not.
        sinkless = {n: x for n, x in arguments.items() if n not in ("sinks", "dropout", "seed")}
        _, row_stats = run(sinkless, results=("out", "row_stats"))
    row_maxima = jax.lax.stop_gradient(row_stats)[..., 0]
    return out, row_maxima.max((0, 2), initial=-jnp.inf).astype(out.dtype)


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
    return_max_logit: bool = False,
) -> Any:
    """TransformerEngine's call of this name, with every combination of its options.

    Args:
        qkv: (qkv,), (q, kv) or (q, k, v), as `qkv_layout` says.
        bias: Trainable; broadcasts to (B, H, T, S).
        sequence_descriptor: Where the sequences lie. A mask, True where hidden, is only reduced
            to lengths, as in the original. Outside the THD layouts, padding must come last.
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
        context_parallel_causal_load_balanced: The tokens come, and go, in the order of
            `reorder_causal_load_balancing`: Striped for THD layouts, and otherwise DualChunkSwap.
        context_parallel_axis: The mesh axis over which the sequence is sharded.
        context_checkpoint_name: The output's name for `jax.checkpoint` policies.
        softmax_offset: The sinks of LEARNABLE_SOFTMAX, (1, H, 1, 1).
        stripe_size: Tokens in a stripe of the striped order; 1 by default.
        score_mod: `score_mod(graph, score, tensors)`, made of cuDNN's pointwise operations. Not
            with THD layouts, bottom-right masks or context parallelism.
        score_mod_bprop: Never run: the gradients are the true ones of `score_mod`.
        score_mod_tensors: Numbers, and arrays with four axes that broadcast to (B, H, T, S).
        score_mod_bprop_tensors: Never read.
        return_max_logit: Also return each head's largest visible logit, bias included and sink
            not. It has shape (H), the output's type and no gradient.

    Returns:
        (B, T, H, E), with zeros for padding and in rows that see no key; or (that, max_logit).
    """
    if score_mod is None and (score_mod_bprop or score_mod_tensors or score_mod_bprop_tensors):
        raise ValueError(
            "score_mod is None; expected one with score_mod_bprop or score_mod_tensors"
        )
    check_member("attn_bias_type", attn_bias_type, AttnBiasType)
    check_member("attn_mask_type", attn_mask_type, AttnMaskType)
    check_member("qkv_layout", qkv_layout, QKVLayout)
    check_member("softmax_type", softmax_type, AttnSoftmaxType)
    check_member("context_parallel_strategy", context_parallel_strategy, CPStrategy)
    read_integer("max_segments_per_seq", max_segments_per_seq, 1)
    q, k, v = _unstack(qkv, qkv_layout)
    scale = read_real("scaling_factor", scaling_factor)
    bias, window = _bias(bias, attn_bias_type, scale, q), read_window_size(window_size)

    is_balanced = read_truth(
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
    striping: dict[str, Any] = {"cp_size": devices, "stripe_size": stripe_size}
    striping["strategy"] = ReorderStrategy.Striped
    unstripe: Callable[..., jax.Array] = functools.partial(
        inverse_reorder_causal_load_balancing, **striping
    )
    if isinstance(sequence_descriptor, SequenceDescriptor):
        sequence_descriptor = jax.tree.map(_replicated, sequence_descriptor)
    is_striped = is_balanced and qkv_layout.is_thd()
    if is_striped and devices > 1:
        q, k, v = (unstripe(x, seq_dim=1) for x in (q, k, v))
        sequence_descriptor = _unstripe_descriptor(sequence_descriptor, unstripe)
        for axis in (-2, -1):
            if bias is not None and bias.ndim >= -axis and bias.shape[axis] > 1:
                bias = unstripe(bias, seq_dim=axis)

    causal, lengths = attn_mask_type.is_causal(), (q.shape[1], k.shape[1])
    if qkv_layout.is_thd():
        is_banded = causal or window is not None
        found = sequences.packed(sequence_descriptor, attn_mask_type, *lengths, is_banded)
    else:
        balanced_over = devices if is_balanced else 1
        found = sequences.padded(
            sequence_descriptor, attn_mask_type, *lengths, window, balanced_over
        )
    if found.used is not None:
        q = sequences.zero_unused(q, found.used[0])
        k, v = (sequences.zero_unused(x, found.used[1]) for x in (k, v))
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v, "bias": bias, "scale": scale}
    arguments |= {"causal": causal, "window": window}
    arguments["sinks"] = _sinks(softmax_offset, softmax_type, q.shape[2])
    arguments |= _dropout(dropout_probability, read_truth("is_training", is_training), seed)
    if score_mod is not None:
        if qkv_layout.is_thd() or attn_mask_type.is_bottom_right() or devices > 1:
            raise NotImplementedError(
                "score_mod counts tokens from the start of the array; expected no THD layout, "
                "bottom-right mask or context_parallel_axis with it"
            )
        sizes = (q.shape[0], q.shape[2], *lengths)
        arguments["score_mod"] = as_score_mod(score_mod, score_mod_tensors, sizes)

    run: Callable[..., Any] = attend
    if devices > 1:
        order: Any = "zigzag" if is_balanced and not is_striped else "contiguous"
        run = functools.partial(attend_in_ring, axis_name=context_parallel_axis, order=order)
    wants_max = read_truth("return_max_logit", return_max_logit)
    out, max_logit = _attend(run, arguments | found.options, wants_max)
    if found.used is not None:
        out = sequences.zero_unused(out, found.used[0])
    if found.is_possible is not None:
        out = sequences.refuse_impossible(out, found.is_possible)
    if is_striped and devices > 1:
        out = reorder_causal_load_balancing(out, seq_dim=1, **striping)
    return checkpoint_name((out, max_logit) if wants_max else out, context_checkpoint_name)


def fused_attn_thd(
    qkv: Sequence[jax.Array],
    bias: jax.Array | None,
    q_seq_lens: jax.Array,
    kv_seq_lens: jax.Array,
    q_seq_offsets: jax.Array,
    kv_seq_offsets: jax.Array,
    seed: jax.Array | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: tuple[int, int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    softmax_offset: jax.Array | None = None,
    return_max_logit: bool = False,
) -> Any:
    """The older form of `fused_attn`, for THD layouts and the plain softmax."""
    descriptor = SequenceDescriptor.from_seqlens_and_offsets(
        (q_seq_lens, kv_seq_lens), (q_seq_offsets, kv_seq_offsets)
    )
    return fused_attn(
        qkv, bias, descriptor, seed, attn_bias_type, attn_mask_type, qkv_layout,
        AttnSoftmaxType.VANILLA_SOFTMAX, scaling_factor, dropout_probability, is_training,
        max_segments_per_seq, window_size, context_parallel_strategy,
        context_parallel_causal_load_balanced, context_parallel_axis,
        softmax_offset=softmax_offset, return_max_logit=return_max_logit,
    )  # fmt: skip


def is_fused_attn_kernel_available(
    is_training: bool,
    batch_size: int,
    q_dtype: Any,
    kv_dtype: Any,
    qkv_layout: QKVLayout,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    softmax_type: AttnSoftmaxType,
    dropout_probability: float,
    q_num_heads: int,
    kv_num_heads: int,
    q_max_seqlen: int,
    kv_max_seqlen: int,
    head_dim_qk: int,
    head_dim_v: int,
    window_size: tuple[int, int] | None = None,
    return_max_logit: bool = False,
    bottom_right_diagonal: bool | None = None,
    bias_batch: int | None = None,
    bias_heads: int | None = None,
    bias_seqlen_q: int | None = None,
    bias_seqlen_kv: int | None = None,
    max_segments_per_seq: int = 1,
) -> bool:
    """Whether `fused_attn` takes these types and sizes. All options work with each other."""
    check_member("qkv_layout", qkv_layout, QKVLayout)
    q_type, kv_type = jnp.dtype(q_dtype).name, jnp.dtype(kv_dtype).name
    bias_shape = [size or 1 for size in (bias_batch, bias_heads, bias_seqlen_q, bias_seqlen_kv)]
    layouts = Inputs(
        q=Layout(q_type, (batch_size, q_max_seqlen, q_num_heads, head_dim_qk)),
        k=Layout(kv_type, (batch_size, kv_max_seqlen, kv_num_heads, head_dim_qk)),
        v=Layout(kv_type, (batch_size, kv_max_seqlen, kv_num_heads, head_dim_v)),
        bias=None if attn_bias_type is AttnBiasType.NO_BIAS else Layout("float32", bias_shape),
    )
    try:
        _native.attention_check(layouts, read_scalars(False, None, None, None, None, 0.0))
    except (TypeError, ValueError):
        return False
    return not is_training or 0 <= dropout_probability < 1
