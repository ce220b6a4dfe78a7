"""A workload's tensors, its visible pairs, and the error of a result against float64."""

import copy
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from bench.workloads import Workload

HIDDEN_KEY_SHARE = 0.1
STEP_TO_FORWARD_FLOPS = 3.5
ROWS_AT_ONCE = 256


class Problem:
    """Seeded inputs in trueattn's layout. A step has gradients of q, k, v and any bias."""

    def __init__(self, workload: Workload, dtype: torch.dtype, device: str, is_step: bool) -> None:
        self.workload, self.device, self.is_step = workload, device, is_step
        w, generator = workload, torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device).to(dtype)

        self.q, self.d_out = (normal(w.batch, w.q_len, w.heads, w.dim) for _ in range(2))
        self.k, self.v = (normal(w.batch, w.kv_len, w.kv_heads, w.dim) for _ in range(2))
        self.bias = normal(*w.bias_shape) if w.bias else None
        self.key_mask = self.segment_ids = None
        if w.key_mask:
            draws = torch.rand(w.batch, w.kv_len, generator=generator, device=device)
            self.key_mask = draws >= HIDDEN_KEY_SHARE
        if w.documents:
            self.segment_ids = torch.repeat_interleave(torch.tensor(w.documents)).int().to(device)

    @property
    def inputs(self) -> list[Tensor]:
        return [x for x in (self.q, self.k, self.v, self.bias) if x is not None]

    @property
    def result_bytes(self) -> int:
        return self.d_out.nbytes + self.is_step * sum(x.nbytes for x in self.inputs)

    @property
    def hides_pairs(self) -> bool:
        return self.workload.is_banded or bool(self.workload.documents) or self.workload.key_mask

    def without_dropout(self) -> "Problem":
        twin = copy.copy(self)
        twin.workload = self.workload.without_dropout()
        return twin

    def sees(self, batch: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Whether a query sees a key, for indices that broadcast."""
        w = self.workload
        visible = key <= query + w.q_offset if w.causal else key >= 0
        if w.window is not None:
            visible = visible & (key >= query + w.q_offset - w.window)
        if self.segment_ids is not None:
            visible = visible & (self.segment_ids[query] == self.segment_ids[key])
        if self.key_mask is not None:
            visible = visible & self.key_mask[batch, key]
        return visible

    def mask(self, rows: slice = slice(None), entries: slice = slice(None)) -> Tensor:
        """The visible pairs, in the smallest shape that broadcasts to the scores."""
        w = self.workload
        batch, query, key = (
            torch.arange(size, device=self.device) for size in (w.batch, w.q_len, w.kv_len)
        )
        batch, query = batch[entries].view(-1, 1, 1, 1), query[rows].view(1, 1, -1, 1)
        return self.sees(batch, query, key.view(1, 1, 1, -1))

    def row_blocks(self) -> list[slice]:
        length = self.workload.q_len
        return [slice(i, min(i + ROWS_AT_ONCE, length)) for i in range(0, length, ROWS_AT_ONCE)]

    def flops(self) -> float:
        """Four operations for each visible pair and element of a head, 3.5 times that in a step."""
        w, pairs = self.workload, 0
        for rows in self.row_blocks():
            mask = self.mask(rows)
            copies = w.batch * (rows.stop - rows.start) * w.kv_len // mask.numel()
            pairs += copies * int(mask.count_nonzero())
        return 4 * w.dim * w.heads * pairs * (STEP_TO_FORWARD_FLOPS if self.is_step else 1)


def _sample(results: Sequence[Tensor], group: int) -> list[Tensor]:
    """The part of an output and its gradients that belongs to batch entry 0 and key head 0."""
    heads = (group, group, 1, 1)
    parts = [x[0, :, :count] for x, count in zip(results, heads, strict=False)]
    return parts + [x[0, :group] for x in results[len(heads) :]]


class Reference:
    """The formula in float64 without dropout, for batch entry 0 and key head 0."""

    def __init__(self, problem: Problem) -> None:
        w = problem.workload
        self._problem, self._group = problem, w.heads // w.kv_heads
        # A shared bias's gradient needs every batch entry and head that shares it.
        shared = (w.bias or "bh") if problem.is_step else "bh"
        batches = range(w.batch if shared[0] == "1" else 1)
        kv_heads = range(w.kv_heads if shared[1] == "1" else 1)
        parts = (self._solve(*index) for index in itertools.product(batches, kv_heads))
        self._expected = next(parts)
        for part in parts:
            self._expected[-1] += part[-1]

    def _solve(self, batch: int, kv_head: int) -> list[Tensor]:
        p, group = self._problem, self._group
        heads = slice(kv_head * group, (kv_head + 1) * group)
        leaves = [p.q[batch, :, heads], p.k[batch, :, kv_head, None], p.v[batch, :, kv_head, None]]
        if p.bias is not None:
            entry = p.bias[batch % len(p.bias)]
            leaves.append(entry if len(entry) == 1 else entry[heads])
        q, k, v, *bias = leaves = [x.detach().double().requires_grad_(p.is_step) for x in leaves]
        blocks = []
        for rows in p.row_blocks():
            scores = torch.einsum("ihd,jd->hij", q[rows], k[:, 0]) * p.workload.dim**-0.5
            if bias:
                scores = scores + (bias[0] if bias[0].shape[1] == 1 else bias[0][:, rows])
            mask = p.mask(rows, slice(batch, batch + 1))[0]
            weights = scores.masked_fill(~mask, -torch.inf).softmax(-1).where(mask, 0)
            out = torch.einsum("hij,jd->ihd", weights, v[:, 0])
            if p.is_step:
                torch.autograd.backward(out, p.d_out[batch, rows, heads].double())
            blocks.append(out.detach())
        return [torch.cat(blocks), *(x.grad for x in leaves if x.grad is not None)]

    def error(self, results: Sequence[Tensor]) -> float:
        """The largest relative error, in the Frobenius norm, among output and gradients."""
        pairs = zip(_sample(results, self._group), self._expected, strict=True)
        errors = [(got.detach().double() - true).norm() / true.norm() for got, true in pairs]
        return float(torch.stack(errors).max())
