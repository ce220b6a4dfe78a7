"""Packed sequences, pages and row invariance in PyTorch."""

import functools
import io

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import layouts
import problems
from torch_support import assert_same_bits, check, to_torch
from trueattn.torch import attention, packed_attention

EVERYTHING = [x for x in problems.OPTIONS if x not in ("q_offset", "q_positions")]
WITHOUT_KEYS = ("q", "bias", "sinks")


def packed(arguments, device="cpu", function=packed_attention, page_size=None):
    convert = functools.partial(to_torch, device=device)
    return layouts.packed(function, arguments, torch, convert, page_size)


def small_pack(device="cpu"):
    q, k, v = torch.randn(3, 12, 2, 8, device=device)
    starts = torch.tensor([0, 5, 5, 11], device=device)
    return q, k, v, starts, starts


@pytest.mark.parametrize("batch", [(3,), (2, 3)])
@pytest.mark.parametrize(
    "options", [[], EVERYTHING, ["q_positions", "window"], ["q_offset", "causal"]]
)
def test_a_pack_is_the_padded_batch(device, options, batch):
    arguments = layouts.problem(options, batch=batch, dtype="bfloat16", q_len=70, kv_len=90)
    check(packed(arguments, device), arguments, device)


@pytest.mark.parametrize("size", [1, 6])
def test_pages_with_every_option(device, size):
    arguments = layouts.problem(EVERYTHING, kv_len=24)
    convert = functools.partial(to_torch, device=device)
    gathered = check(attention, arguments, device, WITHOUT_KEYS)
    in_pages = layouts.paged(attention, arguments, convert, size)
    assert_same_bits(check(in_pages, arguments, device, WITHOUT_KEYS), gathered)
    check(packed(arguments, device, page_size=size), arguments, device, WITHOUT_KEYS)


def test_paged_keys_refuse_a_gradient():
    pool, table = torch.randn(2, 4, 1, 8, requires_grad=True), torch.tensor([[1, 0]])
    with pytest.raises(NotImplementedError, match="k is paged"):
        attention(torch.randn(1, 3, 1, 8), pool, pool.detach(), page_table=table).sum().backward()


def test_packs_may_share_their_keys():
    q, (_, k, v, starts, _) = torch.randn(2, 12, 2, 8).double(), small_pack()
    both = torch.stack([starts, torch.tensor([0, 1, 7, 12])])
    leaves = [x.double().requires_grad_() for x in (k, v)]
    assert torch.autograd.gradcheck(
        lambda k, v: packed_attention(q, k, v, both, both), leaves, fast_mode=True
    )


@pytest.mark.parametrize("dims", [(0, None, None, None), (None, 0, 0, None), (0, 0, 0, 0)])
@pytest.mark.parametrize("paged", [False, True])
def test_under_vmap_and_grad(device, dims, paged):
    q, k, _, starts, _ = small_pack(device)
    k = k.view(6, 2, 2, 8) if paged else k
    table = torch.tensor([[0, 1], [2, 3], [5, 4]], device=device) if paged else None
    whole = (q, k, starts, torch.randn(3, 2, device=device))
    others = (-q, k.flip(0), torch.tensor([1, 2, 9, 12], device=device), whole[3] + 1)

    def loss(q, k, starts, sinks):
        options = {"causal": True, "dropout": 0.3, "seed": 3, "sinks": sinks, "page_table": table}
        return (
            packed_attention(q, k, k, starts, None if paged else starts, **options).square().sum()
        )

    gradient = torch.func.grad(loss, (0, 3) if paged else (0, 1, 3))
    columns = [(x, x if dim is None else y) for x, y, dim in zip(whole, others, dims, strict=True)]
    stacked = [
        x[0] if dim is None else torch.stack(x) for x, dim in zip(columns, dims, strict=True)
    ]
    each = [gradient(*arguments) for arguments in zip(*columns, strict=True)]
    expected = tuple(map(torch.stack, zip(*each, strict=True)))
    torch.testing.assert_close(torch.vmap(gradient, dims)(*stacked), expected)


def test_one_compiled_program_serves_any_lengths(device):
    function = functools.partial(packed_attention, causal=True, dropout=0.2, seed=1)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, counts in enumerate(([0, 5, 9, 30], [0, 1, 1, 17, 40, 41])):
        starts = torch.tensor(counts, device=device)
        leaves = [torch.randn(counts[-1], 2, 8, device=device, requires_grad=True) for _ in "qkv"]
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            outs = [f(*leaves, starts, starts.clone()) for f in (compiled, function)]
        assert_same_bits(*[(out, torch.autograd.grad(out, leaves, out.detach())) for out in outs])


