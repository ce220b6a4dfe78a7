"""Unchanged code under `trueattn.torch.patch()`."""

import concurrent.futures
import contextlib
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.utils.checkpoint import checkpoint

from compat_support import kernel_calls, normal, with_gradients
from trueattn.torch import functional, patch, scaled_dot_product_attention
from trueattn.torch._patch import support

# A block that warns when it should not fails its test.
pytestmark = pytest.mark.filterwarnings("error:trueattn")


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


@contextlib.contextmanager
def one_warning(words):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    (warning,) = [warning for warning in seen if "trueattn" in str(warning.message)]
    assert words in str(warning.message)
    assert warning.filename == __file__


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


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_follows_the_patch_and_compiles_once_for_each_state(backend):
    if backend == "inductor" and torch.__version__ < "2.11":
        pytest.skip("PyTorch 2.10 cannot compile its own function's backward pass in float64")
    x = normal(2, 3, 9, 8)
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(
        lambda: imported_early(x, x, x, is_causal=True), backend=counter, fullgraph=True
    )
    for _ in range(2):
        assert_patched(compiled, [x], 1)
        with kernel_calls() as calls:
            compiled()
        assert not calls
    assert counter.frame_count == 2


def test_other_threads_are_patched_also_in_the_caches_on_disk():
    x = torch.ones(1, 2, 3, 4)
    compiled = torch.compile(lambda: imported_early(x, x, x))
    with patch(), kernel_calls() as calls, concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: imported_early(x, x, x) + compiled()).result()
    assert calls == {"forward": 2}
    torch.compiler.reset()
    with kernel_calls() as calls:
        compiled()
    assert not calls


def test_the_compiler_leaves_the_patch_alone_in_code_that_it_skips():
    x, counter = torch.ones(1, 2, 3, 4), CompileCounterWithBackend("eager")
    skipped = torch.compiler.disable(lambda x: imported_early(x, x, x), recursive=False)
    with patch(), kernel_calls() as calls:
        torch.compile(lambda x: skipped(x), backend=counter)(x)
    assert (calls, counter.frame_count) == ({"forward": 1}, 0)


def test_blocks_may_begin_and_end_while_another_thread_calls():
    x = torch.ones(1, 2, 3, 4)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        job = pool.submit(lambda: all(attend(x).allclose(x) for _ in range(2000)))
        while not job.done():
            with patch():
                attend(x)
    assert job.result()


def test_compiled_inference():
    x = torch.randn(1, 2, 3, 4)
    compiled = torch.compile(lambda x: imported_early(x, x, x), backend="aot_eager", fullgraph=True)
    with patch(), torch.inference_mode(), kernel_calls() as calls:
        compiled(x.clone())
    assert calls == {"forward": 1}


def test_per_sample_gradients():
    x = normal(5, 2, 3, 9, 8)
    run = torch.vmap(torch.func.grad(lambda x: imported_early(x, x, x).square().sum()))
    with sdpa_kernel(SDPBackend.MATH):
        expected = run(x)
    with patch(strict=True), kernel_calls() as calls:
        torch.testing.assert_close(run(x), expected)
    assert calls == {"forward": 1, "backward": 1}


