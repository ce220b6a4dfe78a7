"""The classes of a mask function's tiles."""

import jax
import jax.numpy as jnp

from trueattn._block_mask import TILE, BlockMask, classify, read_shape
from trueattn.jax._attention import attention
from trueattn.jax._functions.tracing import MaskMod, trace_mask

jax.tree_util.register_dataclass(BlockMask, ["kinds"], ["mask_mod", "shape", "tile"])


def block_mask(
    mask_mod: MaskMod, batch: int | None, heads: int | None, q_len: int, kv_len: int
) -> BlockMask:
    """Finds once which tiles `mask_mod` hides or shows whole. Pass the result as `mask_mod`.

    The result is a pytree in which `mask_mod` is static. Make it anew when what `mask_mod` captures
    changes. Beyond these sizes, `mask_mod` decides alone.

    Args:
        mask_mod: As in `attention`.
        batch: The number of batch entries, or None if `mask_mod` does not depend on b.
        heads: The same for the query heads.
        q_len: The queries' positions are 0 to `q_len` - 1.
        kv_len: The number of keys.
    """
    shape = read_shape(trace_mask(mask_mod).words, batch, heads, q_len, kv_len)
    return BlockMask(mask_mod, classify(jnp, attention, mask_mod, shape, TILE), shape)
