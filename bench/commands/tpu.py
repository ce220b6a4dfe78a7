"""The Pallas kernels beside Splash, in bfloat16 on one TPU."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

from bench import measure
from bench.report import Row, Table

DEVICES = ("tpu",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 4096, 8192])
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument(
        "--interpret", action="store_true", help="rehearse without a TPU; the times mean nothing"
    )


def _rows(args: argparse.Namespace) -> Iterator[Row]:
    import jax
    import jax.numpy as jnp

    from bench import tpu_contenders as contenders
    from trueattn.jax import use_backend

    def finish(function: Callable[..., Any], inputs: list[jax.Array]) -> Any:
        with use_backend("pallas"):
            return jax.block_until_ready(function(*inputs))

    if not args.interpret and jax.default_backend() != "tpu":
        raise SystemExit(f"JAX runs on {jax.default_backend()}; expected a TPU, or --interpret")
    options = {"none": (False, False), "causal": (True, False), "bias, dropout": (False, True)}
    for length in args.lengths:
        for name, flags in options.items():
            case = contenders.Case(length, args.heads, *flags)
            inputs = [
                jax.random.normal(jax.random.key(index), shape, jnp.bfloat16)
                for index, shape in enumerate(case.shapes())
            ]
            both = {
                "trueattn": contenders.ours(case),
                "Splash": contenders.splash(case, args.interpret),
            }
            for mode in ("forward", "step"):
                calls = {
                    who: functools.partial(
                        finish, jax.jit(contenders.step_of(f) if mode == "step" else f), inputs
                    )
                    for who, f in both.items()
                }
                times = measure.interleaved_times(calls, args.device, args.rounds)
                mine, peer = (
                    jax.tree.leaves(call())[0].astype(jnp.float32) for call in calls.values()
                )
                difference = float(jnp.linalg.norm(mine - peer) / jnp.linalg.norm(peer))
                yield {
                    "length": length,
                    "options": name,
                    "mode": mode,
                    **{f"{who} ms": 1e3 * seconds for who, seconds in times.items()},
                    "ratio": times["trueattn"] / times["Splash"],
                    "difference": None if case.bias_and_dropout else difference,
                }


def run(args: argparse.Namespace) -> Iterator[Table]:
    columns = {"length": ">6d", "options": "<13", "mode": "<7", "trueattn ms": ">11.3f"}
    yield Table(
        "Interpreted rehearsal of the TPU benchmark" if args.interpret else "Attention on a TPU",
        columns | {"Splash ms": ">9.3f", "ratio": ">5.2f", "difference": ">10.1e"},
        _rows(args),
        f"{args.heads} heads of 128. Splash runs without the bias and the dropout. The difference"
        " is that of the outputs, relative, in the Frobenius norm.",
    )
