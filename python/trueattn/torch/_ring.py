"""Ring attention on a process group, and the helpers that go with it."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor

from trueattn._arguments import read_flag, read_scalars
from trueattn._distributed import layout, merge
from trueattn._distributed.layout import Order, Ring
from trueattn._operands import Inputs, Scalars
from trueattn.torch._attention import Options, split_options
from trueattn.torch._distributed import comparison, ring_operators
from trueattn.torch._operators import dropout_words
from trueattn.torch._operators.inputs import read_inputs, refuse_dtensors
from trueattn.torch._ops import ARRAY_OPS
from trueattn.torch._runtime import check_devices, is_dtensor, readable

_KEYWORDS = tuple(Options.__annotations__)


@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    order: Order = "contiguous",
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    order: Order = "contiguous",
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    order: Order = "contiguous",
    return_lse: bool,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, Tensor]: ...
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    order: Order = "contiguous",
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over a sequence that is split among the ranks of a process group.

    All ranks call it, and its backward pass, together and with tensors of the same shapes. Each
    gets the results for its own queries.

    Args:
        q: This rank's queries. `q_positions` and `q_segment_ids` are split alike.
        k: This rank's keys. `kv_segment_ids` is split alike.
        v: This rank's values.
        group: The ranks of the ring; all by default.
        order: With "contiguous", rank r holds the r-th part of the sequence. With "zigzag" it holds
            the r-th part of what `to_zigzag` gives, which evens out causal work.
        return_lse: Also return the LSE of this rank's queries.
        **options: The keywords of `attention`. `bias` and `mask` hold this rank's queries and all
            keys, in the ring's order, or broadcast. Offsets, positions, lengths, windows and
            dropout speak of the whole sequence in its natural order. If the ranks do not divide
            the length, pad the sequence and give its true length as `kv_lengths`.

    The gradient of `sinks`, of a captured tensor and of a bias without a query axis is the share of
    this rank's queries: sum it over the ranks, like that of any weight that they all hold.

    If `q` is a DTensor, the mesh dimension that shards its tokens is the ring, and the arguments
    and results are whole, as for `attention`. Such gradients are then summed for you, and in
    contiguous order any length is padded.

    Raises:
        TypeError, ValueError: On all ranks, if any has a wrong argument or they disagree.
    """
    # A q of the wrong kind must not part this rank from the others.
    is_whole = is_dtensor(q) or (is_dtensor(k) and is_dtensor(v))
    attend = _attend_whole if is_whole else _attend_shards
    results = attend(q, k, v, group, order, return_lse, dict(options))
    return (results[0], results[1]) if return_lse else results[0]


def _read_group(group: Any) -> "dist.ProcessGroup":
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("group is None and there is no default; call init_process_group first")
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; expected a process group that holds this rank")
    return group


def _read_options(
    q: Any, k: Any, v: Any, lse: Any, options: dict[str, Any]
) -> tuple[Inputs[Any], Scalars, Any, Any, bool]:
    given, numbers = split_options("ring_attention", _KEYWORDS, q, k, v, options)
    inputs, scalars = read_inputs(given), read_scalars(*numbers)
    Ring.check_options(inputs.page_table, scalars)
    return (
        inputs,
        scalars,
        options.get("seed"),
        options.get("dropout_origin"),
        read_flag("return_lse", lse),
    )


def _attend_whole(
    q: Any, k: Any, v: Any, group: Any, order: Order, lse: Any, options: dict[str, Any]
) -> list[Tensor]:
    from trueattn.torch._distributed import dtensor

    try:
        if group is not None:
            raise ValueError("group is given with DTensors; expected None, as q's mesh is the ring")
        call = _read_options(q, k, v, lse, options)
    except Exception as error:
        return dtensor.fail(error, q, k, v)
    return dtensor.attend_in_ring(*call, order)


def _attend_shards(
    q: Any, k: Any, v: Any, group: Any, order: Order, lse: Any, options: dict[str, Any]
) -> list[Tensor]:
    group = _read_group(group)
    try:
        inputs, scalars, seed, origin, _ = _read_options(q, k, v, lse, options)
        refuse_dtensors(inputs)
        Ring(dist.get_world_size(group), order)
        dropout = comparison.read_dropout(scalars, seed, origin, q.device)
    except Exception as error:
        return comparison.fail(error, [group], q, v)
    if dropout is not None:
        # The ring's operator compares all else, but it sees the dropout words and not their seed.
        agreed = comparison.compare([group], q.device, scalars, dropout)
        seed = dropout_words.check_seed(dropout.seed, q.device)
        origin = dropout.origin
        if torch.compiler.is_compiling():
            origin = dropout_words.shift_origin(origin, ((~agreed).long(), 0, 0, 0), q.device)
    return list(ring_operators.attend(inputs, scalars, seed, origin, group, order))


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Merges the attentions of the same queries over disjoint sets of keys.

    It works in float32, or float64, and is differentiable. Give `sinks` to one part only.

    Args:
        outs: The parts' outputs, each (B, T, H, E).
        lses: Their LSEs, each (B, H, T).

    Returns:
        The output and the LSE over all the keys.
    """
    parts = {
        f"{name}[{index}]": tensor
        for name, tensors in (("outs", outs), ("lses", lses))
        for index, tensor in enumerate(tensors)
    }
    for name, tensor in parts.items():
        _expect_tensor(name, tensor)
    if parts:
        check_devices(parts.items())
    return merge.merge_attention(ARRAY_OPS, list(outs), list(lses))


def to_zigzag(x: Tensor, devices: int, *, axis: int) -> Tensor:
    """Reorders an axis of tokens for `ring_attention(order="zigzag")`.

    The axis is padded with zeros and cut into 2 * devices chunks. The result's r-th equal part
    holds chunks r and 2 * devices - 1 - r.
    """
    _expect_tensor("x", x)
    reordered: Tensor = layout.to_zigzag(ARRAY_OPS, x, devices, axis)
    return reordered


def from_zigzag(x: Tensor, devices: int, *, axis: int, length: int | None = None) -> Tensor:
    """Undoes `to_zigzag`. Given the true `length`, it drops the padding too."""
    _expect_tensor("x", x)
    restored: Tensor = layout.from_zigzag(ARRAY_OPS, x, devices, axis, length)
    return restored


def _expect_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a tensor")
    tensor: Any = value
    readable(name, tensor.to_local() if is_dtensor(tensor) else tensor)
