"""A model that makes no call of trueattn warns once, and one that makes some does not."""

import contextlib
import copy
import pickle
import warnings

import pytest
import torch
import transformers

import trueattn.compat.transformers  # noqa: F401

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "vocab_size": 9, "pad_token_id": 0}
TOKENS = torch.tensor([[1, 2, 3, 4]])
CHANGES = {
    "gpt_neo": {"attention_types": [[["global"], 1]], "num_layers": 1},
    "longt5": {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}


def build(kind, attention="trueattn", head=transformers.AutoModel):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | CHANGES.get(kind, {}))
    return head.from_config(config, attn_implementation=attention).eval()


@contextlib.contextmanager
def warns(times):
    with warnings.catch_warnings(record=True, action="always") as seen:
        yield
    ours = [str(x.message) for x in seen if "trueattn" in x.filename + str(x.message)]
    assert len(ours) == times, ours
    assert all("trueattn is not running" in message for message in ours)


@pytest.mark.parametrize("kind", ["deberta-v2", "bloom", "gpt_neo", "mamba"])
def test_its_own_attention_warns_once_and_stays_right(kind):
    with warns(1):
        model = build(kind)
        results = [model(TOKENS)[0] for _ in range(2)]
    with warns(0):
        assert torch.equal(results[1], build(kind, "eager")(TOKENS)[0])


def test_each_model_is_judged_by_its_own_calls():
    silent, calling = build("bloom"), build("llama")
    with warns(0):
        calling(TOKENS)
    with warns(1):
        silent(TOKENS)
    assert not calling._forward_hooks and not calling._forward_pre_hooks


def test_a_model_that_knows_the_interface_and_passes_it_by():
    model = build("llama", head=transformers.AutoModelForCausalLM)
    model.model.layers[0].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with warns(1):
        model.generate(TOKENS, max_new_tokens=2)


def test_one_calling_part_is_enough():
    """The encoder has its own attention, and `generate` runs it first and alone."""
    with warns(0):
        build("longt5", head=transformers.AutoModelForSeq2SeqLM).generate(TOKENS, max_new_tokens=2)


def test_a_composite_of_a_silent_and_a_calling_model():
    config = transformers.EncoderDecoderConfig(
        encoder=transformers.DebertaV2Config(**SMALL).to_dict(),
        decoder=transformers.BertConfig(
            is_decoder=True, add_cross_attention=True, **SMALL
        ).to_dict(),
    )
    with warns(0):
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            config, attn_implementation="trueattn"
        )
        model(TOKENS, decoder_input_ids=TOKENS)


def test_an_encoders_calls_count_in_generation():
    config = transformers.VisionEncoderDecoderConfig(
        encoder=transformers.ViTConfig(image_size=16, **SMALL).to_dict(),
        decoder=transformers.XGLMConfig(add_cross_attention=True, ffn_dim=16, **SMALL).to_dict(),
    )
    model = transformers.VisionEncoderDecoderModel._from_config(
        config, attn_implementation="trueattn"
    )
    for layer in model.decoder.model.layers:
        layer.forward = lambda hidden_states, *_, **__: hidden_states
    with warns(0):
        model.generate(torch.randn(1, 3, 16, 16), max_new_tokens=1, decoder_start_token_id=1)


def run_compiled(model):
    torch.compile(model, backend="eager", fullgraph=True)(TOKENS, use_cache=False)
    model(TOKENS)


def run_exported(model):
    torch.export.export(model, (TOKENS,), {"use_cache": False}).module()(TOKENS, use_cache=False)


def run_on_meta(model):
    model.to("meta")(TOKENS.to("meta"))


def run_a_copy(model):
    copy.deepcopy(model)(TOKENS)


def run_unpickled(model):
    pickle.loads(pickle.dumps(model))(TOKENS)


def run_with_compiled_layers(model):
    for layer in getattr(model, "layers", None) or model.h:
        layer.compile(backend="eager")
    model(TOKENS, use_cache=False)


@pytest.mark.parametrize(("kind", "times"), [("llama", 0), ("bloom", 1)])
@pytest.mark.parametrize(
    "run",
    [run_compiled, run_exported, run_on_meta, run_a_copy, run_unpickled, run_with_compiled_layers],
)
def test_however_it_runs(run, kind, times):
    """The second model finds its code compiled already."""
    torch.compiler.reset()
    for _ in range(2):
        with warns(times):
            run(build(kind))


def test_switching():
    model = build("mamba", "eager")
    model.set_attn_implementation("trueattn")
    with warns(1):
        model(TOKENS)
    model = build("mamba")
    model.set_attn_implementation("eager")
    with warns(0):
        model(TOKENS)


def test_a_refused_switch_warns():
    model = build("bloom", "eager")
    with warns(1):
        model.set_attn_implementation("trueattn")
        model(TOKENS)


def test_a_saved_model(tmp_path):
    build("gpt_neo", "eager").save_pretrained(tmp_path)
    with warns(1):
        transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="trueattn")(TOKENS)


@pytest.mark.parametrize("kind", ["git", "sam", "sam_hq", "bark", "data2vec-vision"])
def test_a_model_with_a_table_of_attention_classes_loads(kind):
    def layers(attention):
        config = transformers.AutoConfig.for_model(kind)
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        return [type(module).__name__ for module in model.modules()]

    assert layers("trueattn") == layers("eager")
