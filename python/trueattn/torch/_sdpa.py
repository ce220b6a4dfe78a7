"""The drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from trueattn._arguments import MAX_BATCH_AXES, read_flag, read_real
from trueattn._operands import Inputs
from trueattn.torch import _jagged, _private, _shortcut
from trueattn.torch._attention import attention, packed_attention
from trueattn.torch._conventions import check_rank, heads_first, mask_or_bias
from trueattn.torch._distributed import dtensor
from trueattn.torch._operators.inputs import autocast
from trueattn.torch._registration import needs_gradient
from trueattn.torch._ring import ring_attention
from trueattn.torch._runtime import (
    check_devices,
    is_dtensor,
    is_known,
    is_plain,
    readable,
    snapshot,
)


class Call(NamedTuple):
    """The arguments of PyTorch's function."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: bool = False
    scale: Any = None
    enable_gqa: bool = False


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float | Tensor = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's call of this name, computed by trueattn.

    Args:
        query: (..., H, L, D). The leading dimensions of the three tensors broadcast. All three
            may be jagged nested tensors, (B, H, ragged, D).
        key: (..., H, S, D).
        value: (..., H, S, E).
        attn_mask: Broadcasts to (..., H, L, S): boolean, where True means visible, or added to the
            scores and trainable. Or a `torch.nn.attention.bias.CausalBias`.
        dropout_p: The probability of dropping a weight. There is no training switch.
        is_causal: Query i sees the keys up to i. It applies together with `attn_mask`.
        scale: A number or a 0-d tensor; 1 / sqrt(D) by default.
        enable_gqa: Key and value may have head counts that divide H.

    Returns:
        (..., H, L, E) in the query's order of axes in memory, with zeros in rows that see no key.
    """
    tensors = (query, key, value, attn_mask)
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    is_intercepted = has_torch_function(tensors) and any(
        intercepts_functions(type(x)) and not _jagged.is_jagged(x) for x in tensors
    )
    if not is_intercepted:
        return attend(call)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    if not all(x is None or isinstance(x, Tensor) for x in tensors):  # As under `torch.fx`.
        return handle_torch_function(
            scaled_dot_product_attention, tensors, *tensors, dropout_p, is_causal, **options
        )
    _check_tensors(call)
    # A subclass knows only PyTorch's function, so it is asked in that name.
    with _AfterSubclasses():
        return _private.pytorch_attention(*tensors, dropout_p, is_causal, **options)


def intercepts_functions(kind: type) -> bool:
    """Whether a type has its own `__torch_function__`. CausalBias's is one that `attend` knows."""
    for base in kind.__mro__:
        if "__torch_function__" in base.__dict__:
            is_off = base.__dict__["__torch_function__"] is torch.nn.Parameter.__torch_function__
            return not (is_off or base is Tensor or base.__name__ == "CausalBias")
    return False


