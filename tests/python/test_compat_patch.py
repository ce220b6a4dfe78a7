"""Unchanged code under `trueattn.torch.patch()`."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.utils.checkpoint import checkpoint

from compat_support import kernel_calls, normal, with_gradients
from trueattn.torch import patch


def assert_patched(call, leaves, layers, tolerance=1e-10):
    expected = with_gradients(call(), leaves)
    with patch(), kernel_calls() as calls:
        results = with_gradients(call(), leaves)
    assert calls == {"forward": layers, "backward": layers}
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)


@pytest.fixture
def transformer(device):
    torch.manual_seed(0)
    model = torch.nn.Transformer(16, 2, 2, 1, 32, dropout=0.0, batch_first=True)
    source, target = normal(2, 9, 16, device=device), normal(2, 6, 16, device=device)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)
    options = {
        "tgt_mask": model.generate_square_subsequent_mask(6, device, torch.float64),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    return model.to(device, torch.float64), lambda: model(source, target, **options)


def test_transformer_trains(transformer):
    model, call = transformer
    assert_patched(call, list(model.parameters()), layers=4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_transformer_leaves_its_fast_path(transformer, mode):
    model, call = transformer
    expected = call()
    model.eval()
    with patch(), mode(), kernel_calls() as calls:
        torch.testing.assert_close(call(), expected)
    assert calls == {"forward": 4}


def test_multihead_attention_with_a_trainable_mask():
    layer = torch.nn.MultiheadAttention(12, 3, add_bias_kv=True, kdim=5, vdim=7).double()
    inputs, mask = (normal(6, 2, 12), normal(8, 2, 5), normal(8, 2, 7)), normal(2 * 3, 6, 8)
    leaves = [*inputs, mask, *layer.parameters()]
    assert_patched(lambda: layer(*inputs, attn_mask=mask, need_weights=False)[0], leaves, 1)


@pytest.mark.parametrize("mask", [None, causal_lower_right(4, 7)], ids=["plain", "causal_bias"])
def test_a_function_imported_before_the_patch(mask):
    qkv = [normal(2, 3, length, 8) for length in (4, 7, 7)]
    assert_patched(lambda: imported_early(*qkv, mask, scale=0.2), qkv, 1)
    with patch(), torch.inference_mode(), kernel_calls() as calls:
        imported_early(*(x.clone() for x in qkv), mask)
    assert calls == {"forward": 1}


def test_checkpointing_recomputes_the_same_dropout():
    x = normal(2, 3, 9, 8)

    def layer(x):
        return imported_early(x, x, x, dropout_p=0.3)

    with patch():
        torch.manual_seed(0)
        expected = with_gradients(layer(x), [x])
        torch.manual_seed(0)
        results = with_gradients(checkpoint(layer, x, use_reentrant=False), [x])
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_compiled_code_follows_the_patch():
    x = normal(2, 3, 9, 8)
    compiled = torch.compile(
        lambda: torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True),
        backend="aot_eager",
        fullgraph=True,
    )
    assert_patched(compiled, [x], 1)


def test_everything_is_restored_after_nesting_and_errors():
    x = torch.ones(1, 2, 3, 4)
    with pytest.raises(KeyError), patch():
        with patch():
            pass
        with kernel_calls() as calls:
            imported_early(x, x, x)
        assert calls == {"forward": 1}
        raise KeyError
    assert torch.nn.functional.scaled_dot_product_attention is imported_early
    assert torch.backends.mha.get_fastpath_enabled()
    with kernel_calls() as calls:
        imported_early(x, x, x)
    assert not calls


def test_flux_at_length_4992(device):
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    ).to(device)
    text, image = 512, 4992 - 512
    inputs = {
        "hidden_states": torch.randn(1, image, 4),
        "encoder_hidden_states": torch.randn(1, text, 8),
        "pooled_projections": torch.randn(1, 8),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randint(64, (image, 3)).float(),
        "txt_ids": torch.zeros(text, 3),
    }
    inputs = {name: x.to(device) for name, x in inputs.items()}
    # Dividing keeps the gradients, which are sums over the tokens, near 1.
    assert_patched(lambda: model(**inputs).sample / 10, list(model.parameters()), 2, 1e-4)
