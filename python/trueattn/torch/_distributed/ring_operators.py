"""Runs the ring's passes over `torch.distributed`, inside operators that a compiler sees whole."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trueattn._arrays import Arrays
from trueattn._distributed import ring
from trueattn._distributed.layout import Chunk, Order, Ring, is_split, join_dropout_words
from trueattn._operands import (
    ARGUMENTS,
    INPUTS,
    OUTPUTS,
    TABLES,
    Inputs,
    Outputs,
    Scalars,
    named,
    pick,
    replaced,
)
from trueattn.torch import _private
from trueattn.torch._distributed import process_groups
from trueattn.torch._distributed.agreement import check_ranks_agree, describe_call, share_error
from trueattn.torch._operators import dropout_words, kernels
from trueattn.torch._operators.attention import Operators
from trueattn.torch._operators.kernels import Rows
from trueattn.torch._ops import ARRAY_OPS
from trueattn.torch._runtime import readable

State = TypeVar("State")

# These speak of the whole sequence, so all ranks must hold the same values. Tables may be
# too large to compare.
_COMMON = tuple(name for name in INPUTS if not is_split(name) and name not in TABLES)


class _Settings(NamedTuple):
    group_name: str
    order: Order


class _Rank:
    """This process as a `ring.Device`."""

    ops = ARRAY_OPS

    def __init__(self, group_name: Any, order: Order) -> None:
        self.group = _private.process_group_named(group_name)
        self.ring, self.rank = Ring(self.group.size(), order), self.group.rank()

    def forward(self, inputs: Arrays, scalars: Scalars) -> Arrays:
        return named(OUTPUTS, kernels.forward(Inputs(*pick(INPUTS, inputs)), scalars, False, True))

    def backward(self, arrays: Arrays, scalars: Scalars, wanted: Collection[str]) -> Arrays:
        rows = Rows(*pick(Rows._fields, arrays))
        return kernels.backward(Inputs(*pick(INPUTS, arrays)), scalars, rows, wanted)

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
        shards = named(INPUTS, layouts)
        given = [name for name in (*ARGUMENTS, *TABLES) if name in shards]
        self.ring.check({name: shards[name] for name in given}, scalars)


def _check(
    inputs: Inputs[Any], scalars: Scalars, mapped_dims: Inputs[Any] | None, *settings: Any
) -> None:
    rank = _Rank(*settings)
    try:
        kernels.check(inputs, scalars, mapped_dims, rank.validate)
        for name, tensor in named(INPUTS, inputs).items():
            check_readable(name, tensor)
        process_groups.check_can_send(rank.group, inputs.q.device)
    except Exception as error:
        if not torch.compiler.is_compiling():
            share_error(error, [rank.group], inputs.q.device)
        raise


def check_readable(name: str, tensor: Tensor) -> None:
    """The kernels would refuse such a tensor too, but only once the other ranks are waiting."""
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
    readable(name, tensor)


def _forward(
    inputs: Inputs[Any], scalars: Scalars, lse: bool, saved: bool, *settings: Any
) -> Outputs[Any]:
    rank, arrays = _Rank(*settings), named(INPUTS, inputs)
    _check(inputs, scalars, None, *settings)
    device = arrays["q"].device
    description = describe_call(inputs, scalars) | {
        "order": rank.ring.order,
        "the need for gradients": str(saved),
        "q's kind of device": device.type,
    }
    common = {name: arrays[name] for name in _COMMON if name in arrays}
    check_ranks_agree([rank.group], device, description, common)
    with process_groups.made_current(device):
        outputs = ring.forward(rank, arrays, scalars)
    kept = OUTPUTS if saved else ("out", "lse")
    return Outputs(**{name: x.contiguous() for name, x in outputs.items() if name in kept})


def _backward(
    inputs: Inputs[Any], scalars: Scalars, rows: Rows, wanted: Sequence[str], *settings: Any
) -> dict[str, Tensor]:
    rank, arrays = _Rank(*settings), named(INPUTS, inputs) | named(Rows._fields, rows)
    check_ranks_agree([rank.group], inputs.q.device, {"the list of gradients": str(wanted)})
    with process_groups.made_current(inputs.q.device):
        sums = ring.backward(rank, arrays, scalars, wanted)
    # A compiler counts on the strides that the shape rule gives.
    return {
        name: kernels.new_gradients(inputs, [name])[name].copy_(sums.pop(name)) for name in wanted
    }


_OPERATORS = Operators(
    "ring_attention",
    _Settings,
    dict.fromkeys(_Settings._fields, "str"),
    _check,
    _forward,
    _backward,
    refusal=ring.NO_TANGENTS,
)


def attend(
    inputs: Inputs[Any],
    scalars: Scalars,
    seed: Any,
    origin: Any,
    group: "dist.ProcessGroup",
    order: Order,
) -> Sequence[Tensor]:
    """The output and the LSE of this rank's shards, given a checked seed and origin."""
    if scalars.dropout > 0:
        q, layout, rank = inputs.q, Ring(dist.get_world_size(group), order), dist.get_rank(group)

        def make(queries: Chunk, keys: Chunk) -> Arrays:
            first = dropout_words.shift_origin(origin, (0, 0, queries.first, keys.first), q.device)
            return dropout_words.words(
                q.narrow(-3, queries.start, queries.size), keys.size, seed, first
            )

        queries, keys = layout.chunks(rank, q.shape[-3]), layout.chunks(rank, inputs.k.shape[-3])
        inputs = replaced(inputs, **join_dropout_words(ARRAY_OPS, queries, keys, make))
    return _OPERATORS.forward(inputs, scalars, _Settings(group.group_name, order), False)
