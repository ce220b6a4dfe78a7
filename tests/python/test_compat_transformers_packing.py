"""`cu_seq_lens` cut the tokens that they count, and nothing else."""

import copy

import pytest
import torch
import transformers

from transformers_support import CACHE, assert_same_bits, use
from trueattn.torch import attention

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
BART = {"vocab_size": 50, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
BART |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "pad_token_id": 0}
IMAGE = 49


def build(cls, config, attention="trueattn"):
    torch.manual_seed(0)
    return cls._from_config(config, attn_implementation=attention).eval()


def llama(attention="trueattn"):
    config = transformers.LlamaConfig(vocab_size=50, **SMALL)
    return build(transformers.LlamaForCausalLM, config, attention)


def vision_config():
    """Four patches and a class token."""
    return transformers.CLIPVisionConfig(
        image_size=8, patch_size=4, initializer_factor=2.0, **SMALL
    )


def llava(attention="trueattn"):
    config = transformers.LlavaConfig(
        vision_config=vision_config(),
        text_config=transformers.LlamaConfig(vocab_size=50, **SMALL),
        image_token_index=IMAGE,
    )
    return build(transformers.LlavaForConditionalGeneration, config, attention)


def flatten(*rows):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": row} for row in rows])
    del batch["labels"]
    return batch


def boundaries(*starts):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(starts).int())


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def switched(model):
    model.set_attn_implementation("trueattn")
    return model


def compiled(model):
    torch.compiler.reset()
    model.compile(backend="eager")
    return model


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("words", [(1, 1), (5, 2), (0, 2)])
def test_the_image_stays_whole(words, use_cache):
    """With two words in all, the tower sees as many tokens as the text has."""
    rows, pixels = [[IMAGE] * 4 + [7] * count for count in words], torch.randn(2, 3, 8, 8)
    eager = llava("eager")
    alone = [
        eager(torch.tensor([row]), pixel_values=image[None]).logits
        for row, image in zip(rows, pixels, strict=True)
    ]
    logits = llava()(**flatten(*rows), pixel_values=pixels, use_cache=use_cache).logits
    assert_close(logits, torch.cat(alone, 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: switched(llava("eager")),
        lambda: use(llava("eager"), "trueattn"),
        lambda: copy.deepcopy(llava()),
        lambda: compiled(llava()),
    ],
    ids=["switched", "switched in the config", "copied", "compiled"],
)
def test_however_the_model_came_about(make):
    inputs = flatten([IMAGE] * 4, [IMAGE] * 4 + [7, 8]) | {"pixel_values": torch.randn(2, 3, 8, 8)}
    with torch.no_grad():
        assert_close(make()(**inputs).logits, llava("eager")(**inputs, use_cache=False).logits)


def test_a_tower_on_its_own():
    model, pixels = build(transformers.CLIPVisionModel, vision_config()), torch.randn(1, 3, 8, 8)
    assert torch.equal(model(pixels, **boundaries(0, 2, 5))[0], model(pixels)[0])


@pytest.mark.parametrize("kind", ["bart", "bert", "gpt2"])
@pytest.mark.parametrize("keys", [7, 9])
def test_cross_attention_sees_every_key(kind, keys):
    options = {"vocab_size": 50, "is_decoder": True, "add_cross_attention": True, **SMALL}
    config = transformers.AutoConfig.for_model(kind, **(BART if kind == "bart" else options))
    model = build(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
    tokens, encoded = torch.randint(3, 50, (1, 7)), torch.randn(1, keys, 32)
    logits = model(tokens, encoder_hidden_states=encoded, **boundaries(0, 3, 7)).logits
    mask = torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)).tril().log()[None, None]
    expected = use(model, "eager")(tokens, encoder_hidden_states=encoded, attention_mask=mask)
    assert_close(logits, expected.logits)