def test_an_exported_program_keeps_its_starts_as_inputs():
    class Layer(torch.nn.Module):
        def forward(self, q, starts):
            return packed_attention(q, q, q, starts, starts, causal=True, row_invariant=True)

    q, _, _, starts, _ = small_pack()
    torch.export.save(torch.export.export(Layer(), (q, starts)), stored := io.BytesIO())
    other = torch.tensor([0, 2, 3, 12])
    assert_same_bits(torch.export.load(stored).module()(q, other), Layer()(q, other))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q_starts": torch.tensor([0, 7, 3, 9])}, r"q_starts\[2\] is 3"),
        ({"kv_starts": torch.tensor([0, 1, 2, 13])}, r"kv_starts\[3\] is 13"),
        (
            {"bias": torch.zeros(4, 6)},
            "sequence 0 has 5 queries and 5 keys, but the bias is too short",
        ),
        (
            dict.fromkeys("kv", torch.ones(3, 4, 2, 8))
            | {"kv_starts": None, "page_table": torch.tensor([[3], [0], [0]])},
            "page_table holds 3 at place 0 of entry 0",
        ),
    ],
)
def test_bad_indices_raise_or_give_nan(changes, message):
    arguments = (
        dict(zip(("q", "k", "v", "q_starts", "kv_starts"), small_pack(), strict=True)) | changes
    )
    with pytest.raises(ValueError, match=message):
        packed_attention(**arguments)
    compiled = torch.compile(packed_attention, fullgraph=True, backend="eager")
    assert compiled(**arguments)[:5].isnan().all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q_starts": None}, TypeError, "q_starts is None"),
        ({"q_starts": [0, 12]}, TypeError, "q_starts is of type list"),
        ({"q_starts": torch.tensor(3)}, ValueError, r"q_starts has shape \(\)"),
        ({"q_starts": torch.tensor([], dtype=int)}, ValueError, "N . 1 cumulative counts"),
        ({"q_starts": torch.zeros(4)}, TypeError, "q_starts has type float32"),
        ({"kv_starts": None}, ValueError, "kv_starts is missing"),
        ({"kv_starts": torch.tensor([0, 12])}, ValueError, r"kv_starts has shape \(2"),
        ({"sinks": torch.zeros(2, 2)}, ValueError, r"\(B, N, H\) = \(3, 2\)"),
        ({"page_table": torch.zeros(3, 1, dtype=int)}, ValueError, "expected .pages, page size"),
        ({"max_length": 6}, TypeError, "unexpected keyword argument 'max_length'"),
    ],
)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_bad_arguments_are_named(changes, error, message, dropout):
    arguments = dict(zip(("q", "k", "v", "q_starts", "kv_starts"), small_pack(), strict=True))
    with pytest.raises(error, match=message):
        packed_attention(**arguments | changes, dropout=dropout)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_generation_has_the_bits_of_training(device, dtype, threads):
    q, k, v = torch.randn(3, 2100, 2, 32, device=device).to(dtype)
    options = {"causal": True, "row_invariant": device != "cpu", "return_lse": True}
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        out, lse = attention(q.requires_grad_(), k, v, **options)
        for first, end in [(0, 1), (1023, 1025), (2099, 2100), (1500, 2100)]:
            step = attention(q[first:end].detach(), k[:end], v[:end], q_offset=first, **options)
            assert_same_bits(step, (out[first:end], lse[:, first:end]))
    finally:
        torch.set_num_threads(before)


def test_hidden_keys_leave_a_decoded_row_alone():
    q, k, v = torch.zeros(3, 64, 1, 32)
    v[19], bias = -1e-5, torch.full((64,), -80.0).index_fill(0, torch.tensor(0), 0)

    def bits(first, end):
        out = attention(q[first:end], k, v, bias=bias, causal=True, q_offset=first)
        return out[19 - first].view(torch.int32)

    # The weighted value is flushed to -0, and each hidden key would add 0 to that.
    assert not any(bits(*rows).any() for rows in [(0, 20), (0, 21), (0, 64), (19, 20)])
    v[20:] = torch.nan  # As in a cache that is not written yet.
    assert not bits(19, 20).any()


def test_flops_count_each_sequence_alone():
    q, starts = torch.randn(12, 2, 8), torch.arange(0, 13, 4)
    counts = []
    for call in (
        lambda: packed_attention(q, q, q, starts, starts),
        lambda: attention(*[q.view(3, 4, 2, 8)] * 3),
    ):
        with FlopCounterMode(display=False) as counter:
            call()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
