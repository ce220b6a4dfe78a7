"""Greedy decoding with transformers' `generate`, with its default attention and with trueattn.

The model has the shape of SmolLM2-135M and random weights. The prompt's cache is filled before the
clock starts.
"""

import argparse
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch

from bench import measure, targets
from bench.contenders import OURS
from bench.report import Row, Table

STOCK = "sdpa"
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
SPEEDUPS = {32: 1.0, 2048: 1.1}  # On the CPU, by the tokens of context.
COLUMNS = {
    "context": ">7",
    f"{OURS} ms": ">7.1f",
    f"{STOCK} ms": ">7.1f",
    **targets.VERDICT_COLUMNS,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--contexts", nargs="+", type=int, default=list(SPEEDUPS))
    parser.add_argument("--tokens", type=int, default=16, help="new ones in each turn")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")


def _build(args: argparse.Namespace) -> Any:
    transformers: Any = importlib.import_module("transformers")
    importlib.import_module("trueattn.compat.transformers")
    torch.manual_seed(0)
    longest = max(args.contexts) + args.tokens
    config = transformers.LlamaConfig(**SMOLLM2, max_position_embeddings=longest, eos_token_id=None)
    return transformers.LlamaForCausalLM(config).to(args.device, getattr(torch, args.dtype)).eval()


@torch.no_grad()
def _row(model: Any, context: int, args: argparse.Namespace) -> Row:
    prompt = torch.randint(model.config.vocab_size, (1, context), device=args.device)
    cache = model(prompt[:, :-1], logits_to_keep=1).past_key_values

    def generate(attention: str) -> measure.Call:
        def call() -> None:
            model.config._attn_implementation = attention
            model.generate(prompt, cache=cache, max_new_tokens=args.tokens)
            cache.crop(-args.tokens)

        return call

    calls = {attention: generate(attention) for attention in (OURS, STOCK)}
    times = measure.interleaved_times(calls, args.device, args.rounds)
    row = {"measure": f"speed over {STOCK}", "value": times[STOCK] / times[OURS]}
    if args.device == "cpu" and context in SPEEDUPS:
        row = dict(
            targets.verdict(f"speed over {STOCK}", times[STOCK] / times[OURS], SPEEDUPS[context])
        )
    return {"context": context, **row} | {
        f"{n} ms": 1e3 * t / args.tokens for n, t in times.items()
    }


def run(args: argparse.Namespace) -> Iterator[Table]:
    title = f"Time for each generated token in {args.dtype}"
    if not importlib.util.find_spec("transformers"):
        yield Table(title, COLUMNS, [], "Not measured: transformers is not installed.")
        return
    model = _build(args)
    yield Table(title, COLUMNS, (_row(model, context, args) for context in args.contexts))
