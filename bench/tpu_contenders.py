"""trueattn and Splash as JAX functions of the same arrays, with the heads before the tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention

from trueattn.jax import attention

HEAD_SIZE = 128
SPLASH_BLOCK = 512

Attend = Callable[..., jax.Array]


class Case(NamedTuple):
    length: int
    heads: int
    causal: bool = False
    # Splash has neither, and runs without.
    bias_and_dropout: bool = False

    def shapes(self) -> list[tuple[int, int, int]]:
        """Of q, k, v and any bias."""
        bias = [(self.heads, self.length, self.length)] if self.bias_and_dropout else []
        return [(self.heads, self.length, HEAD_SIZE)] * 3 + bias


def ours(case: Case) -> Attend:
    def attend(q: Any, k: Any, v: Any, bias: Any = None) -> jax.Array:
        q, k, v = (jnp.swapaxes(x, 0, 1) for x in (q, k, v))
        dropout = 0.1 if case.bias_and_dropout else 0.0
        out = attention(q, k, v, bias=bias, causal=case.causal, dropout=dropout, seed=0)
        return jnp.swapaxes(out, 0, 1)

    return attend


def splash(case: Case, interpret: bool = False) -> Attend:
    mask = splash_attention.CausalMask if case.causal else splash_attention.FullMask
    block = min(SPLASH_BLOCK, case.length)
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([mask((case.length, case.length))] * case.heads),
        block_sizes=splash_attention.BlockSizes(
            block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
        ),
        interpret=interpret,
    )
    return lambda q, k, v, *_: kernel(q * HEAD_SIZE**-0.5, k, v)


def step_of(attend: Attend) -> Callable[..., Any]:
    """The output and all gradients. The queries serve as the cotangent."""

    def step(*inputs: Any) -> Any:
        out, pull_back = jax.vjp(attend, *inputs)
        return out, *pull_back(inputs[0])

    return step
