"""transformers' mask functions, as options, as `mask_mod`, or evaluated by PyTorch."""

import pytest
import torch
import transformers
from transformers import masking_utils

from compat_support import assert_alike, normal, softmax_or_zeros
from transformers_support import (
    CACHE,
    LargestTensor,
    assert_generates_like_eager,
    assert_matches_eager,
    tiny_model,
    use,
)
from trueattn.compat.transformers import make_row_invariant

LENGTH = 11
GROUPS = torch.tensor([[0, 0, 0, 1, 1, 0, 0, 2, 2, 2, 2], [5, 5, 5, 5, 5, 5, 3, 3, 3, 3, 3]])
PLACES = torch.tensor([[0, 1, 2, 0, 1, 7, 3, 0, 1, 2, 3], [0, 1, 1, 1, 2, 3, 0, 1, 2, 3, 4]])
NARROW = torch.arange(0, 220, 20, dtype=torch.uint8)
WEIGHTS = torch.linspace(0, 1, LENGTH, dtype=torch.bfloat16)
ORDERED = GROUPS.sort().values

RULES = {
    "window": masking_utils.sliding_window_causal_mask_function(3),
    "both sides": lambda b, h, i, j: abs(i - j) < 3,
    "ahead": lambda b, h, i, j: (j - 2 <= i) & (i + 4 > j) & (i - j <= 1),
    "groups": lambda b, h, i, j: (GROUPS[b, j] == GROUPS[b, i]) & (i >= j),
}
FUNCTIONS = {
    "prefix": masking_utils.or_masks(masking_utils.causal_mask_function, lambda b, h, i, j: j < 4),
    "chunks": masking_utils.chunked_causal_mask_function(3, torch.tensor([0, 2])),
    "strictly before": lambda b, h, i, j: j < i,
    "twice as far": lambda b, h, i, j: j + j <= i,
    "two kinds of ids": lambda b, h, i, j: GROUPS[b, i] == PLACES[b, j],
    "places that jump": lambda b, h, i, j: (
        (ORDERED[b, i] == ORDERED[b, j]) & (PLACES[b, j] <= PLACES[b, i])
    ),
    "head 0": lambda b, h, i, j: j <= i + h,
    "overflow": lambda b, h, i, j: NARROW[i] + NARROW[j] < 100,
    "counted bools": lambda b, h, i, j: (i > 3).long() + (j > 3).long() != 2,
    "one number": lambda b, h, i, j: torch.where(i < torch.tensor(5), j % 2 == 0, ~(j > i)),
}
EVALUATED = {
    "floats": lambda b, h, i, j: WEIGHTS[i] * WEIGHTS[j] < 0.3,
    "unknown operation": lambda b, h, i, j: torch.gcd(i, j) == 1,
}
ALL = RULES | FUNCTIONS | EVALUATED

pytestmark = pytest.mark.filterwarnings("error:This model computes with its attention mask")


def mask_of(function, name="trueattn", batch=2, q_length=LENGTH, kv_length=LENGTH, **options):
    build = transformers.AttentionMaskInterface()[name]
    sizes = {"batch_size": batch, "q_length": q_length, "kv_length": kv_length}
    return build(**sizes, mask_function=function, use_vmap=True, **options)


def attend(q, k, v, mask, **keywords):
    forward = transformers.AttentionInterface()["trueattn"]
    return forward(torch.nn.Module(), q, k, v, mask, **keywords)[0]


def assert_attends_as(mask, visible, batch=2, **keywords):
    q, k, v = (normal(batch, 3, visible.shape[axis], 4) for axis in (2, 3, 3))
    assert_alike(
        lambda: attend(q, k, v, mask, **keywords),
        lambda: (softmax_or_zeros(q @ k.mT / 2, visible) @ v).transpose(1, 2),
        [q, k, v],
    )


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_function_hides_what_it_hides_from_eager_attention(name, is_cached):
    options = {"attention_mask": torch.arange(LENGTH) >= torch.tensor([[0], [3]])}
    if is_cached:
        options |= {"q_length": 4, "q_offset": torch.tensor(7), "kv_length": 9, "kv_offset": 2}
    mask, eager = (mask_of(ALL[name], x, **options) for x in ("trueattn", "eager"))
    assert bool(mask.steps) == (name in FUNCTIONS or (name == "groups" and is_cached))
    assert (mask.visible.shape[2] > 1) == (name in EVALUATED)
    assert_attends_as(mask, eager == 0)
    if mask.segment_ids is None:
        assert_attends_as(mask.detach().double()[:, :, 1:, :], eager[:, :, 1:] == 0)
    with pytest.warns(UserWarning, match="whole mask is built"):
        assert torch.equal(mask, eager)


