"""`fuse_position_bias` on tiny random models, against the same under eager attention."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers.models.t5 import modeling_t5

from compat_support import kernel_calls
from transformers_support import CACHE, LargestTensor, assert_generates_like_eager, tiny_model, use
from trueattn.compat.transformers import fuse_position_bias

TEXT = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 2}
TEXT |= {"num_decoder_layers": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0}
TEXT |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 12, "window_size": 4, "drop_path_rate": 0.0}
BEIT = {"image_size": 12, "patch_size": 4, "hidden_size": 16, "intermediate_size": 16}
BEIT |= {"num_hidden_layers": 2, "num_attention_heads": 2, "drop_path_rate": 0.0}
OWN, SHARED = {"use_relative_position_bias": True}, {"use_shared_relative_position_bias": True}
MODELS = {
    "t5": ("T5ForConditionalGeneration", TEXT),
    "mt5": ("MT5ForConditionalGeneration", TEXT),
    "umt5": ("UMT5ForConditionalGeneration", TEXT),
    "longt5": ("LongT5ForConditionalGeneration", TEXT | {"local_radius": 3}),
    "switch": (
        "SwitchTransformersForConditionalGeneration",
        TEXT | {"num_experts": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
    "pop2piano": ("Pop2PianoForConditionalGeneration", TEXT),
    "pix2struct": ("Pix2StructTextModel", TEXT | {"hidden_size": 16, "initializer_range": 0.2}),
    "udop": (
        "UdopForConditionalGeneration",
        TEXT
        | {
            "image_size": 16,
            "patch_size": 8,
            "relative_attention_num_buckets": 32,
            "relative_attention_max_distance": 20,
        },
    ),
    "swin": ("SwinModel", SWIN | {"depths": [2, 1], "num_heads": [3, 6]}),
    "beit": ("BeitModel", BEIT | OWN),
    "beit shared": ("BeitModel", BEIT | SHARED),
    "beit both resized": ("BeitModel", BEIT | OWN | SHARED | {"image_size": (8, 12)}),
}
HAS_HOOKS = hasattr(modeling_t5, "ALL_ATTENTION_FUNCTIONS")
needs_hooks = pytest.mark.skipif(not HAS_HOOKS, reason="these models keep their own attention")


def build(kind, device="cpu", **changes):
    name, sizes = MODELS[kind]
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**sizes | changes, attn_implementation="eager"))
    for name, parameter in model.named_parameters():
        if "relative" in name or "lambda" in name:
            torch.nn.init.normal_(parameter)
    return model.to(device).eval()


def inputs_of(kind, device="cpu", sources=14, targets=12):
    torch.manual_seed(1)
    tokens, answers = (torch.randint(3, 50, (2, length)) for length in (sources, targets))
    padding = (torch.arange(sources) < torch.tensor([[sources], [5]])).long()
    inputs = {"input_ids": tokens, "attention_mask": padding, "decoder_input_ids": answers}
    if kind == "swin":
        inputs = {"pixel_values": torch.randn(2, 3, 16, 20)}
    elif kind == "beit both resized":
        inputs = {"pixel_values": torch.randn(2, 3, 16, 12), "interpolate_pos_encoding": True}
        inputs["attention_mask"] = torch.arange(13) < torch.tensor([[13], [9]])
    elif kind.startswith("beit"):
        inputs = {"pixel_values": torch.randn(2, 3, 12, 12)}
    elif kind == "pix2struct":
        inputs = {"input_ids": answers, "encoder_hidden_states": torch.randn(2, sources, 16)}
        inputs["encoder_attention_mask"] = padding
    elif kind == "udop":
        inputs |= {"bbox": torch.rand(2, sources, 4), "pixel_values": torch.randn(2, 3, 16, 16)}
    if "input_ids" in inputs:
        inputs["use_cache"] = False
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}


def step(model, inputs):
    """The output, and every gradient by its name."""
    model.zero_grad()
    result = model(**inputs)
    out = result.logits if "logits" in result else result.last_hidden_state
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2))
    (out * weights.to(out)).sum().backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return found | {"output": out.detach()}


def assert_near(ours, theirs, tolerance=1e-4):
    # A key's bias has a true gradient of zero.
    floor = 1e-3 * max(x.norm() for x in theirs.values())
    for name, true in theirs.items():
        assert (ours[name] - true).norm() <= tolerance * (true.norm() + floor), name


class Shapes(LargestTensor):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if type(result) is torch.Tensor:
            self.seen.add(tuple(result.shape[-3:]))
        return result


@needs_hooks
@pytest.mark.parametrize("kind", MODELS)
def test_results_and_gradients_with_no_expanded_bias(kind, device):
    model, inputs = build(kind, device), inputs_of(kind, device)
    names, expected = list(model.state_dict()), step(model, inputs)
    assert fuse_position_bias(fuse_position_bias(model)) is model
    assert list(model.state_dict()) == names
    with kernel_calls() as calls:
        assert_near(step(model, inputs), expected)
    assert calls["backward"] >= 2
    with Shapes() as shapes:
        model(**inputs)
    # Heads, queries and keys.
    assert not shapes.seen & {(2, 12, 12), (2, 12, 14), (3, 16, 16), (2, 10, 10), (2, 13, 13)}
    assert_near(step(use(model, "eager"), inputs), expected, 0 if device == "cpu" else 1e-4)


@needs_hooks
@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_no_tensor_of_a_step_is_square(kind):
    model = fuse_position_bias(build(kind))
    with LargestTensor() as largest:
        step(model, inputs_of(kind, sources=300, targets=300))
    assert 0 < largest.elements < 300**2


@needs_hooks
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["t5", "umt5", "longt5", "swin", "beit"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(kind, reentrant):
    model, inputs = fuse_position_bias(build(kind)).train(), inputs_of(kind)
    expected = step(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(step(model, inputs), expected, 1e-5)


@needs_hooks
@pytest.mark.parametrize("kind", ["t5", "umt5"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(kind, cache):
    inputs = inputs_of(kind, targets=3) | {"use_cache": True}
    model = fuse_position_bias(build(kind))
    assert_generates_like_eager(model, inputs, 4, 5, cache_implementation=cache)


@needs_hooks
def test_several_tokens_after_a_cache():
    model, inputs = fuse_position_bias(build("t5")), inputs_of("t5")
    expected = model(**inputs).logits
    cache = transformers.EncoderDecoderCache(*(transformers.DynamicCache() for _ in range(2)))
    parts = [
        model(**inputs | {"decoder_input_ids": part, "use_cache": True, CACHE: cache}).logits
        for part in inputs["decoder_input_ids"].split([5, 1, 6], 1)
    ]
    torch.testing.assert_close(torch.cat(parts, 1), expected, rtol=1e-4, atol=1e-4)


@needs_hooks
@pytest.mark.parametrize("kind", ["t5", "beit both resized"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_bfloat16(kind, autocasts):
    model, inputs = build(kind), inputs_of(kind)
    expected = step(model, inputs)
    if not autocasts:
        model.bfloat16()
        inputs |= {name: x.bfloat16() for name, x in inputs.items() if name == "pixel_values"}
    fuse_position_bias(model)
    with torch.autocast("cpu", enabled=autocasts):
        assert_near(step(model, inputs), expected, 0.15)


@needs_hooks
@pytest.mark.parametrize("kind", ["t5", "beit both resized"])
def test_compiled(kind):
    depth = {"num_layers": 1, "num_decoder_layers": 1} if kind == "t5" else {"num_hidden_layers": 1}
    model, inputs = fuse_position_bias(build(kind, **depth)), inputs_of(kind)
    expected = step(model, inputs)
    torch.compiler.reset()
    model.compile(backend="eager", fullgraph=True)
    assert_near(step(model, inputs), expected)


@needs_hooks
def test_an_export_expands_the_bias():
    model, inputs = fuse_position_bias(build("beit", num_hidden_layers=1)), inputs_of("beit")
    program = torch.export.export(model, (), inputs)
    torch.testing.assert_close(program.module()(**inputs)[0], model(**inputs)[0])
    assert (2, 10, 10) in [getattr(x.meta.get("val"), "shape", None) for x in program.graph.nodes]


@needs_hooks
@pytest.mark.parametrize("kind", ["t5", "swin"])
def test_copies_have_their_own_tables_and_attention(kind, tmp_path):
    model, inputs = fuse_position_bias(build(kind)), inputs_of(kind)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    expected = step(model, inputs)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, attn_implementation="eager")
    assert_near(step(loaded, inputs), expected)
    model.set_attn_implementation("sdpa")
    assert_near(step(model, inputs), expected)
    for other in copies:
        assert_near(step(other, inputs), expected, 0)


def test_what_cannot_be_fused_raises():
    with pytest.raises(TypeError, match="expected a PreTrainedModel"):
        fuse_position_bias(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="LlamaForCausalLM has no position bias"):
        fuse_position_bias(tiny_model("llama"))

    class Custom(modeling_t5.T5Attention):
        def compute_bias(self, *args, **kwargs):
            return super().compute_bias(*args, **kwargs).flip(2)

    model = build("t5")
    model.decoder.block[0].layer[0].SelfAttention.__class__ = Custom
    message = "Custom has its own compute_bias" if HAS_HOOKS else "T5Attention of transformers"
    with pytest.raises(NotImplementedError, match=message):
        fuse_position_bias(model)
    assert model.config._attn_implementation == "eager"
