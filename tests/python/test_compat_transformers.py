"""Tiny random transformers models: softcap, windows, sinks, packing, caches and masks."""

import pytest
import torch
import transformers
from transformers import masking_utils

from compat_support import assert_alike, kernel_calls, normal, with_gradients
from transformers_support import (
    CACHE,
    LargestTensor,
    assert_generates_like_eager,
    assert_matches_eager,
    use,
)

LAYERS, LENGTH, TOLERANCE = 2, 23, 1e-4
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "mistral": {"sliding_window": 5},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
}

pytestmark = pytest.mark.filterwarnings("error:This model computes with its attention mask")


def build(kind, device="cpu", head=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    return head.from_config(config, attn_implementation="trueattn").to(device).eval()


def batch(side, device="cpu", length=LENGTH):
    tokens = torch.randint(3, 50, (3, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) < torch.tensor([[length], [length - 6], [2]])
    mask = {"right": mask, "left": mask.flip(1), "none": torch.ones_like(mask)}[side]
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def packed(lengths, device="cpu"):
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    tokens = batch("none", device, sum(lengths))["input_ids"][:1]
    return {"input_ids": tokens, "position_ids": positions, "use_cache": False}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_training(kind, side, device):
    inputs = batch(side, device)
    assert_matches_eager(build(kind, device), inputs, inputs["attention_mask"], LAYERS, TOLERANCE)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("side", "length"), [("left", 9), ("none", 3)])
def test_generation(kind, cache, side, length, device):
    """The short prompt starts inside the window and outgrows it."""
    inputs = batch(side, device, length)
    assert_generates_like_eager(build(kind, device), inputs, LAYERS, 7, cache_implementation=cache)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_in_chunks(kind, cache):
    options = {"cache_implementation": cache, "prefill_chunk_size": 4}
    assert_generates_like_eager(build(kind), batch("left", length=11), LAYERS, 3, **options)


@pytest.mark.parametrize("kind", MODELS)
def test_packing_by_position_ids(kind, device):
    inputs = packed([9, 1, 13], device)
    real = torch.ones_like(inputs["input_ids"])
    assert_matches_eager(build(kind, device), inputs, real, LAYERS, TOLERANCE)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packing_by_cumulative_lengths(kind):
    model, inputs, starts = build(kind), packed([9, 14]), torch.tensor([0, 9, 23]).int()
    # With a cache transformers puts no packing in the mask, so only the lengths can separate them.
    out = model(**inputs | {"use_cache": True}, cu_seq_lens_q=starts, cu_seq_lens_k=starts.clone())
    use(model, "eager")
    apart = [model(part).logits for part in inputs["input_ids"].split([9, 14], 1)]
    torch.testing.assert_close(out.logits, torch.cat(apart, 1), rtol=TOLERANCE, atol=TOLERANCE)


def test_a_window_on_both_sides():
    head, options = transformers.AutoModelForMaskedLM, {"cls_token_id": 1, "sep_token_id": 2}
    model, inputs = build("modernbert", head=head, local_attention=6, **options), batch("right")
    assert_matches_eager(model, inputs, inputs["attention_mask"], LAYERS, TOLERANCE)


@pytest.mark.parametrize("is_boolean", [False, True])
def test_the_users_own_mask(is_boolean):
    model, tokens = build("llama"), batch("none")["input_ids"]
    visible = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)
    logits = model(tokens, attention_mask=visible if is_boolean else additive).logits
    expected = use(model, "eager")(tokens, attention_mask=additive).logits
    torch.testing.assert_close(logits, expected, rtol=TOLERANCE, atol=TOLERANCE)


def masks_of(create, model, padding, **options):
    embeddings, options = torch.empty(3, LENGTH, 0), options | {CACHE: None}
    return [
        create(use(model, name).config, embeddings, padding, **options)
        for name in ("trueattn", "eager")
    ]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_model_that_reads_the_mask_gets_that_of_eager_attention(is_packed):
    padding = None if is_packed else batch("left")["attention_mask"]
    positions = packed([9, 14])["position_ids"] if is_packed else None
    create = masking_utils.create_sliding_window_causal_mask
    ours, theirs = masks_of(create, build("mistral"), padding, position_ids=positions)
    ours = ours.detach().contiguous().to("cpu", torch.float64).float()
    with pytest.warns(UserWarning, match="whole mask is built"):
        assert torch.equal(ours, theirs)