class _AfterSubclasses(TorchFunctionMode):
    """Serves the calls of PyTorch's function that subclasses hand on."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not _private.pytorch_attention:
            return func(*args, **(kwargs or {}))
        if any(intercepts_functions(kind) for kind in types):
            return NotImplemented
        return attend(Call(*args, **(kwargs or {})))


def attend(call: Call, *, ends_align: bool = False) -> Tensor:
    """Computes a call in which no subclass wants a say.

    With `ends_align`, `is_causal` lets the last query see the last key, and not the first the
    first.
    """
    query, key, value = call[:3]
    if type(query) is type(key) is type(value) is Tensor:
        out = None if ends_align or torch.compiler.is_compiling() else _by_shortcut(call)
        return _attend_or_explain(call, ends_align) if out is None else out
    if any(_jagged.is_jagged(x) for x in (query, key, value)):
        layout = _jagged.read_layout(query, key, value, call.attn_mask)
        values = Call(query.values(), key.values(), value.values(), *call[3:])
        return _jagged.nest_like(query, _attend(values, ends_align, layout))
    try:
        with dtensor.errors_reach_all_ranks(query, key, value):
            return _attend_or_explain(call, ends_align)
    except Exception as error:
        if not torch.compiler.is_compiling():
            raise
        return dtensor.fail(error, query, key, value)[0]


def _by_shortcut(call: Call) -> Tensor | None:
    """The core groups heads unasked, so that alone is checked here."""
    query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa = call
    if (
        query.is_nested
        or key.is_nested
        or (attn_mask is not None and type(attn_mask) is not Tensor)
    ):
        return None
    if enable_gqa is not True and (
        enable_gqa is not False or query.shape[-3:-2] != key.shape[-3:-2]
    ):
        return None
    if attn_mask is None:
        inputs = Inputs(query, key, value)
    elif attn_mask.dtype == torch.bool:
        inputs = Inputs(query, key, value, mask=attn_mask)
    else:
        inputs = Inputs(query, key, value, bias=attn_mask)
    numbers = (is_causal, None, 0 if is_causal is True else None, scale, None, dropout_p, False)
    out: Tensor | None = _shortcut.attend(inputs, numbers, True)
    return out


def _attend_or_explain(call: Call, ends_align: bool) -> Tensor:
    try:
        return _attend(call, ends_align)
    except RuntimeError:
        # PyTorch makes no view of a freed tensor. To ask beforehand would slow every call.
        for name, tensor in zip(Call._fields[:4], call[:4], strict=True):
            if isinstance(tensor, Tensor) and not tensor.is_nested:
                readable(name, tensor)
        raise


def _attend(call: Call, ends_align: bool, pack: dict[str, Any] | None = None) -> Tensor:
    """`pack` holds the keywords of `packed_attention`, if the tokens are packed sequences."""
    _check_tensors(call)
    query, attn_mask = call.query, call.attn_mask
    causal = read_flag("is_causal", call.is_causal)
    # Known by its attribute, because importing CausalBias loads the whole compiler.
    if attn_mask is not None and hasattr(attn_mask, "seq_len_kv"):
        _check_causal_bias(call)
        ends_align = attn_mask.variant.name == "LOWER_RIGHT"
        attn_mask, causal = None, True
    dropout = read_real("dropout_p", _number("dropout_p", call.dropout_p))
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout_p is {dropout}; expected a probability in [0, 1]")
    scale, enable_gqa = _read_scale(call.scale), read_flag("enable_gqa", call.enable_gqa)

    q, k, v = (x if x.ndim > 2 else x[None] for x in (query, call.key, call.value))
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    is_aligned = q_shape[:-2] == k_shape[:-2] == v_shape[:-2]
    if is_known(q_shape[-3] == 0) or (not is_aligned and _is_empty(q, k, v)):
        return _zeros(call, attn_mask, ())
    if q_shape[-1] == 0 and k_shape[-1] == 0:  # All products are 0, as those of one zero are.
        q, k, scale = torch.nn.functional.pad(q, (0, 1)), torch.nn.functional.pad(k, (0, 1)), 1.0
    batch = tuple(q_shape[:-3])
    if not is_aligned:
        q, k, v = _match_heads(q, k, v, enable_gqa)
        batch = _batch_shape(q, k, v)
        q = q if q.shape[:-3] == batch else q.expand(*batch, -1, -1, -1)
    if attn_mask is not None:
        attn_mask = _read_mask(attn_mask, q.ndim)
    if v_shape[-1] == 0:
        return _zeros(call, attn_mask, q.shape[:-2])
    if len(batch) > MAX_BATCH_AXES:
        q, k, v = (
            _merge_leading_axes(name, x, batch)
            for name, x in (("query", q), ("key", k), ("value", v))
        )
        if attn_mask is not None:
            attn_mask = _merge_leading_axes("attn_mask", attn_mask, batch)
    mask, bias = mask_or_bias("attn_mask", attn_mask, q)
    if mask is not None and needs_gradient(q, k, v) and not torch.compiler.is_compiling():
        # PyTorch saves a float copy, so its callers may change the mask before the backward pass.
        mask = snapshot("attn_mask", mask)

    q_offset = k_shape[-2] - q_shape[-2] if ends_align else 0
    run: Any = _attend_dtensors if is_dtensor(q) else attention
    out = (run if pack is None else functools.partial(packed_attention, **pack))(
        q.transpose(-2, -3),
        k.transpose(-2, -3),
        v.transpose(-2, -3),
        bias=bias,
        mask=mask,
        causal=causal,
        q_offset=q_offset if causal else None,
        scale=scale,
        dropout=dropout if dropout < 1 else 0.0,
    )
    out = out if dropout < 1 else out * 0
    if len(batch) > MAX_BATCH_AXES:
        out = out.reshape(*batch, *out.shape[-3:])
    out = heads_first(out, query)
    return out if max(query.ndim, call.key.ndim, call.value.ndim) > 2 else out[0]


def _read_scale(scale: Any) -> Any:
    """One whose value is not known yet, or that may have a tangent, stays a tensor."""
    if isinstance(scale, Tensor) and not (scale.is_meta or is_plain(scale)):
        _check_constant("scale", scale)
        return scale if scale.is_floating_point() else scale.float()
    return _number("scale", scale)


def _attend_dtensors(q: Any, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """PyTorch's context parallelism passes shards of tokens that it may have reordered."""
    balances_load = _private.context_parallel_balances_load()
    if balances_load is None or not any(part.is_shard(q.ndim - 3) for part in q.placements):
        return attention(q, k, v, **options)  # type: ignore[no-any-return]
    if options["mask"] is not None or options["bias"] is not None:
        raise NotImplementedError(
            "attn_mask is given under PyTorch's context parallelism, which leaves the order of its "
            "keys open; expected None. trueattn.torch.ring_attention takes a mask"
        )
    order: Any = "zigzag" if balances_load else "contiguous"
    return ring_attention(q, k, v, order=order, **options)  # type: ignore[no-any-return]


def _check_tensors(call: Call) -> None:
    for name, tensor in (("query", call.query), ("key", call.key), ("value", call.value)):
        check_rank(name, tensor, "(..., length, head size)", 2, None)


