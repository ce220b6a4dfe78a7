"""How time grows with packed tokens, and what pages and row invariance cost."""

import argparse
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bench import measure, targets
from bench.report import Row, Table
from trueattn.torch import attention, packed_attention

GROWTH, MOST_GROWTH = 10, 12
PAGE_SIZE, MOST_FOR_PAGES = 16, 1.1
MOST_FOR_INVARIANCE = 1.03
SEQUENCE_LENGTH, HEADS, DIM = 200, 4, 64
COLUMNS = {"base ms": ">9.2f", "ms": ">9.2f", **targets.VERDICT_COLUMNS}


class Cached(NamedTuple):
    """Causal queries at the end of a cache."""

    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    dim: int


CACHED = {
    "decode, 32 / 8 heads of 128": Cached(4, 1, 4096, 32, 8, 128),
    "decode, 9 / 3 heads of 64": Cached(16, 1, 1024, 9, 3, 64),
    "prefill of 512 in 4096": Cached(1, 512, 4096, 9, 3, 64),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sequences", type=int, default=32, help="in the smaller pack")
    parser.add_argument("--dtype", help="float32 on the CPU and bfloat16 on a GPU, by default")


def _ratio(
    name: str, base: measure.Call, other: measure.Call, most: float, args: argparse.Namespace
) -> Row:
    times = measure.interleaved_times({"base ms": base, "ms": other}, args.device, args.rounds)
    ratio = times["ms"] / times["base ms"]
    row = {"measure": name, "value": ratio}
    if args.device == "cpu":
        row = dict(targets.verdict(name, ratio, most, at_most=True))
    return row | {label: 1e3 * seconds for label, seconds in times.items()}


def _packed_calls(count: int, draw: Callable[..., Tensor]) -> Mapping[str, measure.Call]:
    q, k, v, d_out = draw(4, count * SEQUENCE_LENGTH, HEADS, DIM)
    starts = torch.arange(count + 1, device=q.device) * SEQUENCE_LENGTH
    functions = {"starts": functools.partial(packed_attention, q_starts=starts, kv_starts=starts)}
    for name, numbers in (("ids", torch.arange(count)), ("shuffled ids", torch.randperm(count))):
        ids = numbers.repeat_interleave(SEQUENCE_LENGTH).to(q.device)
        functions[name] = functools.partial(attention, q_segment_ids=ids, kv_segment_ids=ids)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]

    def step(function: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(function(*leaves, causal=True), leaves, d_out)

    return {
        f"{mode}, by {name}": call
        for name, function in functions.items()
        for mode, call in (
            ("forward", functools.partial(function, q, k, v, causal=True)),
            ("step", functools.partial(step, function)),
        )
    }


def _cached_calls(sizes: Cached, draw: Callable[..., Tensor]) -> tuple[measure.Call, ...]:
    """On a contiguous cache, on shuffled pages, and on the contiguous cache with row invariance."""
    q = draw(sizes.batch, sizes.q_len, sizes.heads, sizes.dim)
    k, v = draw(2, sizes.batch, sizes.kv_len, sizes.kv_heads, sizes.dim)
    pools = [x.clone().view(-1, PAGE_SIZE, *x.shape[2:]) for x in (k, v)]
    table = torch.randperm(len(pools[0]), device=q.device).view(sizes.batch, -1)
    call = functools.partial(attention, q, causal=True, q_offset=sizes.kv_len - sizes.q_len)
    return (
        functools.partial(call, k, v),
        functools.partial(call, *pools, page_table=table),
        functools.partial(call, k, v, row_invariant=True),
    )


def run(args: argparse.Namespace) -> Iterator[Table]:
    dtype = args.dtype or ("float32" if args.device == "cpu" else "bfloat16")
    draw = functools.partial(torch.randn, dtype=getattr(torch, dtype), device=args.device)
    few, many = (_packed_calls(args.sequences * factor, draw) for factor in (1, GROWTH))
    yield Table(
        f"Time for {GROWTH} times the packed tokens, {dtype}",
        COLUMNS,
        [_ratio(name, few[name], many[name], MOST_GROWTH, args) for name in few],
        f"Base: {args.sequences} causal sequences of {SEQUENCE_LENGTH}, {HEADS} heads of {DIM}.",
    )
    paged, invariant = [], []
    for name, sizes in CACHED.items():
        contiguous, in_pages, with_flag = _cached_calls(sizes, draw)
        paged.append(_ratio(name, contiguous, in_pages, MOST_FOR_PAGES, args))
        invariant.append(_ratio(name, contiguous, with_flag, MOST_FOR_INVARIANCE, args))
    yield Table(f"Shuffled pages of {PAGE_SIZE} over a contiguous cache, {dtype}", COLUMNS, paged)
    yield Table(f"With row_invariant over without, {dtype}", COLUMNS, invariant)
