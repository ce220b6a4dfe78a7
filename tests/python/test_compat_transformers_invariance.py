"""After `make_row_invariant` a generated token has the bits that it has in training."""

import copy
import importlib.util
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard

import trueattn.torch.functional
from transformers_support import CACHE, assert_same_bits, tiny_model
from trueattn.compat._transformers.row_functions import ALWAYS_VECTORIZED
from trueattn.compat.transformers import make_row_invariant

_spec = importlib.util.spec_from_file_location(
    "same_bits", Path(__file__).parents[2] / "examples" / "same_bits.py"
)
example = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)

FAMILIES = ["llama", "qwen3", "mistral", "gemma2", "gemma3_text", "gpt2", "mixtral", "qwen2_moe"]


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, 61, (length,), generator=generator).tolist() for length in lengths]


def invariant(kind="llama", **options):
    return make_row_invariant(tiny_model(kind, **options))


def assert_generates_what_it_scores(model, texts, count=4, **options):
    tokens, logits = example.generate(model, texts, count, **options)
    scored = example.score(model.train(), texts, tokens)
    assert scored.requires_grad
    assert_same_bits(logits, scored)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_example_finds_no_difference(kind, dtype, device):
    model = invariant(kind, dtype=dtype).to(device)
    log_softmax = trueattn.torch.functional.log_softmax
    assert example.compare(model, prompts(1, 150, 37), 4, log_softmax) == (0, 0, 0.0)


def test_the_example_finds_the_stock_models_differences():
    chosen, whole, largest = example.compare(
        tiny_model("llama"), prompts(1, 150, 37), 4, torch.log_softmax
    )
    assert whole > chosen > 0
    assert 0 < largest < 1e-3


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("window", "lengths"), [(7, (2, 5, 20)), (300, (1021, 1300, 10))])
def test_caches_that_drop_keys_or_have_room_to_spare(cache, window, lengths, device):
    model = invariant("gemma2", sliding_window=window).to(device)
    assert_generates_what_it_scores(model, prompts(*lengths), 6, cache_implementation=cache)


def test_a_prompt_in_chunks():
    model = invariant("gemma2", sliding_window=40)
    cache = transformers.DynamicCache(config=model.config)
    tokens = torch.tensor(prompts(200, 200))
    chunks = [model(part, **{CACHE: cache}).logits for part in tokens.split(70, 1)]
    assert_same_bits(torch.cat(chunks, 1), model(tokens).logits)


def test_right_padding_that_a_sliding_cache_hides_is_still_refused():
    tokens = torch.tensor(prompts(30, 30))
    mask = torch.arange(30) < torch.tensor([[30], [12]])
    with pytest.raises(ValueError, match="padding between real tokens"):
        invariant("mistral").generate(tokens, attention_mask=mask.long(), max_new_tokens=2)


def test_without_reading_values_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("trueattn.compat._transformers.starts.is_free_to_read", lambda _: False)
    assert_generates_what_it_scores(invariant("mistral"), prompts(2, 150, 20))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_every_layout_has_the_bits_of_a_sequence_alone(kind):
    model, texts = invariant(kind), prompts(90, 3, 57, 150)
    alone = torch.cat([model(torch.tensor([text])).logits[0] for text in texts])
    tokens = torch.tensor([token for text in texts for token in text])
    positions = torch.cat([torch.arange(len(text)) for text in texts])

    for before in ((0, 0, 0, 0), (70, 157, 103, 10), (9, 80, 0, 5)):
        places = torch.arange(160) - torch.tensor(before)[:, None]
        real = (places >= 0) & (places < torch.tensor([len(text) for text in texts])[:, None])
        padded = torch.zeros(4, 160, dtype=torch.long).masked_scatter(real, tokens)
        logits = model(padded, attention_mask=real, position_ids=places.clamp(min=0)).logits
        assert_same_bits(logits[real], alone)

    starts = torch.tensor([0, 90, 93, 93, 150, 300], dtype=torch.int32)
    for rows in (1, 2):
        for how in ({"use_cache": False}, {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}):
            packed = model(tokens.view(rows, -1), position_ids=positions.view(rows, -1), **how)
            assert_same_bits(packed.logits.flatten(0, 1), alone)