def _check_causal_bias(call: Call) -> None:
    if call.is_causal:
        raise ValueError("is_causal is True; expected False, since attn_mask is a CausalBias")
    lengths = call.attn_mask.seq_len_q, call.attn_mask.seq_len_kv
    expected = call.query.shape[-2], call.key.shape[-2]
    if lengths != expected:
        raise ValueError(f"attn_mask is a CausalBias of size {lengths}; expected {expected}")


def _number(name: str, value: Any) -> Any:
    """PyTorch takes a bool or a 0-d tensor for a float."""
    if value is None or type(value) is float:
        return value
    if isinstance(value, Tensor):
        _check_constant(name, value)
        if value.is_meta:
            raise ValueError(f"{name} is on meta; expected a tensor that holds a value")
        return float(readable(name, value))
    return float(value) if type(value) is bool else value


def _check_constant(name: str, value: Tensor) -> None:
    if value.ndim or value.requires_grad or value.is_complex():
        raise TypeError(
            f"{name} is a tensor of shape {tuple(value.shape)} and type {value.dtype}, with "
            f"requires_grad={value.requires_grad}; expected one real number that has no gradient"
        )


def _read_types(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value after autocast, where the core will not see their types."""
    query, key, value, *_ = autocast(Inputs(call.query, call.key, call.value))
    for name, tensor in (("key", key), ("value", value)):
        if tensor.dtype != query.dtype:
            raise TypeError(f"{name} has type {tensor.dtype}; expected query's {query.dtype}")
    return query, key, value


def _read_mask(attn_mask: Tensor, rank: int) -> Tensor:
    while isinstance(attn_mask, Tensor) and attn_mask.ndim > rank and attn_mask.shape[0] == 1:
        attn_mask = attn_mask[0]
    check_rank("attn_mask", attn_mask, "no more dimensions than the scores", 0, rank)
    return attn_mask


def _is_empty(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether there are no key heads, or no elements where PyTorch then does not broadcast."""
    if is_known(k.shape[-3] == 0) or is_known(v.shape[-3] == 0):
        return True
    broadcasts = not q.shape[:-3] == k.shape[:-3] == v.shape[:-3] or q.shape[-3] < k.shape[-3]
    return broadcasts and any(is_known(math.prod(x.shape[:-1]) == 0) for x in (q, k, v))


def _zeros(call: Call, attn_mask: Any, leading: tuple[int, ...]) -> Tensor:
    """The output of a call with nothing to sum. All its gradients are zeros too.

    `leading` holds the scores' sizes before the last two, or none if nothing is broadcast.
    """
    query, key, value = _read_types(call)
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has head size {key.shape[-1]}; expected query's {query.shape[-1]}")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value has length {value.shape[-2]}; expected key's {key.shape[-2]}")
    if attn_mask is not None:
        check_rank("attn_mask", attn_mask, "any shape", 0, None)
        mask_or_bias("attn_mask", attn_mask, query)
        shape, scores = tuple(attn_mask.shape), (*leading, query.shape[-2], key.shape[-2])
        if any(n not in (1, full) for n, full in zip(shape[::-1], scores[::-1], strict=False)):
            raise ValueError(f"attn_mask has shape {shape}; expected it to broadcast to {scores}")
        attn_mask = attn_mask if attn_mask.ndim else None  # A 0-d one mixes with any device.
    check_devices([("query", query), ("key", key), ("value", value), ("attn_mask", attn_mask)])
    out = query.new_zeros((*query.shape[:-1], value.shape[-1]))
    for tensor in (call.query, call.key, call.value, call.attn_mask):
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            out = out + tensor[None][:0].sum()
    return out


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    if x.shape[-3] == 1:
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _match_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    """Gives k and v one head count, which divides q's."""
    counts = q.shape[-3], k.shape[-3], v.shape[-3]
    if counts[0] == counts[1] == counts[2]:
        return q, k, v
    heads = counts[0] if enable_gqa or counts[0] != 1 else max(counts)
    for name, count in (("key", counts[1]), ("value", counts[2])):
        if enable_gqa and (count == 0 or heads % count):
            raise ValueError(f"{name} has {count} heads; expected a divisor of query's {heads}")
        if not enable_gqa and count not in (1, heads):
            raise ValueError(f"{name} has {count} heads; expected 1 or {heads}, or enable_gqa=True")
    kv_heads = counts[1] if counts[1] == counts[2] else math.lcm(int(counts[1]), int(counts[2]))
    return _with_heads(q, heads), _with_heads(k, kv_heads), _with_heads(v, kv_heads)


def _batch_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    shapes = [tuple(x.shape[:-3]) for x in (q, k, v)]
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(
            f"query, key and value have the leading dimensions {shapes}; expected them to broadcast"
        ) from None


def _merge_leading_axes(name: str, x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Merges the first batch axes, so that MAX_BATCH_AXES remain."""
    merged = len(batch) - MAX_BATCH_AXES + 1
    x = readable(name, x)[(None,) * (len(batch) + 3 - x.ndim)]
    if math.prod(x.shape[:merged]) != 1:
        x = x.expand(*batch[:merged], *x.shape[merged:])
    return x.flatten(0, merged - 1)
