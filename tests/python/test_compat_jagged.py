"""Jagged nested tensors in the SDPA twin and under `patch()`, against PyTorch on each sequence."""

import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.nn.functional import scaled_dot_product_attention as pytorchs

from compat_support import assert_alike, kernel_calls, normal, with_gradients
from trueattn.torch import patch, scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings("error:trueattn")
Q_STARTS, KV_STARTS = [0, 5, 5, 6, 26], [0, 3, 7, 16, 36]


def patched(*args, **kwargs):
    with patch(strict=True):
        return pytorchs(*args, **kwargs)


either = pytest.mark.parametrize("attend", [scaled_dot_product_attention, patched])


def nest(values, starts, lengths=None):
    starts, lengths = (x and torch.tensor(x, device=values.device) for x in (starts, lengths))
    x = nested_tensor_from_jagged(values, starts, lengths)
    return x.transpose(1, 2) if values.ndim == 3 else x


def each_sequence(q, k, v, **options):
    parts = (
        x.tensor_split(starts[1:-1])
        for x, starts in zip((q, k, v), (Q_STARTS, KV_STARTS, KV_STARTS), strict=True)
    )
    outs = [pytorchs(*(x.movedim(0, -2) for x in xs), **options) for xs in zip(*parts, strict=True)]
    return torch.cat(outs, -2)


@either
@pytest.mark.parametrize(
    ("heads", "options"),
    [
        ([(4,), (4,)], {}),
        ([(4,), (2,)], {"enable_gqa": True, "is_causal": True, "scale": 0.3}),
        ([(4,), (1,)], {}),
        ([(), ()], {"is_causal": True}),
    ],
)
def test_outputs_and_gradients(attend, heads, options, device):
    q = normal(26, *heads[0], 8, device=device)
    k, v = (normal(36, *heads[1], size, device=device) for size in (8, 5))

    def ours():
        query = nest(q, Q_STARTS)
        out = attend(query, nest(k, KV_STARTS), nest(v, KV_STARTS), **options)
        assert out.shape == (*query.shape[:-1], 5)
        return out.values()

    assert_alike(ours, lambda: each_sequence(q, k, v, **options), [q, k, v])


@either
def test_holes_may_hold_nan(attend):
    spans, x = [slice(1, 4), slice(6, 8)], torch.full((10, 2, 8), torch.nan).double()
    for span in spans:
        x[span] = torch.randn_like(x[span])
    nested = nest(x.requires_grad_(), [1, 6, 8], [3, 2])
    assert_alike(
        lambda: attend(*[nested] * 3, is_causal=True).values()[:, [1, 2, 3, 6, 7]],
        lambda: torch.cat(
            [pytorchs(*[x[s].transpose(0, 1)] * 3, is_causal=True) for s in spans], 1
        ),
        [x],
    )


@either
def test_a_ragged_batch_axis(attend):
    x = normal(6, 2, 5, 8)
    assert_alike(lambda: attend(*[nest(x, [0, 2, 6])] * 3).values(), lambda: pytorchs(x, x, x), [x])


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 24)

    def forward(self, x, attend):
        q, k, v = (y.unflatten(-1, (2, 4)).transpose(1, 2) for y in self.project(x).chunk(3, -1))
        return (x + attend(q, k, v).transpose(1, 2).flatten(-2)).values()


def by_a_mask(q, k, v):
    sequence = torch.repeat_interleave(q.offsets().diff())
    out = pytorchs(q.values(), k.values(), v.values(), sequence[:, None] == sequence)
    return nested_tensor_from_jagged(out.transpose(0, 1).contiguous(), q.offsets()).transpose(1, 2)


def tokens():
    return torch.nested.nested_tensor([torch.randn(n, 8) for n in (3, 6)], layout=torch.jagged)


@pytest.mark.parametrize("attend", [scaled_dot_product_attention, pytorchs], ids=["twin", "patch"])
@pytest.mark.parametrize("how", ["compiled", "inference"])
def test_a_block_gives_what_pytorch_does(attend, how):
    torch.compiler.reset()
    block, x = Block(), tokens()
    run = torch.compile(block, fullgraph=True, backend="aot_eager") if how == "compiled" else block

    def results(run, attend):
        with torch.inference_mode(how == "inference"):
            out = run(x.clone() if how == "inference" else x, attend)
        return with_gradients(out, [block.project.weight]) if how == "compiled" else out

    expected = results(block, by_a_mask)
    with patch(strict=True), kernel_calls() as calls:
        torch.testing.assert_close(results(run, attend), expected)
    assert calls["forward"] == 1


@either
def test_autocast(attend):
    x = nest(torch.randn(6, 2, 4), [0, 2, 6])
    with torch.autocast("cpu", torch.bfloat16):
        out = attend(x, x, x).values()
    assert torch.equal(out, attend(*[x.bfloat16()] * 3).values())


@either
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda x: {"key": x[None]}, "key is not a jagged"),
        (lambda x: {"key": nest(x, [0, 6])}, "key has shape .* the batch size"),
        (lambda x: {"value": nest(x, [0, 3, 6])}, "value has other offsets"),
        (lambda x: {"query": nest(x, [0, 2, 6], [3, 2])}, "query has sequences that overlap"),
        (lambda x: {"attn_mask": torch.ones(6, 6)}, "attn_mask is given with nested"),
    ],
)
def test_refusals_name_the_argument(attend, changes, message):
    x = torch.ones(6, 2, 4)
    with pytest.raises(ValueError, match=message):
        attend(**dict.fromkeys(("query", "key", "value"), nest(x, [0, 2, 6])) | changes(x))
