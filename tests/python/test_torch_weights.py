"""`attention_weights` in PyTorch."""

import functools

import pytest
import torch

import problems
from torch_support import to_torch
from trueattn.torch import attention, attention_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def bent(score, b, h, i, j):
    return (score + (i - j + b) % 3).tanh() * 3


def by_identity(q, k, **options):
    """The output for values that pick one key each."""
    keys = k.shape[-3] * (options["page_table"].shape[-1] if "page_table" in options else 1)
    wide = torch.promote_types(q.dtype, torch.float32)
    v = torch.eye(keys, dtype=wide, device=q.device)[:, None].expand(-1, k.shape[-2], -1)
    options |= {"bias": options["bias"].to(wide)} if "bias" in options else {}
    return attention(q.to(wide), k.to(wide), v, **options).transpose(-2, -3)


@pytest.mark.parametrize("seed", range(24))
def test_they_are_what_multiplies_v(seed, device):
    arguments = to_torch(problems.random_problem(seed), device) | (
        {"score_mod": bent} if seed % 3 == 0 else {}
    )
    del arguments["v"]
    expected = by_identity(**arguments)
    torch.testing.assert_close(attention_weights(**arguments), expected)
    torch.testing.assert_close(
        attention_weights(**arguments, sum_queries=True), expected.sum(-2), rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("options", [{}, {"sum_queries": True}, {"score_mod": bent}])
def test_their_derivatives(options):
    def function(q, k, bias, sinks, scale):
        return attention_weights(
            q, k, bias=bias, sinks=sinks, scale=scale, causal=True, dropout=0.3, seed=1, **options
        )

    torch.manual_seed(0)
    shapes = [(2, 4, 2, 3), (4, 1, 3), (4,), (2,), ()]
    inputs = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)


def test_pages_vmap_compilation_and_inference_mode():
    torch.manual_seed(0)
    q, pages, table = (
        torch.randn(2, 3, 4, 8),
        torch.randn(5, 4, 2, 8),
        torch.tensor([[4, 1], [0, 99]]),
    )
    lengths = torch.tensor([7, 4])
    expected = by_identity(q, pages[table % 5].flatten(1, 2), kv_lengths=lengths)

    def function(q, table, lengths):
        return attention_weights(q, pages, page_table=table, kv_lengths=lengths)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for route in (function, torch.vmap(function), compiled, torch.inference_mode()(function)):
        torch.testing.assert_close(route(q, table, lengths), expected)
    assert function(q, table, lengths + 1)[1].isnan().any()


@pytest.mark.parametrize("options", [{}, {"score_mod": bent}, {"sum_queries": True}])
def test_vmap(options):
    q, function = torch.randn(3, 1, 5, 2, 4), functools.partial(attention_weights, **options)
    torch.testing.assert_close(torch.vmap(function)(q, q), torch.stack([function(x, x) for x in q]))


def test_a_row_of_huge_negative_biases_is_uniform():
    q, bias = torch.ones(200, 1, 4), torch.full((), torch.finfo(torch.float32).min)
    torch.testing.assert_close(
        attention_weights(q, q, bias=bias), torch.full((1, 200, 200), 1 / 200)
    )


@pytest.mark.parametrize("options", [{}, {"score_mod": bent}])
@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 3), (3, 0)])
def test_empty_axes(q_len, kv_len, options):
    weights = functools.partial(
        attention_weights, torch.ones(q_len, 2, 4), torch.ones(kv_len, 1, 4), **options
    )
    assert weights().shape == (2, q_len, kv_len)
    torch.testing.assert_close(weights(sum_queries=True), torch.zeros(2, kv_len))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"return_lse": True}, TypeError, "unexpected keyword argument 'return_lse'"),
        ({"causal": True}, ValueError, "q_offset is missing"),
        ({"bias": torch.ones(9, 9)}, ValueError, "bias has shape"),
        ({"sum_queries": 1}, TypeError, "sum_queries is 1"),
    ],
)
def test_wrong_arguments(options, error, message):
    with pytest.raises(error, match=message):
        attention_weights(torch.ones(3, 2, 4), torch.ones(5, 2, 4), **options)
