"""Times trueattn beside its peers, and checks the targets.

A workload is a name from bench/workloads.json, a class (plain, masked, hard, decode, real), or a
line:

    batch=2,heads=8,kv_heads=2,q_len=1024,kv_len=1024,dim=96,causal,window=255
    heads=4,q_len=512,bias=1hqk,dropout=0.1,key_mask,documents=400+112
"""

import argparse
import importlib.util
import itertools
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

import torch

from bench import chart, contenders, machine, measure, targets, workloads
from bench.contenders import OURS, Contender
from bench.problem import Problem, Reference
from bench.report import Row, Table
from bench.targets import Outcome, Race

FORCE_PORTABLE = "TRUEATTN_CUDA_PORTABLE"
REFUSAL_LENGTH = 60
LARGE_CACHE_BYTES = 64 * measure.MIB
COLUMNS = {
    "workload": "<14",
    "layout": "<6",
    "mode": "<7",
    "contender": "<13",
    "ms": ">9.3f",
    "GFLOP/s": ">9.1f",
    "of peak": ">7.0%",
    "of bandwidth": ">7.0%",
    "time / ours": ">6.2f",
    "peak MiB": ">8.1f",
    "scratch MiB": ">8.1f",
    "error": ">7.1e",
    "repeats": "<3",
    "refusal": "<7",
}
NOTE = (
    "FLOPs count visible pairs only. Peak memory is what a call holds beyond its inputs; scratch "
    "leaves out the output and the gradients too. The error is the largest relative error among "
    "output and gradients, against float64 with dropout off."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="default: every named one")
    parser.add_argument(
        "--dtype",
        nargs="+",
        choices=("float32", "bfloat16", "float16"),
        help="default: float32 and bfloat16 on the CPU, bfloat16 on a GPU",
    )
    parser.add_argument(
        "--mode",
        nargs="+",
        choices=("forward", "step"),
        default=("forward", "step"),
        help="a step is forward plus backward; decoding is always forward (default: both)",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[name for name in contenders.ENTRIES if name != OURS],
        help="default: every one that is importable and serves the device",
    )
    parser.add_argument(
        "--time-only", action="store_true", help="skip memory, error and repetition"
    )


def _enter(problem: Problem, names: Sequence[str], race: Race) -> dict[str, Contender]:
    """The contenders that accept the problem. A peer may refuse it; trueattn may not."""
    entrants = {}
    for name in names:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                contender = contenders.ENTRIES[name].prepare(problem)
                contender.results()
        except Exception as error:
            if name.startswith(OURS):
                raise
            race.refusals[name] = (str(error).strip() or repr(error)).splitlines()[0]
        else:
            entrants[name] = contender
    return entrants


def _inspect(problem: Problem, entrants: dict[str, Contender], race: Race) -> None:
    reference = Reference(problem)
    for name, contender in entrants.items():
        outcome = race.outcomes[name]
        with contender.setting():
            outcome.peak_bytes = measure.peak_memory(contender.run, problem.device)
        if outcome.peak_bytes is not None:
            outcome.scratch_bytes = max(outcome.peak_bytes - problem.result_bytes, 0)
        outcome.repeats = measure.bits_repeat(contender.results)
        # Every library draws another dropout mask, so only results without one can be compared.
        exact = contender
        if problem.workload.dropout:
            exact = contenders.ENTRIES[name].prepare(problem.without_dropout())
        outcome.error = reference.error(exact.results())


