"""Position biases that are kept as tables, and how they become a `score_mod`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trueattn.compat._transformers.programs import may_pass_functions
from trueattn.torch._conventions import score_dtype
from trueattn.torch._functions.tracing import ScoreMod


class Diagonals:
    """Head h adds `table[h, j - i + q_len - 1]` to the score of query i and key j."""

    def __init__(self, table: Tensor, q_len: int) -> None:
        self.table, self.q_len = table, q_len

    def score_mod(self, q: Tensor, offset: int | Tensor) -> ScoreMod:
        table, shift = self.table.to(q.device, score_dtype(q)), offset + (self.q_len - 1)
        return lambda score, b, h, i, j: score + table[h, j - i + shift]


class Grid:
    """Head h adds `table[h, rows[i] - columns[j]]`.

    The models add their masks and other biases to it, and pass the sum as `attention_mask`.
    """

    def __init__(
        self, table: Tensor, rows: Tensor, columns: Tensor, added: "Grid | Tensor | None" = None
    ) -> None:
        self.table, self.rows, self.columns, self.added = table, rows, columns, added

    def __add__(self, other: "Grid | Tensor") -> "Grid":
        earlier: Any = self.added
        added = other if earlier is None else earlier + other
        return Grid(self.table, self.rows, self.columns, added)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`torch.compile` sends a sum with a tensor here."""
        if func.__name__ not in ("add", "__add__", "__radd__") or kwargs:
            return NotImplemented
        grid, other = args if isinstance(args[0], Grid) else args[::-1]
        return Grid.__add__(grid, other)

    def score_mod(self, q: Tensor, offset: int | Tensor) -> ScoreMod:
        table = self.table.to(q.device, score_dtype(q))
        rows, columns = self.rows.to(q.device), self.columns.to(q.device)
        return lambda score, b, h, i, j: score + table[h, rows[i - offset] - columns[j]]


def grid_codes(height: int, width: int, device: torch.device) -> tuple[Tensor, int]:
    """A number for each patch, such that a difference tells their distance, and the largest."""
    stride = 2 * width - 1
    down, across = torch.arange(height, device=device), torch.arange(width, device=device)
    return (down[:, None] * stride + across).flatten(), (height - 1) * stride + width - 1


def split_grids(mask: Grid | Tensor | None, q_len: int, kv_len: int) -> tuple[list[Grid], Any]:
    """The biases in an `attention_mask`, and what remains."""
    grids = []
    while isinstance(mask, Grid):
        if mask.rows.shape[0] != q_len or mask.columns.shape[0] != kv_len:
            raise ValueError(
                f"the position bias is for {mask.rows.shape[0]} tokens; expected {q_len} queries "
                f"and {kv_len} keys"
            )
        grids.append(mask)
        mask = mask.added
    return grids, mask


def as_options(
    biases: Sequence[Diagonals | Grid], q: Tensor, kv_len: int, options: dict[str, Any]
) -> dict[str, Any]:
    """What to change in the options of `attention`, to add the biases."""
    # A function gets a query's position, and these need its index.
    is_function = may_pass_functions() and options.get("q_positions") is None
    offset = options.get("q_offset") if is_function else None
    functions = [bias.score_mod(q, 0 if offset is None else offset) for bias in biases]

    def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        for function in functions:
            score = function(score, b, h, i, j)
        return score

    if is_function:
        return {"score_mod": score_mod}
    h, i, j = (torch.arange(size, device=q.device) for size in (q.shape[2], q.shape[1], kv_len))
    bias = 0 if options["bias"] is None else options["bias"]
    return {"bias": score_mod(bias, None, h[:, None, None], i[:, None], j)}
