"""What score and mask functions cost: beside built-in options, dense masks and FlexAttention."""

import argparse
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from bench import measure, targets
from bench.report import Row, Table
from trueattn.compat.flex_attention import flex_attention
from trueattn.torch import attention, block_mask

MOST_FOR_TABLES, MOST_FOR_OPTIONS, MOST_MICROSECONDS = 1.2, 1.15, 30
LEAST_OVER_DENSE, LEAST_OVER_FLEX, MOST_MEMORY_GROWTH = 5, 1.2, 2.2
HEADS, DIM = 8, 64
COLUMNS = {"base": ">9.2f", "ours": ">9.2f", **targets.VERDICT_COLUMNS}
Options = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--side",
        type=int,
        default=32,
        help="a power of two. Most problems have side x side tokens, and the neighbourhood 16 times"
        " as many",
    )
    parser.add_argument("--only", default="", help="a part of the names of attn-gym's functions")


def _draw(args: argparse.Namespace, *shape: int) -> Tensor:
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    return torch.randn(shape, dtype=dtype, device=args.device)


def _step(tensors: Tensor, options: Options, *trained: Tensor) -> measure.Call:
    *leaves, d_out = (x.detach().requires_grad_() for x in tensors)
    return lambda: torch.autograd.grad(attention(*leaves, **options), [*leaves, *trained], d_out)


def _row(
    name: str, base: float, ours: float, value: float, bound: float, at_most: bool = True
) -> Row:
    return {"base": base, "ours": ours, **targets.verdict(name, value, bound, at_most)}


def _milliseconds(base: measure.Call, ours: measure.Call, args: argparse.Namespace) -> list[float]:
    times = measure.interleaved_times({"base": base, "ours": ours}, args.device, args.rounds)
    return [1e3 * seconds for seconds in times.values()]


def _cost(name: str, base: Any, ours: Any, most: float, args: argparse.Namespace) -> Row:
    base, ours = _milliseconds(base, ours, args)
    return _row(name, base, ours, ours / base, most)


def _gain(name: str, base: Any, ours: Any, least: float, args: argparse.Namespace) -> Row:
    base, ours = _milliseconds(base, ours, args)
    return _row(name, base, ours, base / ours, least, at_most=False)


def _t5(table: Tensor) -> Options:
    def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        distance = (j - i).abs()
        far = (8 + (distance / 8).log() * (8 / math.log(16))).long().clamp(max=15)
        return score + table[16 * (j > i) + torch.where(distance < 8, distance, far), h]

    return {"score_mod": score_mod}


def _swin(table: Tensor, side: int) -> Options:
    def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        down, across = i // side - j // side + side - 1, i % side - j % side + side - 1
        return score + table[down * (2 * side - 1) + across, h]

    return {"score_mod": score_mod}