def test_the_sound_stays_whole():
    options = BART | {"num_mel_bins": 4, "max_source_positions": 7, "decoder_start_token_id": 1}
    model = build(transformers.WhisperModel, transformers.WhisperConfig(**options))
    inputs = {"input_features": torch.randn(1, 4, 14), "decoder_input_ids": torch.arange(7)[None]}
    ours = model(**inputs, **boundaries(0, 3, 7))
    mask = torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)).tril().log()[None, None]
    theirs = use(model, "eager")(**inputs, decoder_attention_mask=mask)
    assert_close(ours.encoder_last_hidden_state, theirs.encoder_last_hidden_state)
    assert_close(ours.last_hidden_state, theirs.last_hidden_state)


def test_an_encoder_of_text_is_cut():
    model = build(transformers.BertModel, transformers.BertConfig(vocab_size=50, **SMALL))
    assert_rows_are_apart(model, [[3, 4, 5], [6, 7, 8, 9]])


def assert_rows_are_apart(model, rows, **options):
    alone = [model(torch.tensor([row]))[0] for row in rows]
    assert_close(model(**flatten(*rows), **options)[0], torch.cat(alone, 1))


def qwen():
    config = transformers.Qwen2Config(vocab_size=50, num_key_value_heads=2, **SMALL)
    return build(transformers.Qwen2Model, config)


def test_a_teacher_inside_its_student_is_still_cut():
    student = llama()
    student.teacher = qwen()
    assert_rows_are_apart(switched(student).teacher, [[3, 4, 5], [6, 7, 8, 9]])


class Holder(transformers.PreTrainedModel):
    """Two text models that its config names, and no `forward`."""

    _supports_attention_backend = True

    def __init__(self):
        main, second = llama().model, qwen()
        super().__init__(transformers.PreTrainedConfig(text_config=main.config, b=second.config))
        self.main, self.second = main, second
        self.post_init()


class Caller(Holder):
    def forward(self, input_ids, prompt, **keywords):
        return self.second(prompt, **boundaries(0, 3, 7))[0], self.main(input_ids, **keywords)[0]


def test_a_second_text_model_is_cut_if_only_the_caller_can_have_called_it():
    assert_rows_are_apart(Holder().second, [[3, 4, 5], [6, 7, 8, 9]])


def test_a_second_text_model_ignores_other_counts_and_refuses_its_own():
    model, tokens = Caller(), torch.arange(7)[None]
    whole, _ = model(tokens, tokens[:, :5], **boundaries(0, 3, 7))
    assert torch.equal(whole, model.second(tokens[:, :5])[0])
    with pytest.raises(ValueError, match="cu_seq_lens_q is ambiguous"):
        model.second(tokens, **boundaries(0, 3, 7))


def test_chunks_begin_with_each_sequence_or_the_call_raises():
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size_mlp": 32}
    config = transformers.Llama4TextConfig(
        vocab_size=50, attention_chunk_size=3, num_local_experts=2, **sizes, **SMALL
    )
    model = build(transformers.Llama4TextModel, config)
    assert_rows_are_apart(model, [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10]])
    rows = [[1, 2, 3, 4], [5, 6, 7, 8, 9]]
    with pytest.raises(ValueError, match=r"within the chunks of 3 tokens.*use_cache=False"):
        model(**flatten(*rows))
    if hasattr(transformers.masking_utils, "remap_positions_for_packed_sequence"):
        assert_rows_are_apart(model, rows, use_cache=False)


def test_two_sequences_of_tokens_are_ambiguous():
    model = build(transformers.BartModel, transformers.BartConfig(**BART))
    tokens = torch.arange(7)[None]
    with pytest.raises(ValueError, match="cu_seq_lens_q is ambiguous"):
        model(tokens, decoder_input_ids=tokens, **boundaries(0, 3, 7))
    encoded = model.encoder(tokens, **boundaries(0, 3, 7))[0]
    assert_close(encoded[:, :3], model.encoder(tokens[:, :3])[0])


@pytest.mark.parametrize("starts", [(0, 3, 6), (0, 3, 8), (1, 3, 7), (0, 5, 3, 7), (0, -3, 7)])
def test_impossible_boundaries_and_those_of_other_tokens_raise(starts):
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        llama()(torch.arange(7)[None], **boundaries(*starts))


def test_cached_tokens_must_be_counted():
    model, tokens = llama(), torch.arange(7)[None]
    cache = model(tokens[:, :2])[CACHE]
    with pytest.raises(ValueError, match="cu_seq_lens_k runs from 0 to 5; expected 0 to 7"):
        model(tokens[:, 2:], **{CACHE: cache}, **boundaries(0, 2, 5))


