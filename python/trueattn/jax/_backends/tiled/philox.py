"""The dropout words in XLA operations. They equal those of src/formulas/attention/dropout.h."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from trueattn._arrays import Array, Arrays
from trueattn.jax._backends.tiled.tokens import Tokens


def dropout_words(
    seeds: Array, origins: Array, heads: int, q_len: Any, kv_len: Any, starts: Arrays
) -> Arrays:
    def words(side: str, axis: int, length: Any) -> list[Array]:
        """Seeds and origins become (B, 1, tokens or 1)."""
        numbers = [seeds[..., 0], seeds[..., 1], *[origins[..., at] for at in (0, 1, axis)]]
        index = jnp.arange(length, dtype=jnp.uint32)
        if f"{side}_starts" in starts:
            tokens = Tokens.of(starts[f"{side}_starts"], length)
            numbers, index = [*map(tokens.spread, numbers)], tokens.index.astype(jnp.uint32)
        else:
            numbers = [x[..., None] for x in numbers]
        high, low, batch, head, first = (x[..., None, :] for x in numbers)
        head = head + jnp.arange(heads, dtype=jnp.uint32)[:, None]
        return _philox(first + index[..., None, :], head, batch, low, high)

    return {
        "q_dropout_words": jnp.stack(words("q", 2, q_len)[:2], -1),
        "kv_dropout_words": jnp.stack(words("kv", 3, kv_len)[2:], -1),
    }


def _philox(index: Array, head: Array, batch: Array, low: Array, high: Array) -> list[Array]:
    """Philox4x32-10 of the counter (index, head, batch, 0)."""
    x = [index, head, batch, jnp.zeros_like(batch)]
    for _ in range(10):
        (p_high, p_low), (q_high, q_low) = _product(x[0], 0xD2511F53), _product(x[2], 0xCD9E8D57)
        x = [q_high ^ x[1] ^ low, q_low, p_high ^ x[3] ^ high, p_low]
        low, high = low + np.uint32(0x9E3779B9), high + np.uint32(0xBB67AE85)
    return x


def _product(word: Array, factor: int) -> tuple[Array, Array]:
    wide = word.astype(jnp.uint64) * np.uint64(factor)
    return (wide >> 32).astype(jnp.uint32), wide.astype(jnp.uint32)
