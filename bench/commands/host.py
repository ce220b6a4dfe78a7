"""The host time of an eager PyTorch forward call, on a problem too small to matter."""

import argparse
import statistics
from collections.abc import Iterator

import torch

from bench import contenders, measure, targets, workloads
from bench.problem import Problem
from bench.report import Row, Table

CUDA_MICROSECONDS = 30
# Few enough for the GPU's launch queue, which would otherwise make the host wait.
CALLS_PER_ROUND = 200
CASES = {
    "decode": "heads=2,kv_heads=1,q_len=1,kv_len=16,dim=64",
    "causal": "q_len=4,dim=64,causal",
    "bias, dropout": "q_len=4,dim=64,bias=1hqk,dropout=0.1",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _row(case: str, args: argparse.Namespace) -> Row:
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    problem = Problem(workloads.parse(CASES[case]), dtype, args.device, False)
    calls = {"trueattn": contenders.ours(problem).run, "sdpa": contenders.sdpa(problem).run}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + args.rounds):
        for name, call in calls.items():
            measure.synchronize(args.device)
            # Timed as on the CPU: the clock stops without waiting for the device.
            samples[name].append(1e6 * measure.seconds_per_call(call, "cpu", CALLS_PER_ROUND))
    times = {name: statistics.median(values[1:]) for name, values in samples.items()}
    if args.device == "cpu":
        return {"call": case, **times}
    verdict = targets.verdict(case, times["trueattn"], CUDA_MICROSECONDS, at_most=True)
    return {"call": case, **times, **verdict}


def run(args: argparse.Namespace) -> Iterator[Table]:
    columns = {"call": "<14", "trueattn": ">8.1f", "sdpa": ">8.1f"}
    if args.device == "cuda":
        columns |= {"target": "<6", "met": "<3"}
    rows = (_row(case, args) for case in CASES)
    yield Table("Host time of an eager forward call, microseconds", columns, rows)
