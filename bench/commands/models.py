"""A training step of T5 and of GPT-2, with transformers' stock attention and with trueattn.

The models have the shapes of t5-small and gpt2, random weights and their usual dropout. A step is
the forward and the backward pass; the optimizer costs both contenders the same and is left out.
"""

import argparse
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch

from bench import measure
from bench.contenders import OURS
from bench.report import Row, Table

MODELS = ("t5", "gpt2")
STOCK = ("sdpa", "eager")
WARM_UP_LENGTH = 8
COLUMNS = {
    "model": "<5",
    "attention": "<9",
    "ms": ">9.1f",
    "peak MiB": ">8.0f",
    "time / ours": ">6.2f",
    "memory / ours": ">6.2f",
    "ours wins both": "<3",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--stock", nargs="+", choices=STOCK, default=STOCK)
    parser.add_argument("--length", type=int, default=1024, help="of inputs and of targets")
    parser.add_argument("--batch", type=int, help="default: 1 on the CPU, 8 on a GPU")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="default: float32 on the CPU, bfloat16 on a GPU",
    )


def _build(name: str, args: argparse.Namespace) -> Any:
    transformers: Any = importlib.import_module("transformers")
    importlib.import_module("trueattn.compat.transformers")
    torch.manual_seed(0)
    if name == "t5":
        config = transformers.T5Config(decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=args.length))
        model.loss_type = "ForCausalLM"
    return model.to(args.device, getattr(torch, args.dtype)).train()


def _step(model: Any, attention: str, tokens: torch.Tensor) -> measure.Call:
    # T5's encoder and decoder each have a copy of the configuration.
    configs = {id(part.config): part.config for part in model.modules() if hasattr(part, "config")}

    def step() -> None:
        for config in configs.values():
            config._attn_implementation = attention
        model(input_ids=tokens, labels=tokens.contiguous(), use_cache=False).loss.backward()
        model.zero_grad()

    return step


def _rows(name: str, args: argparse.Namespace) -> Iterator[Row]:
    model = _build(name, args)
    tokens = torch.randint(model.config.vocab_size, (args.batch, args.length), device=args.device)
    steps = {attention: _step(model, attention, tokens) for attention in (OURS, *args.stock)}
    # Steps are long, so a short one loads the code and the look at memory ends the warm-up.
    for attention in steps:
        _step(model, attention, tokens[:, :WARM_UP_LENGTH])()
    peaks = {attention: measure.peak_memory(step, args.device) for attention, step in steps.items()}
    times = measure.interleaved_times(steps, args.device, args.rounds, warm_up=False)
    for attention, seconds in times.items():
        peak, our_peak = peaks[attention], peaks[OURS]
        time_ratio = seconds / times[OURS]
        memory_ratio = peak / our_peak if peak and our_peak else None
        is_judged = attention != OURS and memory_ratio is not None
        yield {
            "model": name,
            "attention": attention,
            "ms": 1e3 * seconds,
            "peak MiB": measure.mebibytes(peak),
            "time / ours": time_ratio,
            "memory / ours": memory_ratio,
            "ours wins both": min(time_ratio, memory_ratio or 0) > 1 if is_judged else None,
        }


def run(args: argparse.Namespace) -> Iterator[Table]:
    args.batch = args.batch or (1 if args.device == "cpu" else 8)
    args.dtype = args.dtype or ("float32" if args.device == "cpu" else "bfloat16")
    title = f"Training steps in {args.dtype}, batch {args.batch}, length {args.length}"
    if not importlib.util.find_spec("transformers"):
        yield Table(title, COLUMNS, [], "Not measured: transformers is not installed.")
        return
    rows = (row for name in args.models for row in _rows(name, args))
    yield Table(title, COLUMNS, rows, "Peak memory is what a step holds beyond the weights.")
