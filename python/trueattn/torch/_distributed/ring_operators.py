"""Runs the ring's passes over `torch.distributed`, inside operators that a compiler sees whole."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trueattn._arguments import Inputs, Scalars
from trueattn._arrays import ArrayOps, Arrays
from trueattn._distributed import ring as schedule
from trueattn._distributed.layout import Order, Ring, token_axis
from trueattn.torch import _private
from trueattn.torch._distributed import groups as _groups
from trueattn.torch._distributed.agreement import check_ranks_agree, describe_call, share_error
from trueattn.torch._operators import dropout as _dropout
from trueattn.torch._operators import kernels
from trueattn.torch._operators.attention import Operators
from trueattn.torch._operators.kernels import TRAINABLE, Tensors
from trueattn.torch._runtime import readable

State = TypeVar("State")

ARRAY_OPS = ArrayOps(
    xp=torch,
    cast=lambda tensor, dtype: tensor.to(dtype),
    detach=lambda tensor: tensor.detach(),
    arange=lambda count, like: torch.arange(count, device=like.device),
)

_OUTPUTS = ("out", "out_residue", "lse", "row_stats")
_ROWS = ("d_out", "d_lse", "out", "row_stats", "out_residue")
_GRADIENTS = tuple(f"d_{Inputs._fields[at]}" for at in TRAINABLE)
# These speak of the whole sequence, so all ranks must hold the same values.
_COMMON = tuple(name for name in Inputs._fields if token_axis(name) is None)


class _Rank:
    """This process as a `schedule.Device`."""

    ops = ARRAY_OPS

    def __init__(self, group_name: Any, order: Order) -> None:
        self.group = _private.process_group_named(group_name)
        self.ring, self.rank = Ring(self.group.size(), order), self.group.rank()

    def forward(self, inputs: Arrays, scalars: Scalars) -> Arrays:
        return _named(
            _OUTPUTS, kernels.forward(_pick(Inputs._fields, inputs), scalars, False, True)
        )

    def backward(self, arrays: Arrays, scalars: Scalars, wanted: Collection[str]) -> Arrays:
        inputs, rows = _pick(Inputs._fields, arrays), _pick(_ROWS, arrays)
        gradients = kernels.backward(inputs, scalars, rows, [name in wanted for name in _GRADIENTS])
        return _named([name for name in _GRADIENTS if name in wanted], gradients)

    def send(self, arrays: list[Arrays]) -> Callable[[], list[Arrays]]:
        after, before = ((self.rank + step) % self.ring.devices for step in (1, -1))
        arriving = [{name: x.new_empty(x.shape) for name, x in part.items()} for part in arrays]
        transfers = []
        for sent, received in zip(arrays, arriving, strict=True):
            for name, tensor in sent.items():
                if tensor.numel():
                    transfers += [
                        dist.P2POp(
                            dist.isend, tensor.contiguous(), group=self.group, group_peer=after
                        ),
                        dist.P2POp(dist.irecv, received[name], group=self.group, group_peer=before),
                    ]
        requests = dist.batch_isend_irecv(transfers) if transfers else []

        def wait() -> list[Arrays]:
            while requests:
                requests.pop().wait()
            transfers.clear()  # They kept the outgoing copies alive.
            return arriving

        return wait

    def repeat(
        self, start: int, stop: int, step: Callable[[Any, State], State], state: State
    ) -> State:
        for index in range(start, stop):
            state = step(index, state)
        return state

    def columns(self, array: Tensor, start: int, size: int) -> Tensor:
        return array.narrow(-1, start, size)

    def with_columns(self, array: Tensor, start: int, columns: Tensor) -> Tensor:
        self.columns(array, start, columns.shape[-1]).copy_(columns)
        return array

    def validate(self, layouts: Sequence[Any], scalars: Scalars) -> None:
        # The dropout words are of our making: a fault in them is one in q or k, to be named so.
        if 0 < scalars.dropout < 1:
            scalars = scalars._replace(dropout=0.0)
        self.ring.check(_named(Inputs._fields[:-2], layouts), scalars)


def _named(names: Sequence[str], values: Sequence[Any]) -> Arrays:
    return {name: value for name, value in zip(names, values, strict=False) if value is not None}


def _pick(names: Sequence[str], arrays: Arrays) -> Tensors:
    return tuple(arrays.get(name) for name in names)


def _check(
    inputs: Tensors, scalars: Scalars, mapped_dims: Sequence[int | None], *settings: Any
) -> None:
    rank = _Rank(*settings)
    try:
        kernels.check(inputs, scalars, mapped_dims, rank.validate)
        for name, tensor in _named(Inputs._fields, inputs).items():
            check_readable(name, tensor)
        _groups.check_can_send(rank.group, inputs[0].device)
    except Exception as error:
        if not torch.compiler.is_compiling():
            share_error(error, [rank.group], inputs[0].device)
        raise


def check_readable(name: str, tensor: Tensor) -> None:
    """The kernels would refuse such a tensor too, but only once the other ranks are waiting."""
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
    readable(name, tensor)


def _forward(inputs: Tensors, scalars: Scalars, lse: bool, saved: bool, *settings: Any) -> Tensors:
    rank, arrays = _Rank(*settings), _named(Inputs._fields, inputs)
    _check(inputs, scalars, (), *settings)
    device = arrays["q"].device
    description = describe_call(inputs, scalars) | {
        "order": rank.ring.order,
        "the need for gradients": str(saved),
        "q's kind of device": device.type,
    }
    common = {name: arrays[name] for name in _COMMON if name in arrays}
    check_ranks_agree([rank.group], device, description, common)
    with _groups.made_current(device):
        outputs = schedule.forward(rank, arrays, scalars)
    names = _OUTPUTS if saved else ("out", "lse")
    return _pick(_OUTPUTS, {name: x.contiguous() for name, x in outputs.items() if name in names})


def _backward(
    inputs: Tensors, scalars: Scalars, rows: Tensors, wanted: Sequence[bool], *settings: Any
) -> list[Tensor]:
    rank = _Rank(*settings)
    names = [name for name, on in zip(_GRADIENTS, wanted, strict=True) if on]
    arrays = _named(Inputs._fields, inputs) | _named(_ROWS, rows)
    check_ranks_agree([rank.group], arrays["q"].device, {"the list of gradients": str(names)})
    with _groups.made_current(arrays["q"].device):
        sums = schedule.backward(rank, arrays, scalars, names)
    # A compiler counts on the strides that the shape rule gives.
    return [
        torch.empty_like(arrays[name.removeprefix("d_")]).copy_(sums.pop(name)) for name in names
    ]


_OPERATORS = Operators(
    "ring_attention", ("str group_name", "str order"), _check, _forward, _backward
)


def attend(
    tensors: Tensors,
    scalars: Scalars,
    seed: Any,
    origin: Any,
    group: "dist.ProcessGroup",
    order: Order,
) -> Sequence[Tensor]:
    """The output and the LSE of this rank's shards, given a checked seed and origin."""
    ring = Ring(dist.get_world_size(group), order)
    words: Sequence[Tensor | None] = (None, None)
    if scalars.dropout > 0:
        words = _own_words(
            ring, dist.get_rank(group), tensors[0], tensors[1].shape[-3], seed, origin
        )
    return _OPERATORS.forward(*tensors, *words, *scalars, group.group_name, order, False)


def _own_words(
    ring: Ring, rank: int, q: Tensor, kv_len: int, seed: Any, origin: Any
) -> list[Tensor]:
    """The keys' words travel with them, so each rank makes only those of its own tokens."""
    parts = []
    for queries, keys in zip(
        ring.chunks(rank, q.shape[-3]), ring.chunks(rank, kv_len), strict=True
    ):
        first = _dropout.shift_origin(origin, (0, 0, queries.first, keys.first), q.device)
        parts.append(
            _dropout.words(q.narrow(-3, queries.start, queries.size), keys.size, seed, first)
        )
    return [torch.cat([part[side] for part in parts], -2) for side in range(2)]
