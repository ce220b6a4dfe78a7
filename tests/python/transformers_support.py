"""Compares a transformers model under trueattn with the same model under eager attention."""

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_outputs import CausalLMOutputWithPast

import trueattn.compat.transformers  # noqa: F401
from compat_support import kernel_calls

CACHE = "cache" if hasattr(CausalLMOutputWithPast, "cache") else "past_key_values"

# No size is a multiple of a vector's width, so PyTorch's kernels have tails.
_TINY = {"vocab_size": 61, "hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 10}
_TINY |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SLIDING = {"sliding_window": 9}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
_BY_FAMILY = {
    "mistral": _SLIDING,
    "gemma2": _SLIDING,
    "gemma3_text": _SLIDING,
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "gpt_oss": _SLIDING | _EXPERTS,
    "mixtral": _EXPERTS,
    "qwen2_moe": {"num_experts": 5, "moe_intermediate_size": 20}
    | {"shared_expert_intermediate_size": 20},
}


def tiny_model(kind, attention="eager", dtype=torch.float32, **options):
    """A causal language model whose norms have weights of their own."""
    config = transformers.AutoConfig.for_model(kind, **_TINY | _BY_FAMILY.get(kind, {}) | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation="eager", dtype=dtype
    )
    with torch.no_grad():
        for vector in (x for x in model.parameters() if x.ndim == 1):
            vector += torch.randn_like(vector) / 5
    return model.eval()


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.elements = max(self.elements, result.numel())
        return result


def assert_same_bits(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert ours.isfinite().all()
    assert torch.equal(*(x.detach().contiguous().view(torch.uint8) for x in (ours, theirs)))


def use(model, attention):
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = attention
    return model


def logits_and_gradients(model, inputs, real):
    """Both leave out the padding, where eager attention averages the values and we give zeros."""
    logits = model(**inputs).logits[real.bool()]
    loss = torch.nn.functional.cross_entropy(
        logits, torch.arange(len(logits)).to(logits.device) % 7
    )
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return logits.detach(), dict(zip(parameters, gradients, strict=True))


def assert_matches_eager(model, inputs, real, layers, tolerance):
    with kernel_calls() as calls:
        logits, gradients = logits_and_gradients(use(model, "trueattn"), inputs, real)
    assert calls == {"forward": layers, "backward": layers}
    true_logits, true_gradients = logits_and_gradients(use(model, "eager"), inputs, real)
    assert (logits - true_logits).norm() <= tolerance * true_logits.norm()
    # A key's bias has a true gradient of zero, so a tensor may also err by a bit of the whole.
    whole = torch.nn.utils.get_total_norm(true_gradients.values())
    for name, true in true_gradients.items():
        assert (gradients[name] - true).norm() <= tolerance * (true.norm() + 1e-3 * whole), name


def assert_generates_like_eager(model, inputs, calls_per_token, tokens, **options):
    options |= {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
    options |= {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    with kernel_calls() as calls:
        ours = use(model, "trueattn").generate(**inputs, **options, disable_compile=True)
    assert calls["forward"] >= calls_per_token * tokens
    theirs = use(model, "eager").generate(**inputs, **options, disable_compile=True)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-3)
