"""The flash-attn drop-in against that library's formula in float64, a sequence at a time."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import Shard, distribute_tensor

import reference
from compat_support import assert_alike, normal, with_gradients
from flash_support import DIM, HEADS, boundaries, formula, paged, random_options
from ranks import meshes, own_device
from trueattn.compat import flash_attn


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
    assert_alike(lambda: call(*tensors, **options), lambda: torch.stack(outs), tensors)
    _, lse, weights = call(*tensors, **options, return_attn_probs=True)
    torch.testing.assert_close(lse, torch.stack(lses))
    assert weights.numel() == 0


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
    assert_alike(lambda: call(*tensors, *packing, **options), lambda: torch.cat(outs), tensors)
    lse = call(*tensors, *packing, **options, return_attn_probs=True)[1]
    torch.testing.assert_close(lse, torch.cat(lses, 1))


@pytest.mark.parametrize("how", ["plain", "slopes", "compiled", "boundaries on the CPU"])
@pytest.mark.parametrize(
    ("q_starts", "kv_starts"),
    [([0, 6, 6, 9], [0, 5, 5, 8]), ([2, 6, 7, 9], [1, 5, 8, 12]), ([0, 6, 6, 9], [0, 5, 8, 8])],
    ids=["after", "before", "no partner"],
)
def test_unused_tokens_and_their_gradients_may_hold_nan(q_starts, kv_starts, how, device):
    spans = [[slice(*pair) for pair in itertools.pairwise(x)] for x in (q_starts, kv_starts)]
    used = torch.zeros(2, 12, dtype=torch.bool)
    for queries, keys in zip(*spans, strict=True):
        if queries.start < queries.stop and keys.start < keys.stop:
            used[0, queries] = used[1, keys] = True
    home = "cpu" if how == "boundaries on the CPU" else device
    starts = [torch.tensor(x, dtype=torch.int32, device=home) for x in (q_starts, kv_starts)]
    slopes = torch.rand(3, HEADS, device=device) if how == "slopes" else None
    call = flash_attn.flash_attn_varlen_func
    if how == "compiled":
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    clean = [normal(12, HEADS, DIM, device=device).detach() for _ in range(4)]

    def run(filling):
        masks = used[[0, 1, 1, 0], :, None, None].to(device)
        *qkv, d_out = (x.where(mask, filling) for x, mask in zip(clean, masks, strict=True))
        out = call(*(x.requires_grad_() for x in qkv), *starts, 6, 6, alibi_slopes=slopes)
        return out, *torch.autograd.grad(out, qkv, d_out)

    results = run(torch.nan)
    torch.testing.assert_close(results, run(1.0), rtol=0, atol=0)
    parts = ([x[span] for span in spans[at > 0]] for at, x in enumerate(clean[:3]))
    outs, _ = formula(
        *parts, slopes, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0
    )
    expected = torch.zeros_like(clean[0])
    expected[q_starts[0] : q_starts[-1]] = torch.cat(outs)
    torch.testing.assert_close(results[0], expected)


@pytest.mark.parametrize("side", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("starts", [[4, 2, 3], [0, 7, 3], [0, 3, 20], [-1, 3, 9]], ids=str)
def test_impossible_boundaries_raise(side, starts):
    arguments = dict.fromkeys("qkv", torch.ones(9, 1, 4)) | {"max_seqlen_q": 9, "max_seqlen_k": 9}
    arguments |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), boundaries([4, 5]))
    arguments[side] = torch.tensor(starts, dtype=torch.int32)
    with pytest.raises(ValueError, match=side):
        flash_attn.flash_attn_varlen_func(**arguments)
    with torch.device("cpu"), pytest.raises(ValueError, match=side):
        flash_attn.flash_attn_varlen_func(**arguments)
    compiled = torch.compile(
        lambda: flash_attn.flash_attn_varlen_func(**arguments), backend="eager"
    )
    with pytest.raises(RuntimeError, match=f"{side} is impossible"):
        compiled()


@pytest.mark.parametrize("how", ["plain", "nested", "gradient", "compiled"])
@pytest.mark.parametrize("slopes", [None, torch.rand(2, HEADS)], ids=["plain", "slopes"])
def test_vmap_over_boundaries(slopes, how):
    def attend(x, starts):
        return flash_attn.flash_attn_varlen_func(x, x, x, starts, starts, 5, 5, alibi_slopes=slopes)

    one = torch.func.grad(lambda *x: attend(*x).square().sum()) if how == "gradient" else attend
    mapped = torch.vmap(one)
    if how == "nested":
        mapped = lambda *x: torch.vmap(torch.vmap(one))(*(item[None] for item in x))[0]  # noqa: E731
    if how == "compiled":
        mapped = torch.compile(mapped, fullgraph=True, backend="aot_eager")
    x, starts = torch.randn(2, 5, HEADS, DIM), torch.tensor([[0, 2, 5], [1, 3, 4]])
    torch.testing.assert_close(mapped(x, starts), torch.stack([*map(one, x, starts)]))
    with pytest.raises(RuntimeError, match="cu_seqlens_q is impossible"):
        mapped(x, torch.tensor([[0, 2, 5], [0, 4, 3]]))


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("sequences", [0, 2])
@pytest.mark.parametrize("has_slopes", [False, True])
def test_no_sequence_has_a_token(tokens, sequences, has_slopes):
    x, starts = normal(tokens, HEADS, DIM), boundaries([0] * sequences)
    slopes = torch.rand(sequences, HEADS) if has_slopes else None
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        x, x, x, starts, starts, 0, 0, alibi_slopes=slopes, return_attn_probs=True
    )
    assert torch.equal(lse, torch.full((HEADS, tokens), torch.inf))
    for result in (out, *torch.autograd.grad(out.sum(), x)):
        assert torch.equal(result, torch.zeros_like(x))


@pytest.mark.parametrize("flag", [1, 0, None, torch.tensor(1)])
def test_causal_may_be_an_integer_or_none(flag):
    q, v = torch.zeros(1, 2, 1, 1), torch.tensor([1.0, 3]).view(1, 2, 1, 1)
    out = flash_attn.flash_attn_func(q, q, v, causal=flag)
    assert out.flatten().tolist() == [1 if flag else 2, 2]


def mistakes_of_one_rank():
    (mesh,) = meshes(1)
    torch.manual_seed(0)
    x = torch.randn(6, HEADS, DIM).to(own_device())

    def by_heads(tensor):
        return distribute_tensor(tensor, mesh, [Shard(tensor.ndim - 2)])

    batch = {"q": by_heads(x[None]), "kv": by_heads(torch.stack([x, x], 1)[None])}
    packed = dict.fromkeys("qkv", by_heads(x)) | {"max_seqlen_q": 4, "max_seqlen_k": 4}
    packed |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), boundaries([4, 2]))
    freed = by_heads(x)
    freed.to_local().untyped_storage().resize_(0)
    gaps = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), boundaries([3, 1]) + 1)
    for call, arguments, mistakes in [
        (flash_attn.flash_attn_varlen_func, packed | gaps, {"v": freed}),
        (flash_attn.flash_attn_kvpacked_func, batch, {"window_size": (1,), "kv": None}),
        (
            flash_attn.flash_attn_varlen_func,
            packed,
            {"cu_seqlens_k": boundaries([4, 9]), "dropout_p": "none"},
        ),
    ]:
        for name, wrong in mistakes.items():
            with pytest.raises((TypeError, ValueError, NotImplementedError), match=rf"\b{name} "):
                call(**arguments | ({name: wrong} if mesh.get_rank() == 1 else {}))
    for starts in (boundaries([4, 2]), boundaries([3, 1]) + 1):
        packed |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        torch.testing.assert_close(
            flash_attn.flash_attn_varlen_func(**packed).full_tensor(),
            flash_attn.flash_attn_varlen_func(**packed | dict.fromkeys("qkv", x)),
        )
    dropped = []
    for tensors in ({}, dict.fromkeys("qkv", x)):
        torch.manual_seed(1)
        dropped.append(flash_attn.flash_attn_varlen_func(**packed | tensors, dropout_p=0.5))
    torch.testing.assert_close(dropped[0].full_tensor(), dropped[1])


def test_an_error_on_one_rank_is_an_error_on_all(on_ranks):
    on_ranks(mistakes_of_one_rank)


@pytest.mark.parametrize(
    "window_size",
    [torch.tensor([1, 0]), tuple(torch.tensor([1, 0])), np.array([1, 0]), [np.int32(1), 0]],
    ids=["tensor", "tensors", "array", "list"],
)
def test_numbers_may_be_tensors(window_size):
    q, v = torch.zeros(3, 1, 1), torch.tensor([1.0, 2, 3]).view(3, 1, 1)
    options = {"softmax_scale": torch.tensor(0.5), "alibi_slopes": torch.zeros(1, 1)}
    packing = boundaries([3]), boundaries([3]), torch.tensor(3), torch.tensor(3)
    for out in (
        flash_attn.flash_attn_func(q[None], q[None], v[None], window_size=window_size, **options),
        flash_attn.flash_attn_varlen_func(q, q, v, *packing, window_size=window_size, **options),
    ):
        assert out.flatten().tolist() == [1, 1.5, 2.5]


@pytest.mark.parametrize("slopes", [None, torch.rand(2, HEADS)], ids=["plain", "slopes"])
def test_packing_reads_nothing_back_to_the_host(slopes):
    """Fake tensors have no values, so a read would raise."""
    with torch._subclasses.FakeTensorMode() as mode:
        q, k, starts = torch.empty(9, HEADS, DIM), torch.empty(12, 2, DIM), torch.empty(3).int()
        slopes = None if slopes is None else mode.from_tensor(slopes)
        out = flash_attn.flash_attn_varlen_func(
            q, k, k, starts, starts.clone(), 9, 12, causal=True, alibi_slopes=slopes
        )
    assert out.shape == q.shape


@pytest.mark.parametrize("has_own_slopes", [False, True])
def test_a_seed_keeps_its_released_mask(has_own_slopes, device):
    """It counts tokens in the pack, or in each sequence if those have their own slopes."""
    starts = [[1, 4, 4, 40], [2, 9, 11, 33]]
    q, v = torch.zeros(40, 2, 33, device=device), torch.eye(33, device=device)[:, None]
    slopes = torch.zeros(3, 2, device=device) if has_own_slopes else None
    torch.manual_seed(5)
    seed = int(torch.randint(2**63 - 1, (), device=device))
    torch.manual_seed(5)
    weights = flash_attn.flash_attn_varlen_func(
        q, v, v, *torch.tensor(starts, device=device), 36, 22, 0.5, alibi_slopes=slopes
    )
    ones = np.ones((3, 40, 2, 40))
    identity = ones * np.eye(40)[:, None]
    kept = reference.Attention(ones, ones, identity, dropout=0.5, seed=seed).out != 0
    for n in range(3):
        queries, keys = (slice(*side[n : n + 2]) for side in starts)
        got = weights[queries, :, keys].cpu().numpy() != 0
        own = kept[n, : got.shape[0], :, : got.shape[2]]
        np.testing.assert_array_equal(got, own if has_own_slopes else kept[0, queries, :, keys])


def test_one_graph_serves_longest_lengths_that_are_tensors():
    def attend(x, starts):
        longest = starts.diff().max()
        return flash_attn.flash_attn_varlen_func(
            x, x, x, starts, starts, longest, longest, causal=True, alibi_slopes=slopes
        )

    slopes, counter = torch.rand(2, HEADS), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    counts = []
    for lengths in ([3, 6], [12, 1]):
        x, starts = normal(sum(lengths), HEADS, DIM), boundaries(lengths)
        results = [with_gradients(call(x, starts), [x]) for call in (compiled, attend)]
        torch.testing.assert_close(*results)
        counts.append(counter.frame_count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("seed", range(4))
def test_block_table(seed, device):
    rng = random.Random(seed)
    q_lengths, kv_lengths = [3, 0, 1, 20], [7, 4, 0, 31]
    q = normal(sum(q_lengths), HEADS, DIM, device=device)
    ks, vs = ([normal(n, 2, DIM, device=device).detach() for n in kv_lengths] for _ in range(2))
    k, v, table = paged(ks, vs, rng.choice([1, 5, 16]))
    options = random_options(rng, 4, device)
    outs, lses = formula(q.split(q_lengths), ks, vs, **options)
    starts = boundaries(q_lengths, device), boundaries(kv_lengths, device)
    call = functools.partial(flash_attn.flash_attn_varlen_func, q, k, v, *starts, 20, 31, **options)
    assert_alike(lambda: call(block_table=table), lambda: torch.cat(outs), [q])
    lse = call(block_table=table, return_attn_probs=True)[1]
    torch.testing.assert_close(lse, torch.cat(lses, 1))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[0, 3]], "block_table names a page"),
        ([[-1, 0]], "block_table names a page"),
        ([[0]], "cu_seqlens_k gives a sequence"),
        ([[0, 1]] * 2, r"block_table has shape \(2, 2\)"),
    ],
)
def test_a_wrong_block_table_raises(table, message):
    q, pool, starts = torch.ones(5, 1, 4), torch.ones(3, 4, 1, 4), boundaries([5])
    with pytest.raises(ValueError, match=message):
        flash_attn.flash_attn_varlen_func(
            q, pool, pool, starts, starts, 5, 5, block_table=torch.tensor(table)
        )


@pytest.mark.parametrize("layout", ["batched", "packed", "paged"])
@pytest.mark.parametrize("seed", range(4))
def test_the_probabilities_show_what_dropout_dropped(layout, seed, device):
    q_lengths, kv_lengths = ([9] * 3, [14] * 3) if layout == "batched" else ([3, 0, 20], [7, 4, 15])
    qs = [normal(n, HEADS, DIM, device=device).detach() for n in q_lengths]
    ks, vs = ([normal(n, 2, DIM, device=device).detach() for n in kv_lengths] for _ in range(2))
    options = random_options(random.Random(seed), 3, device)
    asks = options | {"dropout_p": 0.25, "return_attn_probs": True}
    if layout == "batched":
        outs, _, signed = flash_attn.flash_attn_func(*map(torch.stack, (qs, ks, vs)), **asks)
    else:
        k, v, table = (
            paged(ks, vs, 4) if layout == "paged" else (torch.cat(ks), torch.cat(vs), None)
        )
        starts = boundaries(q_lengths, device), boundaries(kv_lengths, device)
        out, _, signed = flash_attn.flash_attn_varlen_func(
            torch.cat(qs), k, v, *starts, 20, 15, block_table=table, **asks
        )
        outs = out.split(q_lengths)

    assert (signed < 0).any()
    plain_outs, _ = formula(qs, ks, vs, **options)
    for out, plain, v, padded in zip(outs, plain_outs, vs, signed, strict=True):
        weights, v = padded[:, : len(out), : len(v)], v.repeat_interleave(HEADS // 2, 1)
        assert weights.count_nonzero() == padded.count_nonzero()
        torch.testing.assert_close(torch.einsum("hij,jhd->ihd", weights.abs(), v), plain)
        torch.testing.assert_close(torch.einsum("hij,jhd->ihd", weights.relu() / 0.75, v), out)


def test_dropout_keeps_the_given_share():
    torch.manual_seed(0)
    q, v = torch.zeros(1, 128, 1, 128), torch.eye(128)[None, :, None]
    weights = flash_attn.flash_attn_func(q, q, v, 0.25)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 128 / 0.75])
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block_table": torch.zeros(1, 1)}, ValueError, r"k has shape .* pages"),
        ({"cu_seqlens_k": boundaries([6])}, ValueError, "cu_seqlens_k have 3 and 2"),
        ({"cu_seqlens_q": torch.zeros(3)}, TypeError, "cu_seqlens_q has type torch.float32"),
        ({"k": torch.ones(1, 6, 1, 4)}, ValueError, r"k has shape \(1, 6, 1, 4\)"),
        ({"causal": "no"}, TypeError, "causal is 'no'"),
        ({"alibi_slopes": [1.0]}, TypeError, "alibi_slopes is of type list"),
        ({"window_size": 3}, TypeError, "window_size is 3"),
        ({"window_size": torch.ones(2)}, TypeError, "window_size is 1.0"),
    ],
)
def test_refusals_name_the_argument(changes, error, message):
    arguments = dict.fromkeys("qkv", torch.ones(6, 1, 4)) | {"max_seqlen_q": 4, "max_seqlen_k": 4}
    arguments |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), boundaries([4, 2]))
    with pytest.raises(error, match=message):
        flash_attn.flash_attn_varlen_func(**arguments | changes)