def test_writing_to_the_mask_counts():
    model, tokens = build("llama"), batch("none")["input_ids"]
    ours, theirs = masks_of(masking_utils.create_causal_mask, model, None)
    with pytest.warns(UserWarning, match="whole mask is built"):
        ours[..., :4] = theirs[..., :4] = 0
    logits = use(model, "trueattn")(tokens, attention_mask=ours).logits
    expected = use(model, "eager")(tokens, attention_mask=theirs).logits
    torch.testing.assert_close(logits, expected, rtol=TOLERANCE, atol=TOLERANCE)


def test_some_rows_of_the_mask_stay_compact():
    create = masking_utils.create_sliding_window_causal_mask
    ours, theirs = masks_of(create, build("mistral"), batch("right")["attention_mask"])
    rows = ours[:, :, 5:][:, :, -9:-2]
    q, k, v = (torch.randn(3, 2, length, 4) for length in (7, LENGTH, LENGTH))
    out, _ = transformers.AttentionInterface()["trueattn"](torch.nn.Module(), q, k, v, rows)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, theirs[:, :, -9:-2] == 0)
    torch.testing.assert_close(out, expected.transpose(1, 2))
    with pytest.warns(UserWarning, match="whole mask is built"):
        ours.detach()[:, :, -4:] = theirs[:, :, -4:] = 1
    assert torch.equal(ours, theirs) and torch.equal(rows, theirs[:, :, -9:-2])


def test_a_model_without_the_interface_stays_right_and_warns():
    model, inputs = build("bloom"), batch("right")
    with pytest.warns(UserWarning, match="trueattn is not running"):
        logits = model(**inputs).logits
    assert torch.equal(logits, use(model, "eager")(**inputs).logits)


@pytest.mark.parametrize("case", ["padded", "packed", "static"])
def test_no_square_mask_is_built(case):
    model, length = build("gemma2"), 400
    inputs = packed([150, 250]) if case == "packed" else batch("left", length=length)
    with LargestTensor() as largest:
        if case == "static":
            model.generate(**inputs, max_new_tokens=2, cache_implementation="static")
        else:
            model(**inputs)
    assert 0 < largest.elements < length**2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    model, inputs = build("mistral", attention_dropout=0.3).train(), batch("left")

    def gradients():
        torch.manual_seed(1)
        model.zero_grad()
        model(**inputs, use_cache=False).logits.sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["padded", "packed", "one layer"])
def test_compiled_training(case):
    model = build("mistral", num_hidden_layers=1)
    inputs = packed([9, 14]) if case == "packed" else batch("left") | {"use_cache": False}
    expected = model(**inputs).logits
    torch.compiler.reset()
    part = model.model.layers[0] if case == "one layer" else model
    part.compile(backend="aot_eager", fullgraph=True)
    with kernel_calls() as calls:
        logits = model(**inputs).logits
        logits.sum().backward()
    assert calls == {"forward": 1, "backward": 1}
    torch.testing.assert_close(logits, expected)


def test_compiled_decoding_compiles_once():
    model, inputs = build("llama", num_hidden_layers=1), batch("left", length=9)
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(**inputs, **options)
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    assert torch.equal(model.generate(**inputs, **options, compile_config=config), expected)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("kind", MODELS)
def test_output_attentions_and_their_gradient(kind, device):
    model, inputs = build(kind, device), batch("left", device)
    real = inputs["attention_mask"][:, None, :, None]
    embeddings = model.get_input_embeddings().weight
    results = []
    for attention in ("trueattn", "eager"):
        weights = torch.stack(use(model, attention)(**inputs, output_attentions=True).attentions)
        results.append(with_gradients(weights * real, [embeddings]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=TOLERANCE)


@pytest.mark.parametrize(("by_config", "argument"), [(False, True), (True, None), (True, False)])
def test_output_attentions_beside_checkpointing(by_config, argument):
    def gradients(checkpoints):
        model = build("gpt2", output_attentions=by_config).train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        outputs = model(**batch("none"), output_attentions=argument, use_cache=False)
        sum(x.square().sum() for x in (outputs.logits, *(outputs.attentions or ()))).backward()
        return [x.grad for x in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False))


