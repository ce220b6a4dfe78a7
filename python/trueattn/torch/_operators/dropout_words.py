"""Seeds, origins, and the words from which the dropout mask is drawn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn import _native
from trueattn._arguments import origin_items, read_integer, read_seed
from trueattn._operands import Inputs, Scalars, key_count, replaced
from trueattn.torch._registration import Schema, define, mapped_first
from trueattn.torch._runtime import cast, context, is_plain, readable, to_device

_INTEGER_TYPES = (torch.int32, torch.int64, torch.uint32, torch.uint64)


def _read_integers(
    name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device
) -> Tensor:
    if tensor.dtype not in _INTEGER_TYPES:
        raise TypeError(f"{name} has type {tensor.dtype}; expected a 32-bit or 64-bit integer type")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {shape}")
    return to_device(name, cast(name, readable(name, tensor), torch.int64), device)


def check_seed(seed: object, device: torch.device) -> int | Tensor:
    if seed is None:
        # It stays on the device, so nothing waits and a CUDA graph draws anew at each replay.
        return torch.randint(2**63 - 1, (), device=device)
    return _read_integers("seed", seed, (), device) if isinstance(seed, Tensor) else read_seed(seed)


def check_origin(
    origin: object, device: torch.device, q_starts: Tensor | None = None
) -> tuple[int, ...] | Tensor:
    """Four ints, or one tensor of them if any is a tensor. A packed sequence may have its own."""
    name = "dropout_origin"
    if origin is None:
        return origin_items(None)
    if isinstance(origin, Tensor):
        sequences = (q_starts.shape[-1] - 1,) if q_starts is not None and origin.ndim > 1 else ()
        return _read_integers(name, origin, (*sequences, 4), device)
    items: list[Any] = [
        _read_integers(name, item, (), device)
        if isinstance(item, Tensor)
        else read_integer(name, item)
        for item in origin_items(origin)
    ]
    return _join_origin(items, device)


def shift_origin(
    origin: tuple[int, ...] | Tensor, shifts: Sequence[int | Tensor], device: torch.device
) -> tuple[int, ...] | Tensor:
    """The origin of a part that starts at `shifts` within the problem."""
    items = origin.unbind(-1) if isinstance(origin, Tensor) else origin
    return _join_origin([items[at] % 2**32 + shifts[at] for at in range(4)], device)


def _join_origin(items: Sequence[Any], device: torch.device) -> tuple[int, ...] | Tensor:
    if not any(isinstance(item, Tensor) for item in items):
        return tuple(items)
    # Filling, unlike copying from the host, neither waits nor upsets a CUDA graph.
    tensors = [
        item if isinstance(item, Tensor) else torch.full((), item, dtype=torch.int64, device=device)
        for item in items
    ]
    return torch.stack(torch.broadcast_tensors(*tensors), -1)


class _Request(NamedTuple):
    seeds: Tensor | None
    origins: Tensor | None
    # An operator's integers are signed, so the seed travels in halves, the high one first.
    seed: Sequence[int]
    origin: Sequence[int]
    # The batch axes, the heads, the queries and the keys.
    sizes: Sequence[int]
    mapped_axes: int
    device: torch.device
    q_starts: Tensor | None
    kv_starts: Tensor | None


def with_words(inputs: Inputs[Any], scalars: Scalars, seed: object, origin: object) -> Inputs[Any]:
    """Given the caller's seed and origin."""
    if not scalars.dropout > 0:
        return inputs
    first = check_origin(origin, inputs.q.device, inputs.q_starts)
    return replaced(inputs, **words_of(inputs, check_seed(seed, inputs.q.device), first))


def words_of(
    inputs: Inputs[Any], seed: int | Tensor, origin: tuple[int, ...] | Tensor
) -> dict[str, Tensor]:
    kv_len = key_count(inputs.k.shape, inputs.page_table)
    return words(inputs.q, kv_len, seed, origin, inputs.q_starts, inputs.kv_starts)


def words(
    q: Tensor,
    kv_len: int,
    seed: int | Tensor,
    origin: tuple[int, ...] | Tensor,
    q_starts: Tensor | None = None,
    kv_starts: Tensor | None = None,
) -> dict[str, Tensor]:
    """The two inputs that hold them. An origin that is a tensor may have batch axes."""
    seeds, number = (seed, 0) if isinstance(seed, Tensor) else (None, seed)
    origins, first = (origin, (0, 0, 0, 0)) if isinstance(origin, Tensor) else (None, origin)
    # A q without heads is left for the attention call to refuse, under its own name.
    sizes = [*q.shape[:-3], max(q.shape[-2], 1), q.shape[-3], kv_len]
    run = _kernel if is_plain(q, seeds, origins, q_starts, kv_starts) else _operator
    halves = [number // 2**32, number % 2**32]
    of_queries, of_keys = run(
        _Request(seeds, origins, halves, first, sizes, 0, q.device, q_starts, kv_starts)
    )
    return {"q_dropout_words": of_queries, "kv_dropout_words": of_keys}


def _new_words(request: _Request) -> list[Tensor]:
    *batch, heads, q_len, kv_len = request.sizes
    sequences = []  # Paged keys are not packed.
    if request.q_starts is not None and request.kv_starts is None:
        sequences = [max(request.q_starts.shape[-1] - 1, 0)]
    return [
        torch.empty(*batch, *shape, 2, dtype=torch.int32, device=request.device)
        for shape in ((heads, q_len), (*sequences, heads, kv_len))
    ]


def _kernel(request: _Request) -> list[Tensor]:
    results, (high, low) = _new_words(request), request.seed
    if not results[0].is_meta:
        arrays = (*results, request.seeds, request.origins, request.q_starts, request.kv_starts)
        origin = tuple(request.origin)
        _native.dropout_words(
            arrays, high << 32 | low, origin, request.mapped_axes, context(results[0])
        )
    return results


def _vmap(size: int, dims: Any, request: Any) -> Sequence[Tensor]:
    (mapped,), batch_axes = dims, len(request.sizes) - 3
    entry_axes = batch_axes + (request.q_starts is not None)
    ranks = {"seeds": entry_axes, "origins": entry_axes + 1}
    for name, rank in (ranks | dict.fromkeys(_ADDED, batch_axes + 1)).items():
        if (dim := getattr(mapped, name)) is not None:
            request = request._replace(**{name: mapped_first(getattr(request, name), dim, rank)})
    return _operator(
        request._replace(sizes=[size, *request.sizes], mapped_axes=request.mapped_axes + 1)
    )


_PARAMETERS = {
    **dict.fromkeys(("seeds", "origins"), "Tensor?"),
    **dict.fromkeys(("seed", "origin", "sizes"), "SymInt[]"),
    "mapped_axes": "int",
    "device": "Device",
}
_ADDED = dict.fromkeys(("q_starts", "kv_starts"), ("Tensor?", None))
_operator = define(
    "dropout_words",
    Schema([_Request], _PARAMETERS, _ADDED),
    kernel=_kernel,
    fake=_new_words,
    vmap=_vmap,
    autograd=None,
)
