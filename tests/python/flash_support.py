"""flash-attn's formula in float64, a sequence at a time, and its layouts."""

import itertools

import torch

from compat_support import softmax_or_zeros

HEADS, DIM = 4, 8


def one_sequence(q, k, v, slopes, softmax_scale, causal, window_size, softcap):
    """The output, (L, H, D), and the LSE, (H, L)."""
    k, v = (x.repeat_interleave(HEADS // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or DIM**-0.5)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    i, j = torch.arange(len(q), device=q.device)[:, None], torch.arange(len(k), device=q.device)
    behind = i + len(k) - len(q) - j
    if slopes is not None:
        scores = scores - slopes.double()[:, None, None] * behind.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))
    lse = scores.masked_fill(~visible, -torch.inf).logsumexp(-1).where(visible.any(-1), torch.inf)
    return torch.einsum("hij,jhd->ihd", softmax_or_zeros(scores, visible), v), lse


def formula(qs, ks, vs, alibi_slopes, **options):
    slopes = [None] * len(qs) if alibi_slopes is None else alibi_slopes.expand(len(qs), HEADS)
    parts = [one_sequence(*x, **options) for x in zip(qs, ks, vs, slopes, strict=True)]
    return zip(*parts, strict=True)


def random_options(rng, sequences, device):
    slopes = rng.choice([None, torch.rand(HEADS), torch.rand(sequences, HEADS)])
    return {
        "softmax_scale": rng.choice([None, 0.7]),
        "causal": rng.random() < 0.5,
        "window_size": (rng.choice([-1, -1, 0, 5]), rng.choice([-1, -1, 0, 3])),
        "softcap": rng.choice([0.0, 1.5]),
        "alibi_slopes": None if slopes is None else slopes.to(device),
    }


def boundaries(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def paged(ks, vs, size):
    """Pools of shuffled pages and their table, with poison in all that is unused."""
    width = max(map(len, ks)) // size + 1
    table = torch.randperm(len(ks) * width, device=ks[0].device).view(-1, width).int()
    pools = [ks[0].new_full((table.numel(), size, *ks[0].shape[1:]), torch.nan) for _ in range(2)]
    for row, *sequence in zip(table, ks, vs, strict=True):
        for pool, tokens in zip(pools, sequence, strict=True):
            for j, token in enumerate(tokens):
                pool[row[j // size], j % size] = token
        row[-(-len(tokens) // size) :] = 2**30
    return *pools, table
