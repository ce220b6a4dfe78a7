"""The contenders that run under `jax.jit`, on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from bench.contenders import Contender, our_options
from bench.problem import Problem


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    host = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    with jax.default_device(jax.devices("cpu")[0]):
        return jnp.asarray(host.numpy(), str(tensor.dtype).removeprefix("torch."))


def _to_torch(arrays: Sequence[jax.Array]) -> list[torch.Tensor]:
    return [torch.from_numpy(np.array(x, np.float32)) for x in arrays]


def _contender(problem: Problem, attend: Callable[..., Any], options: dict[str, Any]) -> Contender:
    # Arrays go in as arguments: XLA would fold work on constants away at compile time.
    arrays = {name: _to_jax(x) for name, x in options.items() if isinstance(x, torch.Tensor)}

    @jax.jit
    def solve(inputs: list[jax.Array], d_out: jax.Array, arrays: dict[str, Any]) -> list[jax.Array]:
        def forward(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None = None) -> Any:
            return attend(q, k, v, bias=bias, **{**options, **arrays})

        if not problem.is_step:
            return [forward(*inputs)]
        out, pull_back = jax.vjp(forward, *inputs)
        return [out, *pull_back(d_out)]

    arguments = [_to_jax(x) for x in problem.inputs], _to_jax(problem.d_out), arrays
    return Contender(lambda: jax.block_until_ready(solve(*arguments)), _to_torch)


def ours(problem: Problem) -> Contender:
    from trueattn.jax import attention

    seed = {"seed": 0} if problem.workload.dropout else {}
    return _contender(problem, attention, {**our_options(problem), **seed})


def stock(problem: Problem) -> Contender:
    if problem.workload.dropout:
        raise NotImplementedError("no dropout")
    options = {"mask": problem.mask()} if problem.hides_pairs else {}
    return _contender(problem, jax.nn.dot_product_attention, options)
