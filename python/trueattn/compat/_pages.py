"""Checks a paged cache and its `block_table`, under the names that the drop-ins' callers use."""

import torch
from torch import Tensor

from trueattn.compat._tensors import beside, check_rows, check_tensor
from trueattn.torch._assertions import check
from trueattn.torch._runtime import check_devices, is_dtensor


def check_pools(q: Tensor, pools: dict[str, Tensor]) -> None:
    """`pools` holds the keys and the values."""
    for name, pool in pools.items():
        check_tensor(name, pool, "(entries or pages, length, heads, head size)", 4, 4)
    (k_name, k), (v_name, v) = pools.items()
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(
            f"{v_name} has shape {tuple(v.shape)}; expected {k_name}'s {tuple(k.shape[:3])} "
            "before the head size"
        )
    if not is_dtensor(q):
        check_devices([("q", q), *pools.items()])


def pages_exist(table: Tensor, pool: Tensor, lengths: Tensor) -> Tensor:
    """Whether the pool has every page that holds a key. Later table entries may be anything."""
    firsts = torch.arange(table.shape[1], device=table.device) * pool.shape[1]
    return ((firsts >= lengths[:, None]) | ((table >= 0) & (table < pool.shape[0]))).all()


def read_block_table(table: Tensor, q: Tensor, pool: Tensor, name: str, lengths: Tensor) -> Tensor:
    """The table on q's device. `name` is the argument that gave the `lengths`."""
    check_rows("block_table", table, lengths.shape[0], "pages of a sequence")
    table = beside(q, "block_table", table)
    fits = ((lengths >= 0) & (lengths <= table.shape[1] * pool.shape[1])).all()
    check(
        fits,
        f"{name} gives a sequence fewer than 0 keys, or more than its row of block_table holds",
    )
    check(
        pages_exist(table, pool, lengths), "block_table names a page that the cache does not have"
    )
    return table