class SelfAttention(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_in_the_block_holds_our_operator(strict):
    x = torch.randn(1, 2, 3, 4)
    with patch():
        program = torch.export.export(SelfAttention(), (x,), strict=strict)
    with kernel_calls() as calls:
        torch.testing.assert_close(program.module()(x), SelfAttention()(x))
    assert calls == {"forward": 1}
    assert "trueattn" not in str(torch.export.export(SelfAttention(), (x,)).graph)


def test_autocast_leaves_a_float32_mask_alone(device):
    x, mask = torch.randn(1, 2, 5, 8, device=device), 100 + torch.randn(5, 5, device=device)
    with patch(), torch.autocast(device, torch.bfloat16):
        out = imported_early(x, x, x, mask)
    assert torch.equal(out, scaled_dot_product_attention(*[x.bfloat16()] * 3, mask))


def attend(x, **options):
    return imported_early(x, x, x, **options)


def strided_nested():
    rows = [torch.linspace(-1, 1, length * 16).view(length, 2, 8) for length in (3, 5)]
    x = torch.nested.nested_tensor(rows).transpose(1, 2)
    return attend(x.contiguous()).unbind()


def thrice(x):
    def of_gradient(function):
        return lambda x: torch.func.grad(function)(x).square().sum()

    return torch.func.grad(of_gradient(of_gradient(lambda x: attend(x).sin().sum())))(x)


BEYOND_US = {
    "nested": (lambda x: strided_nested(), "query is a nested tensor"),
    "wide": (lambda x: attend(x[..., :1].expand(1, 2, 3, 8193)), "head size 8193"),
    "scale": (lambda x: attend(x, scale=float("inf")).isnan(), "scale is inf"),
    "thrice": (thrice, "third derivative"),
    "five_batch_axes": (lambda x: torch.vmap(attend)(x[(None,) * 4]), "5 batch axes"),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:`torch.jit.script`")
@pytest.mark.parametrize("case", BEYOND_US)
def test_what_we_cannot_serve_goes_to_pytorch_or_raises(case):
    run, reason = BEYOND_US[case]
    x = torch.randn(1, 2, 3, 4, dtype=torch.float64)
    with sdpa_kernel(SDPBackend.MATH):
        expected = run(x.clone())
        with one_warning(reason), patch():
            results = [run(x.clone()) for _ in range(2)]
        with pytest.raises(NotImplementedError, match=reason), patch(strict=True):
            run(x.clone())
    torch.testing.assert_close(results, [expected] * 2)


def through_vjps_function(transform, x):
    out, pull_back = torch.func.vjp(attend, x)
    return transform(lambda d_out: pull_back(d_out)[0], out)


def autograd_inside_func(x):
    def penalty(x):
        return torch.autograd.grad(attend(x).sin().sum(), x, create_graph=True)[0].square().sum()

    return torch.func.grad(penalty)(x)


def dual_cotangent(x, create_graph):
    out = attend(x.requires_grad_())
    with forward_ad.dual_level():
        d_out = forward_ad.make_dual(x.detach(), x.detach())
        (d_x,) = torch.autograd.grad(out, x, d_out, create_graph=create_graph)
        return forward_ad.unpack_dual(d_x).tangent


def backward_after_func(x):
    torch.func.grad(lambda x: attend(x).sin().sum())(x.requires_grad_()).sum().backward()
    return x.grad


FOUND_LATE = {
    "autograd_inside_func": autograd_inside_func,
    "backward_after_func": backward_after_func,
    "vjp_of_vjp": lambda x: through_vjps_function(lambda f, y: torch.func.vjp(f, y)[1](y), x),
    "jvp_of_vjp": lambda x: through_vjps_function(lambda f, y: torch.func.jvp(f, (y,), (y,)), x),
    "dual_cotangent": lambda x: dual_cotangent(x, False),
    "forward_over_reverse": lambda x: dual_cotangent(x, True),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("case", FOUND_LATE)
def test_a_derivative_that_shows_only_after_the_forward_pass(case):
    x = torch.randn(1, 2, 3, 4, dtype=torch.float64)
    with patch(strict=True):
        ours = FOUND_LATE[case](x.clone())
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(ours, FOUND_LATE[case](x.clone()))
    assert ours is not None


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_inputs_of_a_layer_are_explained():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)])
    with torch.no_grad():
        with pytest.raises(NotImplementedError, match="outside the block"), patch():
            layer(x)
        assert layer(x).is_nested


def test_one_reason_warns_once_whatever_its_values():
    with one_warning("head size 8200"), patch():
        for size in (8200, 8300):
            attend(torch.ones(1, 1, 2, size))
        imported_early(*[torch.ones(1, 1, 2, size) for size in (4, 4, 8400)])


def test_a_mask_from_inference_mode_serves_training():
    x = normal(1, 2, 3, 4)
    with torch.inference_mode():
        mask = torch.ones(3, 3, dtype=torch.bool).tril()
    assert_patched(lambda: attend(x, attn_mask=mask), [x], 1)


@pytest.mark.parametrize("function", [imported_early, scaled_dot_product_attention])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_compiled_size_may_depend_on_data(function, axis):
    def run(x, keep):
        x = x.index_select(axis, keep.nonzero()[:, 0])
        return function(x, x, x)

    x, compiled = torch.randn(3, 3, 3, 4), torch.compile(run, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), patch(strict=True):
        for keep in torch.tensor([[1, 0, 1], [0, 1, 0]]):
            torch.testing.assert_close(compiled(x, keep), run(x, keep))


def test_second_derivatives_keep_the_dropout_mask():
    def run(q, k, v):
        torch.manual_seed(0)
        return imported_early(q, k, v, dropout_p=0.4, is_causal=True, enable_gqa=True)

    with patch(strict=True):
        assert torch.autograd.gradgradcheck(run, [normal(1, h, 3, 2) for h in (2, 1, 1)])


def test_the_head_size_at_which_pytorch_takes_over_is_the_cores_limit():
    x = torch.ones(1, 1, 2, support.MAX_HEAD_SIZE + 1)
    with patch(strict=True):
        attend(x[..., 1:])
    with pytest.raises(ValueError, match="head size"):
        scaled_dot_product_attention(x, x, x)


def test_compiled_code_that_fell_back_is_not_reused_under_strict():
    x = torch.randn(1, 1, 2, 8193)
    compiled = torch.compile(attend, backend="aot_eager")
    with one_warning("head size 8193"), patch():
        torch.testing.assert_close(compiled(x), x)
    with pytest.raises(RuntimeError, match="head size 8193"), patch(strict=True):
        compiled(x)


def test_the_innermost_block_says_whether_to_be_strict():
    x = torch.ones(1, 1, 2, 8193)
    with patch(strict=True):
        with one_warning("head size"), patch():
            attend(x)
        with pytest.raises(NotImplementedError):
            attend(x)


def test_a_block_without_a_call_warns_once():
    x = torch.ones(3, 1, 4)
    with one_warning("served no call"), patch(), patch():
        torch.nn.MultiheadAttention(4, 2)(x, x, x)
        functional.relu(x)
    with patch():
        attend(x.to("meta"))


def test_everything_is_restored_after_nesting_and_errors():
    x = torch.ones(1, 2, 3, 4)
    with pytest.raises(KeyError), patch():
        with patch():
            imported_early(x, x, x)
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
