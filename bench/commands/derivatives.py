"""A JVP and a gradient penalty's step beside PyTorch's math attention, and their memory."""

import argparse
import ctypes
import functools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import measure, targets
from bench.report import Row, Table
from trueattn.torch import attention, attention_weights

HEADS, DIM = 8, 64
JVP_SPEEDUP, MOST_FORWARDS, PENALTY_SPEEDUP, SCRATCH_MIB = 3, 3.5, 2.5, 100
WARM_UP_LENGTH = 256
M_MMAP_THRESHOLD = -3  # Of glibc's mallopt.
COLUMNS = {"ms": ">9.1f", "other ms": ">9.1f", **targets.VERDICT_COLUMNS}

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--long-length", type=int, default=32768, help="for the memory")
    parser.add_argument("--dtype", help="float32 on the CPU and bfloat16 on a GPU, by default")


def _draw(dtype: torch.dtype, device: str, *shape: int) -> list[Tensor]:
    """q, k, v and their tangents."""
    return [torch.randn(shape, dtype=dtype, device=device) for _ in range(6)]


def _math(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def _jvp(function: Attention, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The output and its tangent, as q, k and v all move."""
    return torch.func.jvp(function, tuple(tensors[:3]), tuple(tensors[3:]))


def _penalty_step(function: Attention, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The gradients of a loss's squared gradients, all by q, k and v."""
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
    return torch.autograd.grad(torch.stack([x.square().sum() for x in first]).sum(), leaves)


def _times(dtype: torch.dtype, args: argparse.Namespace) -> Iterator[Row]:
    ours = _draw(dtype, args.device, 1, args.length, HEADS, DIM)
    theirs = [x.transpose(-2, -3).contiguous() for x in ours]
    calls: dict[str, measure.Call] = {"forward": lambda: attention(*ours[:3])}
    for name, step in (("JVP", _jvp), ("penalty", _penalty_step)):
        calls[name] = functools.partial(step, attention, ours)
        calls[f"math {name}"] = functools.partial(step, _math, theirs)
    calls["weights"] = lambda: attention_weights(*ours[:2])
    calls["math weights"] = lambda: (theirs[0] * DIM**-0.5 @ theirs[1].mT).float().softmax(-1)
    times = measure.interleaved_times(calls, args.device, args.rounds)

    def row(label: str, own: str, other: str, target: float | None, at_most: bool = False) -> Row:
        ratio = times[own] / times[other] if at_most else times[other] / times[own]
        verdict: Row = {"measure": label, "value": ratio}
        if args.device == "cpu" and target is not None:
            verdict = targets.verdict(label, ratio, target, at_most=at_most)
        return {**verdict, "ms": 1e3 * times[own], "other ms": 1e3 * times[other]}

    yield row("JVP, speed over math attention", "JVP", "math JVP", JVP_SPEEDUP)
    yield row("JVP, time over our forward pass", "JVP", "forward", MOST_FORWARDS, at_most=True)
    yield row("penalty, speed over math attention", "penalty", "math penalty", PENALTY_SPEEDUP)
    yield row("weights, speed over a softmax", "weights", "math weights", None)


def _mebibytes_beyond(
    step: Callable[..., object], results: int, length: int, dtype: torch.dtype, device: str
) -> float | None:
    """In a process of its own, whose malloc keeps no freed tensor: those would count too."""
    if device == "cpu":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, measure.MIB)
    step(attention, _draw(dtype, device, 1, WARM_UP_LENGTH, 1, DIM))
    tensors = _draw(dtype, device, 1, length, 1, DIM)
    peak = measure.peak_memory(functools.partial(step, attention, tensors), device)
    return None if peak is None else max(peak - results * tensors[0].nbytes, 0) / measure.MIB


def _memory(dtype: torch.dtype, args: argparse.Namespace) -> Iterator[Row]:
    # A step's tensors are the output and two sets of gradients. Autograd's others count against us.
    with multiprocessing.get_context("spawn").Pool(1) as process:
        for name, step, results in (("JVP", _jvp, 2), ("penalty", _penalty_step, 7)):
            size = process.apply(
                _mebibytes_beyond, (step, results, args.long_length, dtype, args.device)
            )
            if size is not None:
                yield targets.verdict(
                    f"{name}, MiB beyond its tensors", size, SCRATCH_MIB, at_most=True
                )


def run(args: argparse.Namespace) -> Iterator[Table]:
    dtype = getattr(torch, args.dtype or ("float32" if args.device == "cpu" else "bfloat16"))
    title = f"Derivatives at length {args.length}, with {HEADS} heads of {DIM}"
    yield Table(title, COLUMNS, _times(dtype, args))
    yield Table(
        f"Their memory at length {args.long_length}, with one head",
        targets.VERDICT_COLUMNS,
        _memory(dtype, args),
    )
