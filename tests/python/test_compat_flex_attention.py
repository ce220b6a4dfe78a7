"""The twin of FlexAttention against PyTorch's eager one, on all of attn-gym."""

import functools
import importlib

import pytest
import torch
from torch.nn.attention import flex_attention as theirs

from trueattn.compat import flex_attention as ours

attn_gym = pytest.importorskip("attn_gym")
gym = importlib.import_module("bench.gym")

BATCH, HEADS, SIDE = 2, 2, 16
LENGTH = SIDE * SIDE
MASKS = gym.mask_functions(BATCH, HEADS, SIDE)
SCORES = gym.score_functions(BATCH, HEADS, LENGTH)
LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices")

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")


def inputs(q_len=LENGTH, kv_len=LENGTH, kv_batch=BATCH, kv_heads=HEADS):
    torch.manual_seed(0)
    shapes = [(BATCH, HEADS, q_len, 16), *[(kv_batch, kv_heads, kv_len, 16)] * 2]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def eager(q, k, v, score_mod=None, block_mask=None):
    """The formula behind PyTorch's eager call, which refuses gradients on a CPU."""
    from torch._higher_order_ops.flex_attention import math_attention

    blocks = block_mask or theirs.create_block_mask(theirs.noop_mask, 1, 1, LENGTH, LENGTH, "cpu")
    score_mod = score_mod or (lambda score, *_: score)
    return math_attention(q, k, v, score_mod, blocks.as_tuple(), 0.25, {})[0]


def step(function, tensors=(), **options):
    leaves = inputs()
    out = function(*leaves, **options)
    return [out, *torch.autograd.grad(out.sin().sum(), [*leaves, *tensors], retain_graph=True)]


def test_no_function_of_attn_gym_is_left_out():
    names = {x for module in (attn_gym.masks, attn_gym.mods) for x in dir(module)}
    assert {x.removeprefix("generate_") for x in names if "generate_" in x} <= {*MASKS, *SCORES}


@pytest.mark.parametrize("name", MASKS)
def test_the_masks_of_attn_gym(name):
    sizes = (MASKS[name], BATCH, HEADS, LENGTH, LENGTH, "cpu", 32)
    blocks, their_blocks = ours.create_block_mask(*sizes), theirs.create_block_mask(*sizes)
    for field in LISTS:
        torch.testing.assert_close(getattr(blocks, field), getattr(their_blocks, field))
    results = step(ours.flex_attention, block_mask=their_blocks)
    torch.testing.assert_close(results, step(eager, block_mask=their_blocks))


@pytest.mark.parametrize("name", SCORES)
def test_the_score_functions_of_attn_gym(name):
    score_mod, tensors = gym.score_functions(BATCH, HEADS, LENGTH, trained=True)[name]
    results = step(ours.flex_attention, tensors, score_mod=score_mod)
    if name == "mla_rope_score_mod":  # PyTorch fails at the gradient of a captured row.
        bias = 0.3 * tensors[0] @ tensors[1].mT
        expected = step(torch.nn.functional.scaled_dot_product_attention, tensors, attn_mask=bias)
    else:
        expected = step(eager, tensors, score_mod=score_mod)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


def test_groups_a_shared_cache_ragged_lengths_and_the_lse():
    q, k, v = (x.detach() for x in inputs(q_len=150, kv_len=300, kv_batch=1, kv_heads=1))
    mask_mod = ours.or_masks(
        ours.and_masks(attn_gym.masks.causal_mask, lambda b, h, i, j: i > b),
        lambda b, h, i, j: (j > 127) & (i > 5),
    )
    results = []
    for module in (ours, theirs):
        blocks = module.create_block_mask(mask_mod, BATCH, None, 150, 300, "cpu")
        options = {"block_mask": blocks, "scale": 0.4, "enable_gqa": True}
        lists = [getattr(blocks, field) for field in LISTS]
        if module is ours:
            out, aux = ours.flex_attention(q, k, v, **options, return_aux=ours.AuxRequest(lse=True))
            assert aux.max_scores is None
            torch.testing.assert_close(
                ours.flex_attention(q, k, v, **options, return_lse=True), (out, aux.lse)
            )
        else:
            out = theirs.flex_attention(q, k, v, **options)
        results.append([out, out.stride(), *lists])
    torch.testing.assert_close(*results)
    visible = theirs.create_mask(mask_mod, BATCH, HEADS, 150, 300, "cpu")
    torch.testing.assert_close(aux.lse, (0.4 * q @ k.mT).where(visible, -torch.inf).logsumexp(-1))


def test_tiles_that_are_listed_by_hand_hide_the_others():
    chosen, sizes = torch.tensor([[0, 2], [1, 3], [3, 2], [0, 1]]), torch.tensor([64, 60, 64, 9])
    chosen = chosen.expand(BATCH, HEADS, 4, 2)
    by_hand = attn_gym.masks.create_vsa_block_mask(chosen, 64, 4, sizes)
    mask_mod = attn_gym.masks.generate_vsa_mask_mod(chosen, 64, sizes)
    blocks = theirs.create_block_mask(mask_mod, BATCH, HEADS, LENGTH, LENGTH, "cpu")
    results = step(ours.flex_attention, block_mask=by_hand)
    torch.testing.assert_close(results, step(eager, block_mask=blocks))


def test_compiled_whole():
    blocks = ours.create_block_mask(MASKS["doc_mask_mod"], None, None, LENGTH, LENGTH, "cpu")
    run = functools.partial(step, score_mod=SCORES["alibi_bias"][0], block_mask=blocks)
    compiled = torch.compile(ours.flex_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(compiled), run(ours.flex_attention), rtol=0, atol=0)


def their_mask(mask_mod, *sizes):
    return {"block_mask": theirs.create_block_mask(mask_mod, *sizes, "cpu")}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (their_mask(theirs.noop_mask, 1, 1, LENGTH, 128), ValueError, "is for lengths"),
        (their_mask(theirs.noop_mask, 3, 1, LENGTH, LENGTH), ValueError, "for 3 batch entries"),
        (their_mask(lambda b, h, i, j: j > h, 1, None, LENGTH, LENGTH), ValueError, "all heads"),
        ({"block_mask": MASKS["causal"]}, TypeError, "expected PyTorch's BlockMask"),
        ({"return_aux": ours.AuxRequest(max_scores=True)}, NotImplementedError, "max_scores"),
        ({"return_aux": ours.AuxRequest(), "return_lse": True}, ValueError, "both given"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        ours.flex_attention(*inputs(), **options)
