"""Eager calls that the binding reads whole: the bits of the long way, or no answer."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import problems
from torch_support import to_torch
from trueattn.torch import _shortcut, attention, functional, scaled_dot_product_attention

SHORTCUTS = ("attend", "differentiate", "linear")


@pytest.fixture
def taken(monkeypatch):
    """Whether each call so far was answered."""
    answers = []

    def recording(function):
        def call(*arguments):
            result = function(*arguments)
            answers.append(result is not None)
            return result

        return call

    for name in SHORTCUTS:
        monkeypatch.setattr(_shortcut, name, recording(getattr(_shortcut, name)))
    return answers


def the_long_way(call):
    with pytest.MonkeyPatch.context() as patch:
        for name in SHORTCUTS:
            patch.setattr(_shortcut, name, lambda *_: None)
        return call()


def expect_same(call):
    got, expected = call(), the_long_way(call)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert torch.equal(got, expected)
    strides = zip(got.shape, got.stride(), expected.stride(), strict=True)
    assert all(size == 1 or ours == theirs for size, ours, theirs in strides)


@pytest.mark.parametrize("option", [o for o in problems.OPTIONS if o != "dropout"])
def test_each_option_gives_the_same_bits(option, device):
    arguments = to_torch(problems.problem((option,)), device)
    with torch.no_grad():
        expect_same(lambda: attention(**arguments))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "q_offset": 3, "row_invariant": True},
        {"window": (2, None), "scale": 0.3, "softcap": 1.5},
    ],
)
@pytest.mark.parametrize("v_dim", [8, 5])
def test_usual_calls_are_taken(options, v_dim, taken, device):
    q, k, v = (torch.randn(2, 3, 4, n, device=device).transpose(1, 2) for n in (8, 8, v_dim))
    expect_same(lambda: attention(q, k, v, **options))
    assert taken == [True]


@pytest.mark.parametrize("bias", [None, (5,), (2, 3, 5), (1,)])
def test_linear(bias, taken, device):
    x, weight = torch.randn(2, 3, 8, device=device), torch.randn(5, 8, device=device)
    added = bias and torch.randn(bias, device=device)
    with torch.no_grad():
        expect_same(lambda: functional.linear(x, torch.nn.Parameter(weight), added))
    assert taken == [bias != (1,)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trained", ["q k v bias sinks", "k", "bias"])
def test_a_step_is_taken_whole(dtype, trained, taken, device):
    shapes = {"q": (2, 3, 4, 8), "k": (2, 5, 2, 8), "v": (5, 2, 6), "bias": (3, 5), "sinks": (4,)}
    given = {name: torch.randn(shape, device=device).to(dtype) for name, shape in shapes.items()}
    leaves = [given[name].requires_grad_() for name in trained.split()]
    d_out = torch.randn(2, 3, 4, 6, device=device).to(dtype)

    def step():
        out = attention(**given, causal=True, q_offset=1, softcap=2.0)
        return torch.cat([x.flatten() for x in (out, *torch.autograd.grad(out, leaves, d_out))])

    expect_same(step)
    assert taken == [True, True]


def test_a_checkpoint_may_recompute_by_the_other_route():
    q = torch.randn(1, 3, 2, 8, dtype=torch.bfloat16, requires_grad=True)
    (expected,) = torch.autograd.grad(attention(q, q, q).sum(), q)
    loss = checkpoint(attention, q, q, q, use_reentrant=False).sum()
    assert torch.equal(the_long_way(lambda: torch.autograd.grad(loss, q))[0], expected)


def test_autocast_takes_the_long_way(taken):
    q = torch.randn(1, 3, 2, 8)
    with torch.autocast("cpu"):
        assert attention(q, q, q).dtype == functional.linear(q, q[0, 0]).dtype == torch.bfloat16
    assert not any(taken)


def test_a_wrong_size_is_named_though_its_output_would_not_fit():
    q = torch.randn(2, 9, 2, 8)
    with pytest.raises(ValueError, match="head size"):
        attention(q, q, torch.randn(1).expand(2, 9, 2, 2**40))


def test_threads_have_their_own_workspace():
    inputs = torch.randn(4, 3, 1, 100, 2, 32)
    expected = [attention(*qkv) for qkv in inputs]
    agrees = []

    def work(qkv, out):
        agrees.extend(torch.equal(attention(*qkv), out) for _ in range(50))

    threads = [
        threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agrees == [True] * 200


def test_the_documented_stack_is_enough():
    x = torch.randn(1, 200, 2, 64, dtype=torch.bfloat16, requires_grad=True)
    gradients = []

    def step():
        y = functional.layer_norm(attention(x, x, x, dropout=0.1, seed=1), (64,), x[0, 0, 0])
        gradients.extend(torch.autograd.grad(functional.linear(y, x[0, 0]).sum(), x))

    before = threading.stack_size(256 * 1024)
    thread = threading.Thread(target=step)
    thread.start()
    threading.stack_size(before)
    thread.join()
    step()
    assert torch.equal(*gradients)


QUERIES = {
    "contiguous": lambda: torch.randn(2, 4, 3, 8),
    "tokens first": lambda: torch.randn(2, 3, 4, 8).transpose(1, 2),
    "part of a projection": lambda: torch.randn(2, 3, 3, 4, 8)[:, :, 1].transpose(1, 2),
    "batch inside": lambda: torch.randn(3, 2, 4, 8).permute(1, 2, 0, 3),
    "broadcast": lambda: torch.randn(1, 4, 3, 8).expand(2, -1, -1, -1),
    "head size outside": lambda: torch.randn(2, 4, 8, 3).mT,
    "one token": lambda: torch.randn(2, 1, 4, 8).transpose(1, 2),
    "one entry": lambda: torch.randn(1, 4, 3, 8),
    "no batch": lambda: torch.randn(4, 3, 8),
}


@pytest.mark.parametrize("query", QUERIES)
@pytest.mark.parametrize("mask", [None, torch.bool, torch.float32, torch.float16])
def test_the_drop_in(query, mask, taken):
    q, (k, v) = QUERIES[query](), torch.randn(2, 2, 2, 5, 8)
    attn_mask = mask and torch.randn(q.shape[-2], 5).relu().to(mask)
    expect_same(
        lambda: scaled_dot_product_attention(q, k, v, attn_mask, 0.0, True, enable_gqa=True)
    )
    if query in ("contiguous", "tokens first", "one token") and mask != torch.float16:
        assert taken == [True]
