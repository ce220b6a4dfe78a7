"""The peak memory of each rank in a causal step of PyTorch's ring attention, as ranks double."""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from bench import measure
from bench.report import Row, Table
from trueattn.torch import ring_attention

TARGET_RATIO = 0.6
WARM_UP_TOKENS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--length", type=int, default=8192, help="tokens of all ranks together")
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--ranks", type=int, default=8, help="the most to try")


def _step(tokens: int, args: argparse.Namespace) -> None:
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    shape = (1, tokens, args.heads, args.dim)
    q, k, v, d_out = (torch.randn(shape, dtype=dtype, device=args.device) for _ in range(4))
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    torch.autograd.grad(ring_attention(q, k, v, causal=True, order="zigzag"), leaves, d_out)


def _measure_rank(
    rank: int, ranks: int, store: str, args: argparse.Namespace, peaks: "SimpleQueue[int | None]"
) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    if args.device == "cuda":
        torch.cuda.set_device(rank)
    backend = "gloo" if args.device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{store}", world_size=ranks, rank=rank)
    _step(WARM_UP_TOKENS, args)
    tokens = 2 * -(-args.length // (2 * ranks))
    peaks.put(measure.peak_memory(lambda: _step(tokens, args), args.device))
    dist.destroy_process_group()


def _peaks(ranks: int, args: argparse.Namespace) -> list[int]:
    # The server imports PyTorch once for all ranks.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    peaks = context.SimpleQueue()
    sizes = argparse.Namespace(
        length=args.length, heads=args.heads, dim=args.dim, device=args.device
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, f"{folder}/store", sizes, peaks)
        start_processes(_measure_rank, arguments, ranks, start_method="forkserver")
    return [peak for _ in range(ranks) if (peak := peaks.get()) is not None]


def _rows(args: argparse.Namespace) -> Iterator[Row]:
    most = args.ranks if args.device == "cpu" else min(args.ranks, torch.cuda.device_count())
    previous = None
    for ranks in (2**power for power in range(most.bit_length())):
        if not (peaks := _peaks(ranks, args)):
            return
        ratio = max(peaks) / previous if previous else None
        yield {
            "ranks": ranks,
            "least MiB": measure.mebibytes(min(peaks)),
            "most MiB": measure.mebibytes(max(peaks)),
            "ratio": ratio,
            "met": None if ratio is None else ratio <= TARGET_RATIO,
            "bytes of each rank": peaks,
        }
        previous = max(peaks)


def run(args: argparse.Namespace) -> Iterator[Table]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # The ranks' malloc then returns freed tensors at once, so the resident set counts live ones.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", "65536")
    yield Table(
        f"Peak memory of each rank of a ring, at length {args.length}",
        {"ranks": ">5d", "least MiB": ">9.1f", "most MiB": ">9.1f", "ratio": ">6.2f", "met": "<3"},
        _rows(args),
        f"{args.heads} heads of {args.dim}; inputs, outputs and gradients count. The ratio is to"
        f" the row above, and its target is {TARGET_RATIO} or less.",
    )