def _tables(args: argparse.Namespace) -> Table:
    rows = []
    length = args.side**2
    for name, shape, entries, options_of in (
        ("T5", (8, length // 2, HEADS, DIM), 32, _t5),
        ("T5", (1, 2 * length, HEADS, DIM), 32, _t5),
        ("Swin", (4 * args.side, 49, 6, 32), 13**2, functools.partial(_swin, side=7)),
        ("Swin", (args.side, 144, 8, 32), 23**2, functools.partial(_swin, side=12)),
    ):
        tensors = _draw(args, 4, *shape)
        table = torch.randn(entries, shape[2], device=args.device, requires_grad=True)
        ours = _step(tensors, options_of(table), table)
        rows.append(_cost(f"{name}, {shape}", _step(tensors, {}), ours, MOST_FOR_TABLES, args))
    note = "Base: the plain step. Sizes are batch, tokens, heads and head size."
    return Table("A step with a trained table, ms", COLUMNS, rows, note)


def _written_twice(args: argparse.Namespace, window: int) -> dict[str, tuple[Options, Options]]:
    slopes = 2.0 ** -torch.arange(1, HEADS + 1, device=args.device)
    return {
        "ALiBi": (
            {"alibi_slopes": slopes},
            {"score_mod": lambda score, b, h, i, j: score - slopes[h] * (i - j).abs()},
        ),
        "softcap": (
            {"softcap": 30.0},
            {"score_mod": lambda score, b, h, i, j: 30 * torch.tanh(score / 30)},
        ),
        "causal": ({"causal": True}, {"mask_mod": lambda b, h, i, j: j <= i}),
        "window": (
            {"window": (window, 0)},
            {"mask_mod": lambda b, h, i, j: (j <= i) & (i - j <= window)},
        ),
    }


def _options(args: argparse.Namespace) -> Table:
    tensors = _draw(args, 4, 2, args.side**2, HEADS, DIM)
    rows = []
    for name, both in _written_twice(args, args.side**2 // 4).items():
        forward = [functools.partial(attention, *tensors[:3], **options) for options in both]
        steps = [_step(tensors, options) for options in both]
        for mode, (base, ours) in (("forward", forward), ("step", steps)):
            rows.append(_cost(f"{name}, {mode}", base, ours, MOST_FOR_OPTIONS, args))
    note = f"Base: the built-in option. 2 x {args.side**2} tokens, {HEADS} heads of {DIM}."
    return Table("An option written as a function, ms", COLUMNS, rows, note)


def _host(args: argparse.Namespace) -> Table:
    x = _draw(args, 1, 4, HEADS, 8)
    functions = {name: both[1] for name, both in _written_twice(args, 1).items()}
    functions["T5"] = _t5(torch.randn(32, HEADS, device=args.device))
    rows = []
    for name, options in functions.items():
        calls = [functools.partial(attention, x, x, x, **given) for given in ({}, options)]
        base, ours = (1e3 * time for time in _milliseconds(calls[0], calls[1], args))
        rows.append(_row(name, base, ours, ours - base, MOST_MICROSECONDS))
    return Table("A tiny eager call, microseconds", COLUMNS, rows, "Base: with no function.")


def _neighbourhood(args: argparse.Namespace) -> Table:
    side = 4 * args.side

    def near(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (abs(i // side - j // side) <= 3) & (abs(i % side - j % side) <= 3)

    tensors, at = _draw(args, 4, 1, side**2, 2, DIM), torch.arange(side**2, device=args.device)
    dense = torch.cat([near(0, 0, rows[:, None], at) for rows in at.split(side)])
    blocks = block_mask(near, None, None, side**2, side**2, device=args.device)
    q, k, v, d_out = (x.transpose(1, 2).requires_grad_() for x in tensors)

    def with_sdpa() -> object:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=dense)
        return torch.autograd.grad(out, (q, k, v), d_out)

    calls = {
        "sdpa's dense mask": with_sdpa,
        "our dense mask": _step(tensors, {"mask": dense}),
        "function": _step(tensors, {"mask_mod": near}),
        "block mask": _step(tensors, {"mask_mod": blocks}),
    }
    times = {
        x: 1e3 * t for x, t in measure.interleaved_times(calls, args.device, args.rounds).items()
    }
    rows = [
        _row(f"{x}, over {y}", times[y], times[x], times[y] / times[x], LEAST_OVER_DENSE, False)
        for x in list(calls)[2:]
        for y in list(calls)[:2]
    ]
    note = f"7 x 7 of {side} x {side} tokens, 2 heads of {DIM}."
    return Table("A step with a 2-D neighbourhood, ms", COLUMNS, rows, note)


def _flex(args: argparse.Namespace) -> Table:
    from bench import gym  # It needs attn-gym.

    length = args.side**2
    q, k, v = _draw(args, 3, 2, HEADS, length, DIM)
    with torch.device(args.device):
        cases: dict[str, Options] = {
            name: {
                "block_mask": flex.create_block_mask(mask, 2, HEADS, length, length, args.device)
            }
            for name, mask in gym.mask_functions(2, HEADS, args.side).items()
            if args.only in name
        }
        scores = gym.score_functions(2, HEADS, length).items()
    cases |= {name: {"score_mod": x} for name, (x, _) in scores if args.only in name}
    rows, refused = [], []
    for name, options in cases.items():
        torch.compiler.reset()
        compiled = torch.compile(flex.flex_attention, dynamic=False)
        base, ours = (functools.partial(x, q, k, v, **options) for x in (compiled, flex_attention))
        try:
            base()
        except Exception:  # Its compiler has errors of many types.
            refused.append(name)
        else:
            rows.append(_gain(name, base, ours, LEAST_OVER_FLEX, args))
    note = f"Base: compiled FlexAttention. 2 x {length} tokens, {HEADS} heads of {DIM}."
    note += f" It could not compile {', '.join(refused)}." if refused else ""
    return Table("Forward on attn-gym's functions, ms", COLUMNS, rows, note)


def _memory(args: argparse.Namespace) -> Table:
    import transformers

    from trueattn.compat.transformers import fuse_position_bias

    config = transformers.T5Config.from_dict({"decoder_start_token_id": 0})
    model: Any = transformers.T5ForConditionalGeneration(config).train()
    fuse_position_bias(model.to(args.device))

    def mebibytes(length: int) -> float:
        ids = torch.ones(1, length, dtype=torch.long, device=args.device)
        model.zero_grad()
        peak = measure.peak_memory(
            lambda: model(ids, labels=ids[:, : length // 8]).loss.backward(), args.device
        )
        return math.nan if peak is None else peak / measure.MIB

    length = 4 * args.side**2
    base, ours = mebibytes(length), mebibytes(2 * length)
    row = _row(f"at {2 * length} over {length}", base, ours, ours / base, MOST_MEMORY_GROWTH)
    note = "Random weights, dropout, and an eighth as many labels as tokens."
    return Table("Memory of a t5-small training step, MiB", COLUMNS, [row], note)


PARTS: dict[str, Callable[[argparse.Namespace], Table]] = {
    "tables": _tables,
    "options": _options,
    "host": _host,
    "neighbourhood": _neighbourhood,
    "flex": _flex,
    "memory": _memory,
}


def run(args: argparse.Namespace) -> Iterator[Table]:
    return (PARTS[name](args) for name in args.parts)