def test_a_mask_of_one_row_serves_all_and_another_shape_raises():
    function = FUNCTIONS["chunks"]
    assert_attends_as(mask_of(function, batch=1), mask_of(function, "eager", batch=1) == 0)
    for shape in ((3, 1, LENGTH, 4), (2, 1, 5, 4)):
        with pytest.raises(ValueError, match="attention_mask has shape"):
            attend(*torch.randn(3, *shape), mask_of(function))


def test_a_later_change_of_a_captured_tensor_does_not_count():
    prefix = torch.tensor([2, 5])
    mask, eager = (mask_of(lambda b, h, i, j: j < prefix[b], x) for x in ("trueattn", "eager"))
    prefix += 3
    assert_attends_as(mask, eager == 0)


@pytest.mark.parametrize("name", ["groups", "prefix"])
def test_boundaries_separate_sequences_within_any_mask(name):
    ids, starts = GROUPS[:1], torch.tensor([0, 5, LENGTH])
    function = masking_utils.packed_sequence_mask_function(ids) if name == "groups" else ALL[name]
    is_first = torch.arange(LENGTH) < 5
    visible = (mask_of(function, "eager", batch=1) == 0) & (is_first[:, None] == is_first)
    boundaries = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts.clone()}
    assert_attends_as(mask_of(function, batch=1), visible, 1, **boundaries)


def chunked_model(layers=2):
    sizes = {"attention_chunk_size": 4, "intermediate_size_mlp": 16, "num_local_experts": 2}
    return tiny_model("llama4_text", "trueattn", num_hidden_layers=layers, **sizes)


def padded(length):
    tokens = torch.randint(3, 50, (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) >= torch.tensor([[0], [3]])
    return {"input_ids": tokens, "attention_mask": mask.long()}


def test_chunked_attention_trains_and_generates():
    model, inputs = chunked_model(), padded(LENGTH)
    assert_matches_eager(model, inputs, inputs["attention_mask"], 2, 1e-4)
    for cache in ("dynamic", "static"):
        assert_generates_like_eager(
            model, inputs, 2, 3, cache_implementation=cache, prefill_chunk_size=6
        )


def test_chunked_attention_builds_no_square_mask():
    with LargestTensor() as largest:
        chunked_model(1)(**padded(600))
    assert 0 < largest.elements < 600**2


class WithPrefix(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = tiny_model("llama", "trueattn", num_hidden_layers=1)

    def forward(self, tokens, prefix):
        states = self.model.get_input_embeddings()(tokens)
        options = {CACHE: None, "or_mask_function": lambda b, h, i, j: j < prefix[b]}
        mask = masking_utils.create_causal_mask(self.model.config, states, None, **options)
        return self.model(inputs_embeds=states, attention_mask=mask, use_cache=False).logits


@pytest.mark.parametrize("is_whole", [False, True])
def test_compiled_once_for_any_captured_values(is_whole):
    model, eager, tokens = WithPrefix(), use(WithPrefix(), "eager"), padded(LENGTH)["input_ids"]
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    part = model if is_whole else model.model.model.layers[0]
    part.compile(backend="aot_eager", fullgraph=True)
    for prefix in torch.tensor([[2, 5], [7, 0]]):
        torch.testing.assert_close(model(tokens, prefix), eager(tokens, prefix))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_an_export_holds_no_function():
    model, inputs = WithPrefix(), (padded(LENGTH)["input_ids"], torch.tensor([2, 5]))
    program = torch.export.export(model, inputs)
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))
    shapes = [getattr(node.meta.get("val"), "shape", None) for node in program.graph.nodes]
    assert (2, 1, LENGTH, LENGTH) in shapes


def test_a_function_cannot_be_row_invariant():
    model = WithPrefix()
    make_row_invariant(model.model)
    with pytest.raises(NotImplementedError, match="more than causality"):
        model(padded(LENGTH)["input_ids"], torch.tensor([2, 5]))
