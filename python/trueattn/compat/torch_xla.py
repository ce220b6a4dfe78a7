"""torch_xla's `flash_attention`, on CPU, CUDA and TPU tensors of any length."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trueattn._arguments import read_real
from trueattn.compat._tensors import check_tensor, read_numbers
from trueattn.compat._values import read_truth
from trueattn.torch import attention
from trueattn.torch._conventions import heads_first, score_dtype
from trueattn.torch._distributed.dtensor import errors_reach_all_ranks
from trueattn.torch._runtime import check_devices, is_on_tpu

__all__ = ["flash_attention"]


def _check_tensors(
    q: Tensor, k: Tensor, v: Tensor, ab: Tensor | None, q_ids: Tensor | None, kv_ids: Tensor | None
) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, "(batch, heads, length, head size)", 4, 5)
    if ab is not None:
        check_tensor(
            "ab", ab, "a shape that broadcasts to (batch, heads, queries, keys)", 0, q.ndim
        )
        if ab.is_meta:  # `attention` would call it bias.
            check_devices([("q", q), ("ab", ab)])
    for name, ids in (("q_segment_ids", q_ids), ("kv_segment_ids", kv_ids)):
        if ids is not None:
            check_tensor(name, ids, "(batch, length)", 1, q.ndim - 2)


def _integer_ids(q_ids: Tensor | None, kv_ids: Tensor | None) -> list[Tensor | None]:
    """The original takes ids of any type, and its own examples use floats."""
    given = [ids for ids in (q_ids, kv_ids) if ids is not None]
    if all(ids.dtype in (torch.int32, torch.int64) for ids in given):
        return [q_ids, kv_ids]
    if not any(ids.is_floating_point() for ids in given):
        return [None if ids is None else ids.long() for ids in (q_ids, kv_ids)]
    if is_on_tpu(given[0]):
        # torchax cannot reinterpret bits, so each id becomes its rank.
        ranked = torch.cat([ids.flatten() for ids in given]).sort()[0]
        return [None if x is None else torch.searchsorted(ranked, x) for x in (q_ids, kv_ids)]
    # Equal floats have equal bits, once adding zero has turned -0 into 0.
    return [
        None if ids is None else (ids.double() + 0).view(torch.int64) for ids in (q_ids, kv_ids)
    ]


def _attend(causal: bool, scale: float, *tensors: Any) -> Tensor:
    q, k, v, bias, q_ids, kv_ids = tensors
    if bias is not None and (scale != 1 or bias.dtype != q.dtype):
        bias = bias.to(score_dtype(q)) * scale
    out = attention(
        *(x.transpose(-2, -3) for x in (q, k, v)),
        bias=bias,
        causal=causal,
        q_offset=0 if causal else None,
        q_segment_ids=q_ids,
        kv_segment_ids=kv_ids,
        scale=scale,
    )
    return heads_first(out, q)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: Tensor | None = None,
    partition_spec: Sequence[Any] | None = None,
    mesh: Any = None,
) -> Tensor:
    """Attention with the scores (q . k + ab) * sm_scale.

    Args:
        q: (B, H, L, D), or with one more batch axis.
        k: (B, H, S, D). Fewer heads, grouped, are accepted too.
        v: (B, H, S, E).
        causal: Query i sees the keys up to i.
        q_segment_ids: (B, L). A key is visible if its id equals the query's.
        kv_segment_ids: (B, S).
        sm_scale: Multiplies the scores, `ab` included. The default is 1, not 1 / sqrt(D).
        ab: A trainable bias that broadcasts to (B, H, L, S).
        partition_spec: For each axis of q, None or the axes of `mesh` that shard it, by name or
            index. Only batch and heads may be sharded.
        mesh: A `torch.distributed.DeviceMesh`; by default that of q, if q is a DTensor. Plain
            tensors stand for the whole problem, equal on all ranks, and so does the result.

    Returns:
        (B, H, L, E), with zeros in rows that see no key.
    """
    with errors_reach_all_ranks(q, k, v):
        try:
            _check_tensors(q, k, v, ab, q_segment_ids, kv_segment_ids)
            scale = read_real("sm_scale", read_numbers("sm_scale", sm_scale))
            causal = read_truth("causal", read_numbers("causal", causal))
            if mesh is not None and partition_spec is None:
                raise ValueError("mesh is given without partition_spec; expected both or neither")
        except Exception as error:
            # Plain tensors do not tell that other ranks will be waiting.
            if mesh is not None:
                from trueattn.compat._partition_spec import share_with_mesh

                share_with_mesh(error, mesh, q)
            raise
        tensors = (q, k, v, ab, *_integer_ids(q_segment_ids, kv_segment_ids))
        if partition_spec is None:
            return _attend(causal, scale, *tensors)
        from trueattn.compat._partition_spec import call_partitioned

        attend = functools.partial(_attend, causal, scale)
        return call_partitioned(attend, tensors, partition_spec, mesh)