def test_the_attentions_notice_a_change_in_place():
    q, k = normal(2, 3, 9, 4), normal(2, 3, 9, 4).clone()
    _, weights = transformers.AttentionInterface()["trueattn"](
        torch.nn.Module(), q, k, q, None, is_causal=False, output_attentions=True
    )
    k.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        weights.square().sum().backward()


def test_output_attentions_by_config():
    model = build("llama", output_attentions=True)
    ours = model(**batch("none")).attentions
    assert model(**batch("none"), output_attentions=False).attentions is None
    assert len(ours) == LAYERS
    torch.testing.assert_close(ours, use(model, "eager")(**batch("none")).attentions)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_output_attentions_in_generation(cache):
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache}
    options |= {"output_attentions": True, "return_dict_in_generate": True, "disable_compile": True}
    model, inputs = build("mistral"), batch("none", length=4)
    ours = model.generate(**inputs, **options).attentions
    torch.testing.assert_close(ours, use(model, "eager").generate(**inputs, **options).attentions)


def test_the_attentions_are_those_that_dropout_left():
    q, k, v = (torch.randn(2, 3, 9, 4) for _ in range(3))
    out, weights = transformers.AttentionInterface()["trueattn"](
        torch.nn.Module(), q, k, v, None, dropout=0.5, is_causal=False, output_attentions=True
    )
    assert 0.3 < (weights == 0).float().mean() < 0.7
    torch.testing.assert_close(out.transpose(1, 2), weights @ v)


@pytest.mark.parametrize("name", ["head_mask", "indices", "block_indices", "block_table"])
def test_what_cannot_be_honoured_raises(name):
    with pytest.raises(NotImplementedError, match=name):
        build("llama")(**batch("none"), **{name: True})


@pytest.mark.parametrize(("q_len", "causal"), [(6, True), (6, False), (1, True)])
def test_without_a_mask_the_keywords_count(q_len, causal):
    q, k, v = (torch.randn(2, 3, length, 4) for length in (q_len, 6, 6))
    module = torch.nn.Module()
    module.is_causal = causal
    out, _ = transformers.AttentionInterface()["trueattn"](module, q, k, v, None, sliding_window=3)
    behind = torch.arange(6 - q_len, 6)[:, None] - torch.arange(6)
    visible = (behind.abs() < 3) & ((behind >= 0) | (not causal))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    torch.testing.assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize("window", [2, (1, 2)])
def test_a_models_layer_without_a_mask_has_no_window(window):
    q, k, v = torch.randn(3, 2, 3, 6, 4)
    function = transformers.AttentionInterface()["trueattn"]
    layer = build("mistral").model.layers[0].self_attn
    out, _ = function(layer, q, k, v, None, is_causal=False, sliding_window=window)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_indices_select_keys():
    q, k, v = torch.zeros(1, 1, 3, 1), torch.zeros(1, 1, 4, 1), torch.arange(4.0).view(1, 1, 4, 1)
    indices = torch.tensor([[[1, -1, -1], [3, 0, 9], [2, 3, 2]]])
    function = transformers.AttentionInterface()["trueattn"]
    out, _ = function(torch.nn.Module(), q, k, v, None, indices=indices)
    assert out.flatten().tolist() == [1, 1.5, 2.5]


def test_a_sink_for_each_query():
    q, k, v = (normal(2, 3, 5, 4) for _ in range(3))
    sinks, mask = normal(2, 3, 5, 1), torch.ones(5, 5, dtype=torch.bool).tril(-1)
    function = transformers.AttentionInterface()["trueattn"]

    def eager():
        scores = (q @ k.mT / 2).masked_fill(~mask, -torch.inf)
        return (torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v).transpose(1, 2)

    assert_alike(
        lambda: function(torch.nn.Module(), q, k, v, mask, sinks=sinks)[0], eager, [q, k, v, sinks]
    )