def _race(workload: workloads.Workload, dtype: str, mode: str, args: argparse.Namespace) -> Race:
    problem = Problem(workload, getattr(torch, dtype), args.device, mode == "step")
    race = Race(workload, dtype, mode, problem.flops(), sum(x.numel() for x in problem.inputs))
    entrants = _enter(problem, [OURS, *args.peers], race)
    times = measure.interleaved_times(
        {name: contender.run for name, contender in entrants.items()},
        args.device,
        args.rounds,
        {name: contender.setting for name, contender in entrants.items()},
    )
    peak = machine.peak_flops(args.device, problem.q.dtype)
    cache_bytes = problem.k.nbytes + problem.v.nbytes
    leaves_caches = workload.is_decoding and cache_bytes >= LARGE_CACHE_BYTES
    bandwidth = machine.read_bandwidth(args.device) if leaves_caches else None
    for name, seconds in times.items():
        outcome = Outcome(seconds, race.flops / seconds / peak if peak else None)
        if bandwidth:
            outcome.share_of_bandwidth = cache_bytes / seconds / bandwidth
        race.outcomes[name] = outcome
    if not args.time_only:
        _inspect(problem, entrants, race)
    return race


def _rows(race: Race) -> Iterator[Row]:
    for name, outcome in race.outcomes.items():
        yield {
            **race.label,
            "contender": name,
            "ms": 1e3 * outcome.seconds,
            "GFLOP/s": race.flops / outcome.seconds / 1e9,
            "of peak": outcome.share_of_peak,
            "of bandwidth": outcome.share_of_bandwidth,
            "time / ours": outcome.seconds / race.outcomes[OURS].seconds,
            "peak MiB": measure.mebibytes(outcome.peak_bytes),
            "scratch MiB": measure.mebibytes(outcome.scratch_bytes),
            "error": outcome.error,
            "repeats": outcome.repeats,
        }
    for name, reason in race.refusals.items():
        yield {**race.label, "contender": name, "refusal": reason[:REFUSAL_LENGTH]}


def _kernels(device: str) -> str:
    if device == "cpu":
        return "cpu"
    is_forced = os.environ.get(FORCE_PORTABLE, "0") not in ("", "0")
    return (
        "hopper" if torch.cuda.get_device_capability() == (9, 0) and not is_forced else "portable"
    )


def _draw_charts(races: Sequence[Race], args: argparse.Namespace) -> None:
    if not importlib.util.find_spec("matplotlib"):
        print("No chart is drawn: matplotlib is not installed.", file=sys.stderr)
        return
    setting = machine.describe(args.device)
    for dtype, group in itertools.groupby(races, lambda race: race.dtype):
        if headlines := [r for r in group if r.is_headline and r.workload.kind != "real"]:
            title = f"Forward and backward in {dtype}\n{setting.get('gpu', setting['processor'])}"
            chart.draw(headlines, title, args.report / f"{args.device}-{dtype}.svg")


def run(args: argparse.Namespace) -> Iterator[Table]:
    try:
        chosen = workloads.select(args.workloads, args.device)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    available = contenders.importable_peers(args.device)
    args.peers = available if args.peers is None else args.peers
    if missing := [name for name in args.peers if name not in available]:
        raise SystemExit(f"error: {missing[0]} is not installed or does not serve {args.device}")
    races: list[Race] = []

    def measured_rows(dtype: str) -> Iterator[Row]:
        for workload in chosen:
            for mode in ["forward"] if workload.is_decoding else args.mode:
                races.append(_race(workload, dtype, mode, args))
                yield from _rows(races[-1])

    is_cpu = args.device == "cpu"
    for dtype in args.dtype or (["float32", "bfloat16"] if is_cpu else ["bfloat16"]):
        peak = machine.peak_flops(args.device, getattr(torch, dtype))
        limits = f"peak {peak / 1e9:.0f} GFLOP/s, " if peak else ""
        limits += f"read bandwidth {machine.read_bandwidth(args.device) / 1e9:.0f} GB/s"
        yield Table(f"Attention in {dtype} ({limits})", COLUMNS, measured_rows(dtype), NOTE)
    has_dots = is_cpu and machine.has_bfloat16_dot_products()
    yield targets.table(races, _kernels(args.device), has_dots)
    if args.report:
        _draw_charts(races, args)
