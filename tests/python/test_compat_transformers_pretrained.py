"""Real weights from Hugging Face give the logits, gradients and text of eager attention."""

import pytest
import torch
import transformers

from transformers_support import assert_generates_like_eager, assert_matches_eager

TEXTS = ["The capital of France is", "One morning, when the fog had lifted from the river, we saw"]
# The models compute in float32, where two orders of summation differ by about this much.
TOLERANCE = 1e-3
NEW_TOKENS = 6


def load(kind, name, device):
    model = kind.from_pretrained(name, attn_implementation="trueattn", dtype=torch.float32)
    assert model.config._attn_implementation == "trueattn"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def encode(texts, side):
        return dict(
            tokenizer(texts, padding=True, padding_side=side, return_tensors="pt").to(device)
        )

    return model.to(device), encode


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_decoders(name, device):
    model, encode = load(transformers.AutoModelForCausalLM, name, device)
    layers = model.config.num_hidden_layers
    for side in ("right", "left"):
        inputs = encode(TEXTS, side)
        assert_matches_eager(model, inputs, inputs["attention_mask"], layers, TOLERANCE)
    for cache in ("dynamic", "static"):
        assert_generates_like_eager(model, inputs, layers, NEW_TOKENS, cache_implementation=cache)


def test_bert(device):
    model, encode = load(transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased", device)
    inputs = encode(TEXTS, "right")
    assert_matches_eager(model, inputs, inputs["attention_mask"], 12, TOLERANCE)


def test_t5(device):
    model, encode = load(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", device)
    inputs = encode([f"translate English to German: {text}" for text in TEXTS], "right")
    targets = encode(["Die Hauptstadt von Frankreich ist", "Eines Morgens"], "right")
    both = inputs | {f"decoder_{name}": x for name, x in targets.items()}
    assert_matches_eager(model, both, targets["attention_mask"], 18, TOLERANCE)
    for cache in ("dynamic", "static"):
        assert_generates_like_eager(model, inputs, 12, NEW_TOKENS, cache_implementation=cache)
