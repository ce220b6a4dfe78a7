"""The memory of one long step: one head of 64, causal, dropout, a trainable (1, 1, 1, S) bias."""

import argparse
from collections.abc import Iterator

import torch

from bench import contenders, measure, targets, workloads
from bench.problem import Problem
from bench.report import Table

SCRATCH_MIB = 100
WARM_UP_LENGTH = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--length", type=int, default=32768)


def _problem(length: int, device: str) -> Problem:
    workload = workloads.parse(f"q_len={length},dim=64,causal,dropout=0.1,bias=111k")
    return Problem(workload, torch.float32 if device == "cpu" else torch.bfloat16, device, True)


def run(args: argparse.Namespace) -> Iterator[Table]:
    # Loading code and starting threads is no part of a call's memory.
    contenders.ours(_problem(WARM_UP_LENGTH, args.device)).run()
    problem = _problem(args.length, args.device)
    peak = measure.peak_memory(contenders.ours(problem).run, args.device)
    title = f"Memory of a step at length {args.length}"
    if peak is None:
        yield Table(title, targets.VERDICT_COLUMNS, [], "This system does not report peak memory.")
        return
    scratch = max(peak - problem.result_bytes, 0) / measure.MIB
    row = targets.verdict("MiB beyond its tensors", scratch, SCRATCH_MIB, at_most=True)
    yield Table(title, targets.VERDICT_COLUMNS, [row], f"Workload: `{problem.workload.name}`.")