def test_a_static_cache_has_room_to_spare():
    model, inputs = llama(), flatten([3, 4, 5], [6, 7, 8, 9])
    with torch.no_grad():
        logits = model(**inputs, **{CACHE: transformers.StaticCache(model.config, 12)}).logits
    assert_close(logits, use(model, "eager")(**inputs, use_cache=False).logits)


def test_position_ids_and_boundaries_both_separate():
    model, tokens = llama(), torch.arange(7)[None]
    positions = torch.tensor([[0, 1, 0, 1, 2, 3, 4]])
    logits = model(tokens, position_ids=positions, use_cache=False, **boundaries(0, 5, 7)).logits
    alone = [model(part).logits for part in tokens.split([2, 3, 2], 1)]
    assert_close(logits, torch.cat(alone, 1))


def first_layers_attention(q, k, v, by, dropout=0.0):
    """Over sequences of 70 and 130 tokens."""
    model, keywords = llama().train(), boundaries(0, 70, 200) if by == "cu_seq_lens" else {}
    positions = torch.cat([torch.arange(70), torch.arange(130)])[None]
    mask = transformers.masking_utils.create_causal_mask(
        model.config, torch.empty(1, 200, 1), None, **{CACHE: None},
        position_ids=None if keywords else positions,
    )  # fmt: skip
    attend = transformers.AttentionInterface()["trueattn"]
    layer, heads_first = model.model.layers[0].self_attn, (x.transpose(1, 2) for x in (q, k, v))
    torch.manual_seed(1)
    return attend(layer, *heads_first, mask, dropout=dropout, **keywords)[0]


@pytest.mark.parametrize("by", ["cu_seq_lens", "position_ids"])
def test_a_packed_sequence_attends_with_the_bits_that_it_has_alone(by):
    qkv = torch.randn(3, 1, 200, 2, 16)
    alone = [attention(*part, causal=True) for part in qkv.split([70, 130], 2)]
    assert_same_bits(first_layers_attention(*qkv, by), torch.cat(alone, 1))


@pytest.mark.parametrize("by", ["cu_seq_lens", "position_ids"])
def test_dropout_draws_the_mask_of_the_row(by):
    qkv, ids = torch.randn(3, 1, 200, 2, 16), (torch.arange(200)[None] >= 70).int()
    ours = first_layers_attention(*qkv, by, 0.5)
    torch.manual_seed(1)
    options = {"causal": True, "q_segment_ids": ids, "kv_segment_ids": ids, "dropout": 0.5}
    assert_same_bits(ours, attention(*qkv, **options))


def test_a_models_own_ids_may_be_in_any_order():
    qkv, ids = torch.randn(3, 1, 2, 6, 4), torch.tensor([[1, 1, 0, 0, 1, 1]])
    function = transformers.masking_utils.packed_sequence_mask_function(ids)
    mask = transformers.AttentionMaskInterface()["trueattn"](1, 6, 6, mask_function=function)
    out, _ = transformers.AttentionInterface()["trueattn"](torch.nn.Module(), *qkv, mask)
    expected = torch.nn.functional.scaled_dot_product_attention(*qkv, ids == ids.mT)
    assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize("how", ["compiled", "exported"])
def test_traced_boundaries_are_read_at_each_call(how):
    model, tokens = llama(), torch.arange(7)[None]
    torch.compiler.reset()
    if how == "compiled":
        traced = torch.compile(model, backend="aot_eager", fullgraph=True)
    else:
        example = {name: x.clone() for name, x in boundaries(0, 3, 7).items()}
        traced = torch.export.export(model, (tokens,), example | {"use_cache": False}).module()
    with torch.no_grad():
        logits = traced(tokens, **boundaries(0, 5, 7), use_cache=False).logits
        assert_close(logits, torch.cat([model(part).logits for part in tokens.split(5, 1)], 1))
        with pytest.raises(RuntimeError, match="cu_seq_lens_q does not count"):
            traced(tokens, **boundaries(0, 5, 6), use_cache=False)
