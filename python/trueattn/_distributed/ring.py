"""Ring attention's two passes, as one device runs them.

Queries stay. In step i a device holds the keys of the rank i places before it, and they move on
while it works. In the backward pass their gradients follow one step behind, and so arrive home.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol, TypeVar

from trueattn._arrays import Array, ArrayOps, Arrays, narrow
from trueattn._distributed.layout import Chunk, Ring, has_columns, place_queries, tokens_before
from trueattn._distributed.merge import Partial, merge
from trueattn._operands import INPUTS, Scalars, axis_from_end, inputs_where, primal

State = TypeVar("State")

NO_TANGENTS = (
    "ring_attention has no forward mode and no second derivatives; attention has both, also on "
    "sharded queries"
)
_TRAVELLING = inputs_where("ring", "travels")


class Device(Protocol):
    """One member of a ring. A rank, a step or a column may be a traced integer."""

    ops: ArrayOps
    ring: Ring
    rank: Any

    def forward(self, inputs: Arrays, scalars: Scalars) -> Arrays:
        """Runs the kernel, for `out`, `row_stats` and, in a 16-bit type, `out_residue`."""

    def backward(self, arrays: Arrays, scalars: Scalars, wanted: Collection[str]) -> Arrays:
        """Runs the kernel, for the gradients named in `wanted` (`d_q` and so on)."""

    def send(self, arrays: list[Arrays]) -> Callable[[], list[Arrays]]:
        """Starts sending to the next rank. The result waits for what the previous one sent."""

    def repeat(
        self, start: int, stop: int, step: Callable[[Any, State], State], state: State
    ) -> State:
        """Applies `step` for each index of the range."""

    def columns(self, array: Array, start: Any, size: int) -> Array:
        """A slice of the last axis."""

    def with_columns(self, array: Array, start: Any, columns: Array) -> Array:
        """The array with a slice of its last axis replaced, in place or not."""


def forward(device: Device, inputs: Arrays, scalars: Scalars) -> Arrays:
    """Gives `out`, `lse`, `row_stats` and, in a 16-bit type, `out_residue`.

    The dropout words in `inputs` are those of this device's own chunks.
    """
    ops, blocks = device.ops, _Blocks(device, inputs, scalars)

    def work(step: Any, keys: list[Arrays], merged: Partial | None) -> Partial:
        parts = [] if merged is None else [merged]
        for block, _ in blocks.of_step(step, keys, first=merged is None):
            result = device.forward(block, blocks.scalars)
            out, stats = ops.widen(result["out"]), result["row_stats"]
            if "out_residue" in result:
                out = out + ops.widen(result["out_residue"])
            parts.append(Partial(out, stats[..., 0], stats[..., 1]))
        return merge(ops, parts)

    merged = _circle(device, blocks.own_keys, work)
    return ops.rounded_output(merged.out, inputs["q"].dtype) | {
        "lse": merged.row_max + merged.log_sum,
        "row_stats": ops.xp.stack([merged.row_max, merged.log_sum], -1),
    }


def backward(device: Device, arrays: Arrays, scalars: Scalars, wanted: Collection[str]) -> Arrays:
    """`arrays` holds the inputs, the saved outputs, `d_out` and perhaps `d_lse`.

    The gradient of an input without a token axis is the share of this device's queries.
    """
    ops, xp, blocks = device.ops, device.ops.xp, _Blocks(device, arrays, scalars)
    travelling = [name for name in wanted if primal(name) in _TRAVELLING]
    Sums = tuple[Arrays, list[Arrays]]

    def work(step: Any, keys: list[Arrays], sums: Sums | None) -> Sums:
        staying, leaving = ({}, []) if sums is None else (dict(sums[0]), sums[1])
        wait = device.send(leaving) if leaving and travelling else None
        shares = []
        for block, column in blocks.of_step(step, keys, first=sums is None):
            names = [name for name in wanted if primal(name) in block]
            share = device.backward(block, blocks.scalars, names) if names else {}
            shares.append({name: ops.widen(share.pop(name)) for name in travelling})
            for name in [x for x in share if has_columns(primal(x), arrays[primal(x)])]:
                part = share.pop(name)
                if name not in staying:
                    shape = (*part.shape[:-1], arrays[primal(name)].shape[-1])
                    staying[name] = xp.zeros_like(xp.broadcast_to(part[..., :1], shape))
                staying[name] = device.with_columns(staying[name], column, part)
            _add(staying, {name: ops.widen(share.pop(name)) for name in list(share)})
        if wait is not None:
            shares = [_add(arrived, share) for arrived, share in zip(wait(), shares, strict=True)]
        return staying, shares

    gradients, shares = _circle(device, blocks.own_keys, work)
    if travelling and device.ring.devices > 1:
        shares = device.send(shares)()
    for name in travelling:
        gradients[name] = xp.concatenate(
            [share[name] for share in shares], axis_from_end(name, "S")
        )
    return {name: ops.cast(gradients[name], arrays[primal(name)].dtype) for name in wanted}


def _add(sums: Arrays, terms: Arrays) -> Arrays:
    """Adds in place where the framework can, since each sum is as large as a shard."""
    for name, term in terms.items():
        if name in sums:
            sums[name] += term
        else:
            sums[name] = term
    return sums


def _circle(
    device: Device, keys: list[Arrays], work: Callable[[Any, list[Arrays], State | None], State]
) -> State:
    """Folds `work` over the keys of every rank."""

    def pass_on(step: Any, carried: tuple[list[Arrays], Any]) -> tuple[list[Arrays], Any]:
        wait = device.send(carried[0])
        state = work(step, *carried)
        return wait(), state

    # The first step has no state and the last sends nothing, so they stand outside the loop.
    last, carried = device.ring.devices - 1, (keys, None)
    if last > 1:
        # A name for the first step's result would keep it in memory throughout the loop.
        carried = device.repeat(1, last, pass_on, pass_on(0, carried))
    elif last == 1:
        carried = pass_on(0, carried)
    return work(last, *carried)


class _Blocks:
    """Makes the kernel's arguments for all of a device's queries against one chunk of keys."""

    def __init__(self, device: Device, arrays: Arrays, scalars: Scalars) -> None:
        self._device, self._shard_length = device, arrays["k"].shape[-3]
        queries = device.ring.chunks(device.rank, arrays["q"].shape[-3])
        placed, self.scalars = place_queries(device.ops, arrays, scalars, queries)
        keys = {name: placed.pop(name) for name in _TRAVELLING if name in placed}
        if scalars.expressions:
            q = arrays["q"]
            placed["key_origin"] = device.ops.arange(1, q).reshape([1] * (q.ndim - 3))
        self._staying = placed
        self.own_keys = [
            {name: narrow(x, axis_from_end(name, "S"), start, size) for name, x in keys.items()}
            for _, start, size in device.ring.chunks(device.rank, self._shard_length)
        ]

    def of_step(self, step: Any, keys: list[Arrays], first: bool) -> Iterator[tuple[Arrays, Any]]:
        """Each block's arrays, and the column of the bias at which it starts."""
        ring = self._device.ring
        owner = (self._device.rank + ring.devices - step) % ring.devices
        for index, chunk in enumerate(ring.chunks(owner, self._shard_length)):
            column = owner * self._shard_length + chunk.start
            yield self._against(chunk, column, first and index == 0) | keys[index], column

    def _against(self, chunk: Chunk, column: Any, is_first: bool) -> Arrays:
        block = {}
        for name, array in self._staying.items():
            rule = INPUTS[name].ring if name in INPUTS else "stays"
            if rule == "position":
                block[name] = array - chunk.first
            elif rule == "key_origin":
                block[name] = array + chunk.first
            elif rule == "key_count":
                block[name] = tokens_before(self._device.ops, array, [chunk])
            elif has_columns(name, array):
                block[name] = self._device.columns(array, column, chunk.size)
            elif rule != "once" or is_first:
                block[name] = array
        return block
