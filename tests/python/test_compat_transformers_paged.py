"""`generate_batch` gives the tokens of eager attention, and reads its cache in place."""

import pytest
import torch
import transformers

from transformers_support import assert_same_bits, tiny_model
from trueattn.compat._transformers import paged, routes
from trueattn.compat.transformers import make_row_invariant

LONG = list(range(3, 48))
PROMPTS = [[5], LONG, [9, 8, 7] * 4, [*LONG[:20], 4, 4], [7, 11]]
NEW_TOKENS = 6

needs_support = pytest.mark.skipif(not paged.is_supported(), reason="an older paged cache")


def generate_batch(model, prompts=PROMPTS, **options):
    """Long prompts take several steps, beside other requests' decoding, and share a prefix."""
    options = {"page_size": 4, "num_blocks": 96, "max_batch_tokens": 16} | options
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**options),
        progress_bar=False,
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    by_prompt = {tuple(x.prompt_ids): x.generated_tokens for x in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


def greedy(model, prompt):
    tokens = torch.tensor([prompt], device=model.device)
    for _ in range(NEW_TOKENS):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return tokens[0, len(prompt) :].tolist()


@needs_support
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss", "gpt2", "diffllama"])
def test_the_tokens_are_those_of_eager_attention(kind, device):
    model, eager = tiny_model(kind, "trueattn").to(device), tiny_model(kind).to(device)
    assert generate_batch(model) == [greedy(eager, prompt) for prompt in PROMPTS]
    assert model.config._attn_implementation == "trueattn"


@needs_support
def test_the_cache_is_read_in_place_without_a_mask(monkeypatch):
    calls, attend = [], routes.packed_attention

    def recorded(q, **arguments):
        calls.append(arguments | {"q": q})
        return attend(q, **arguments)

    monkeypatch.setattr(routes, "packed_attention", recorded)
    generate_batch(tiny_model("llama", "trueattn"))
    reads = [call for call in calls if "page_table" in call]
    assert len(reads) >= 2 * NEW_TOKENS
    assert len({call["k"].untyped_storage().data_ptr() for call in reads}) == 1
    for call in calls:
        assert call.keys().isdisjoint({"mask", "bias"})
        assert "page_table" in call or len(call["k"]) == len(call["q"])


@needs_support
def test_other_implementations_are_served_as_before():
    model = tiny_model("llama", "sdpa")
    assert generate_batch(model) == [greedy(model, prompt) for prompt in PROMPTS]


@needs_support
def test_a_row_invariant_model_has_the_bits_of_training():
    model = make_row_invariant(tiny_model("gemma2", sliding_window=150))
    prompts, rows = [LONG * 7, [5, 6]], []
    hook = model.register_forward_hook(lambda _, __, out: rows.extend(out.logits[0].clone()))
    generated = generate_batch(model, prompts, max_batch_tokens=100, page_size=16)
    hook.remove()
    rows = torch.stack(rows)
    for prompt, tokens in zip(prompts, generated, strict=True):
        for logits in model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:]:
            assert_same_bits(rows[(rows - logits).abs().sum(1).argmin()], logits)


@pytest.mark.skipif(paged.is_supported(), reason="a paged cache that is served")
def test_an_older_release_is_refused():
    with pytest.raises(NotImplementedError, match=r"paged cache of transformers 5\.27"):
        tiny_model("llama", "trueattn").generate_batch(PROMPTS)
