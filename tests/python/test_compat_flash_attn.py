"""The flash-attn drop-in against that library's formula in float64, a sequence at a time."""

import itertools
import random

import pytest
import torch

from compat_support import assert_twins, normal, softmax_or_zeros
from trueattn.compat import flash_attn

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


def make_inputs(form, q_tokens, kv_tokens, device):
    """The call's own tensors, and q, k and v as views of them."""
    if form == "qkvpacked_":
        qkv = normal(*q_tokens, 3, HEADS, DIM, device=device)
        return [qkv], lambda: qkv.unbind(-3)
    q = normal(*q_tokens, HEADS, DIM, device=device)
    if form == "kvpacked_":
        kv = normal(*kv_tokens, 2, 2, DIM, device=device)
        return [q, kv], lambda: (q, *kv.unbind(-3))
    tensors = [q, *(normal(*kv_tokens, 2, DIM, device=device) for _ in range(2))]
    return tensors, lambda: tensors


FORMS = ["", "kvpacked_", "qkvpacked_"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(10))
def test_batched(form, seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    call = getattr(flash_attn, f"flash_attn_{form}func")
    tensors, qkv = make_inputs(form, (3, rng.randint(1, 30)), (3, rng.randint(1, 30)), device)
    options = random_options(rng, 3, device)
    outs, lses = formula(*qkv(), **options)
    assert_twins(lambda: call(*tensors, **options), lambda: torch.stack(outs), tensors)
    _, lse, weights = call(*tensors, **options, return_attn_probs=True)
    torch.testing.assert_close(lse, torch.stack(lses))
    assert weights.numel() == 0


def boundaries(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(16))
def test_packed(form, seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    call = getattr(flash_attn, f"flash_attn_varlen_{form}func")
    q_lengths, kv_lengths = ([*rng.choices([0, 1, 7, 20, 70], k=3), 5] for _ in range(2))
    if form == "qkvpacked_":
        kv_lengths = q_lengths
        packing = boundaries(q_lengths, device), max(q_lengths)
    else:
        starts = boundaries(q_lengths, device), boundaries(kv_lengths, device)
        packing = *starts, max(q_lengths), max(kv_lengths)
    tensors, qkv = make_inputs(form, [sum(q_lengths)], [sum(kv_lengths)], device)
    options = random_options(rng, 4, device)
    parts = (x.split(n) for x, n in zip(qkv(), (q_lengths, kv_lengths, kv_lengths), strict=True))
    outs, lses = formula(*parts, **options)
    assert_twins(lambda: call(*tensors, *packing, **options), lambda: torch.cat(outs), tensors)
    lse = call(*tensors, *packing, **options, return_attn_probs=True)[1]
    torch.testing.assert_close(lse, torch.cat(lses, 1))


@pytest.mark.parametrize("slopes", [None, torch.rand(2, HEADS)], ids=["segments", "padded"])
def test_tokens_after_the_last_sequence_are_padding(slopes):
    qkv = normal(12, 3, HEADS, DIM).detach()
    call, packing = flash_attn.flash_attn_varlen_qkvpacked_func, (boundaries([6, 3]), 6)
    expected = call(qkv[:9], *packing, alibi_slopes=slopes)
    qkv[9:] = torch.nan
    out = call(qkv, *packing, alibi_slopes=slopes)
    torch.testing.assert_close(out, torch.cat([expected, expected.new_zeros(3, HEADS, DIM)]))


@pytest.mark.parametrize("slopes", [None, torch.rand(2, HEADS)], ids=["segments", "padded"])
def test_packing_reads_nothing_back_to_the_host(slopes):
    """Fake tensors have no values, so a read would raise."""
    with torch._subclasses.FakeTensorMode() as mode:
        q, k, starts = torch.empty(9, HEADS, DIM), torch.empty(12, 2, DIM), torch.empty(3).int()
        slopes = None if slopes is None else mode.from_tensor(slopes)
        out = flash_attn.flash_attn_varlen_func(
            q, k, k, starts, starts.clone(), 9, 12, causal=True, alibi_slopes=slopes
        )
    assert out.shape == q.shape


def test_dropout_keeps_the_given_share():
    torch.manual_seed(0)
    q, v = torch.zeros(1, 128, 1, 128), torch.eye(128)[None, :, None]
    weights = flash_attn.flash_attn_func(q, q, v, 0.25)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 128 / 0.75])
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block_table": torch.zeros(1, 1)}, NotImplementedError, "block_table"),
        ({"return_attn_probs": True, "dropout_p": 0.1}, NotImplementedError, "return_attn_probs"),
        ({"cu_seqlens_k": boundaries([6])}, ValueError, "cu_seqlens_k have 3 and 2"),
        ({"cu_seqlens_q": torch.zeros(3)}, TypeError, "cu_seqlens_q has type torch.float32"),
        ({"k": torch.ones(1, 6, 1, 4)}, ValueError, r"k has shape \(1, 6, 1, 4\)"),
        ({"window_size": 3}, TypeError, "window_size is 3"),
        ({"alibi_slopes": torch.ones(2, 1), "max_seqlen_k": 3}, RuntimeError, "max_seqlen_k"),
    ],
)
def test_refusals_name_the_argument(changes, error, message):
    arguments = dict.fromkeys("qkv", torch.ones(6, 1, 4)) | {"max_seqlen_q": 4, "max_seqlen_k": 4}
    arguments |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), boundaries([4, 2]))
    with pytest.raises(error, match=message):
        flash_attn.flash_attn_varlen_func(**arguments | changes)
