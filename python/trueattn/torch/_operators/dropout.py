"""Seeds, origins, and the words from which the dropout mask is drawn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trueattn import _native
from trueattn._arguments import origin_items, read_integer, read_seed
from trueattn.torch import _registration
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


def check_origin(origin: object, device: torch.device) -> tuple[int, ...] | Tensor:
    """Four ints, or one tensor of them if any is a tensor."""
    name = "dropout_origin"
    if origin is None:
        return origin_items(None)
    if isinstance(origin, Tensor):
        return _read_integers(name, origin, (4,), device)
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


def words(
    q: Tensor, kv_len: int, seed: int | Tensor, origin: tuple[int, ...] | Tensor
) -> Sequence[Tensor]:
    """The queries' words and the keys'. An origin that is a tensor may have batch axes."""
    seeds, number = (seed, 0) if isinstance(seed, Tensor) else (None, seed)
    origins, first = (origin, (0, 0, 0, 0)) if isinstance(origin, Tensor) else (None, origin)
    # A q without heads is left for the attention call to refuse, under its own name.
    sizes = [*q.shape[:-3], max(q.shape[-2], 1), q.shape[-3], kv_len]
    run = _kernel if is_plain(q, seeds, origins) else _operator
    # An operator's integers are signed, so the seed travels in halves.
    return run(seeds, origins, [number // 2**32, number % 2**32], first, sizes, 0, q.device)


def _new_words(*arguments: Any) -> list[Tensor]:
    *_, (*leading, q_len, kv_len), _, device = arguments
    return [
        torch.empty(*leading, length, 2, dtype=torch.int32, device=device)
        for length in (q_len, kv_len)
    ]


def _kernel(*arguments: Any) -> list[Tensor]:
    seeds, origins, (high, low), origin, _, mapped_axes, _ = arguments
    results = _new_words(*arguments)
    if not results[0].is_meta:
        arrays, seed = (*results, seeds, origins), high << 32 | low
        _native.dropout_words(arrays, seed, tuple(origin), mapped_axes, context(results[0]))
    return results


def _vmap(size: int, dims: Any, *arguments: Any) -> Sequence[Tensor]:
    seeds, origins, seed, origin, sizes, mapped_axes, device = arguments
    batch_axes = len(sizes) - 3
    if dims[0] is not None:
        seeds = _registration.mapped_first(seeds, dims[0], batch_axes)
    if dims[1] is not None:
        origins = _registration.mapped_first(origins, dims[1], batch_axes + 1)
    return _operator(seeds, origins, seed, origin, [size, *sizes], mapped_axes + 1, device)


_operator = _registration.define(
    "dropout_words",
    "Tensor? seeds, Tensor? origins, SymInt[] seed, SymInt[] origin, SymInt[] sizes, "
    "int mapped_axes, Device device",
    kernel=_kernel,
    fake=_new_words,
    vmap=_vmap,
    autograd=None,
)