def loss_and_gradients(model):
    tokens = torch.tensor(prompts(12, 12))
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    model.train().zero_grad()
    loss = model(tokens, attention_mask=mask, labels=tokens.where(mask, -100), use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_model_keeps_its_formulas(kind):
    has_experts = kind in ("mixtral", "qwen2_moe")
    stock = tiny_model(kind, output_router_logits=has_experts)
    ours = make_row_invariant(copy.deepcopy(stock))
    expected = loss_and_gradients(stock)
    torch.testing.assert_close(loss_and_gradients(ours), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_bits(reentrant):
    model = invariant("mixtral")
    expected = loss_and_gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(loss_and_gradients(model), expected, rtol=0, atol=0)


def test_fsdp(tmp_path):
    model, store = invariant(), torch.distributed.FileStore(str(tmp_path / "store"), 1)
    expected = loss_and_gradients(model)["loss"]
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        assert torch.equal(loss_and_gradients(model)["loss"], expected)
    finally:
        torch.distributed.destroy_process_group()


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_generates_what_it_scores(invariant(), prompts(3, 40))


def test_saving_and_copying(tmp_path):
    stock, tokens = tiny_model("gpt2"), torch.tensor(prompts(9))
    model = make_row_invariant(invariant("gpt2"))
    expected = model(tokens).logits
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert model.lm_head.weight is model.transformer.wte.weight

    model.save_pretrained(tmp_path)
    loaded = make_row_invariant(type(model).from_pretrained(tmp_path))
    others = [loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    torch.nn.init.zeros_(model.lm_head.weight)
    for other in others:
        assert_same_bits(other(tokens).logits, expected)


def test_a_compiler_leaves_the_model_alone():
    model, tokens, graphs = invariant(), torch.tensor(prompts(9)), []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same_bits(compiled(tokens).logits, model(tokens).logits)
    assert graphs == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_mode_ends_with_the_call(error):
    def interrupt(*_):
        raise error

    model = invariant()
    model.model.norm.register_forward_hook(interrupt)
    with pytest.raises(error):
        model(torch.tensor(prompts(3)))
    assert torch.ones(2).cumprod(0).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ALWAYS_VECTORIZED)
def test_the_functions_left_to_pytorch_have_no_scalar_tail(name, dtype, device):
    function, x = getattr(torch, name), (torch.rand(512, device=device) * 9).to(dtype)
    assert_same_bits(torch.cat([function(part) for part in x.split(3)]), function(x))


TOKENS = torch.arange(3, 9)[None]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"attention_mask": [[1, 1, 0, 0, 1, 1]]}, ValueError, "padding between real tokens"),
        ({"attention_mask": [[0, 0, 1, 1, 1, 1]]}, ValueError, "count the padding"),
        ({"cu_seq_lens_q": [0, 2, 6], "cu_seq_lens_k": [0, 2, 6]}, ValueError, "count the padding"),
        ({"position_ids": [[0, 1, 0, 1, 2, 3]]}, ValueError, "use_cache=False"),
        ({"attention_mask": [[[[True] * 6] * 6]]}, NotImplementedError, "4-D attention_mask"),
    ],
)
def test_inputs_that_would_move_bits_raise(inputs, error, message):
    with pytest.raises(error, match=message):
        invariant()(TOKENS, **{name: torch.tensor(x) for name, x in inputs.items()})


def test_models_that_would_move_bits_raise():
    with pytest.raises(TypeError, match="expected a PreTrainedModel"):
        make_row_invariant(torch.nn.Linear(2, 2))
    with pytest.raises(NotImplementedError, match="attention interface"):
        invariant("bloom")
    with pytest.raises(NotImplementedError, match="rope_type dynamic"):
        invariant(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(NotImplementedError, match="calls mish"):
        invariant(hidden_act="mish")(TOKENS)
    for attention, call in (("eager", "matmul"), ("sdpa", "scaled_dot_product_attention")):
        model = invariant()
        model.set_attn_implementation(attention)
        with pytest.raises(NotImplementedError, match=f"calls {call}"):
            model(TOKENS)


class Step(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def in_the_mode(function):
    model = tiny_model("llama")
    model.step = Step(function)
    return make_row_invariant(model).step


STEPS = {
    "sum": lambda x: x.view(-1, 5, 7).sum((1, 2), keepdim=True),
    "mean": lambda x: torch.mean(x.view(-1, 5, 7), dim=1),
    "numpy's names": lambda x: x.softmax(axis=1).topk(2, axis=1)[0] + x.sum(axis=1, keepdims=True),
    "pow": lambda x: (x * x + 1) ** -0.5 + torch.pow(x, 3.0),
    "softplus": lambda x: torch.nn.functional.softplus(x * 9, 2.0),
    "softmax": lambda x: x.view(-1, 5, 7).softmax(1) + x.view(-1, 5, 7).log_softmax(-1),
    "activations": lambda x: x.sigmoid() + x.tanh() + torch.nn.functional.gelu(x),
    "topk": lambda x: x.topk(4, largest=False).values,
    "matmul": lambda x: x @ torch.arange(70.0).view(35, 2).sin(),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_replaced_function_keeps_its_meaning_and_its_rows_apart(name):
    step, x = in_the_mode(STEPS[name]), torch.randn(33, 35)
    torch.testing.assert_close(step(x), STEPS[name](x))
    assert_same_bits(torch.cat([step(row) for row in x.split(1)]), step(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add(x, alpha=0.3),
        lambda x: x**0.3,
        lambda x: x.cumsum(1),
        lambda x: x.index_add(0, torch.tensor([0, 0]), x),
        lambda x: torch.view_as_complex(x) * torch.view_as_complex(x),
    ],
)
def test_other_forms_of_those_functions_raise(function):
    with pytest.raises(NotImplementedError, match="may depend on the other rows"):
        in_the_mode(function)(torch.randn(2, 2))


@pytest.mark.parametrize("option", ["attn_pdrop", "resid_pdrop"])
def test_dropout_warns_and_keeps_its_mask(option):
    models = [tiny_model("gpt2", "trueattn", **{option: 0.5}), invariant("gpt2", **{option: 0.5})]
    torch.manual_seed(1)
    expected = models[0].train()(TOKENS).logits
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="Dropout is on"):
        torch.testing.assert_close(models[1].train()(TOKENS).logits, expected)
