"""PyTorch's tensors on a TPU: torchax's for real, with JAX on the CPU, and torch-tpu's bridge."""

import inspect
import types

import jax
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import jax_steps
import problems
import reference
import trueattn.jax
from function_cases import as_functions
from trueattn.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from trueattn.compat.torch_xla import flash_attention
from trueattn.jax import use_backend
from trueattn.torch import _private, attention, functional, scaled_dot_product_attention


@pytest.fixture
def torchax():
    module = pytest.importorskip("torchax")
    with module.default_env(), use_backend("pallas"):
        yield module


def on_tpu(torchax, x):
    is_array = isinstance(x, np.ndarray)
    return torchax.interop.torch_view(jax.numpy.asarray(x)) if is_array else x


def leaves_of(torchax, arguments):
    tensors = {name: on_tpu(torchax, x) for name, x in arguments.items()}
    return tensors, {x: tensors[x].requires_grad_() for x in reference.TRAINABLE if x in tensors}


def fetch(tensor):
    return np.asarray(tensor.jax())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_option(torchax, dtype):
    arguments = problems.problem(jax_steps.EVERY_OPTION, dtype=dtype, kv_len=37)
    tensors, leaves = leaves_of(torchax, arguments)
    out, lse = attention(**tensors, return_lse=True)
    torch.autograd.backward(
        (out, lse), [on_tpu(torchax, x) for x in problems.cotangents(arguments)]
    )
    results = {"out": out, "lse": lse} | {name: leaf.grad for name, leaf in leaves.items()}
    jax_steps.assert_right({name: fetch(x) for name, x in results.items()}, arguments)


def test_functions_and_their_tables(torchax):
    arguments = problems.problem(("bias", "mask", "dropout"), kv_len=37)
    tensors, leaves = leaves_of(torchax, arguments)
    with use_backend("xla"):
        out = as_functions(attention)(**tensors)
        out.sum().backward()
    expected = reference.Attention(**arguments)
    d_bias = expected.gradients(np.ones(out.shape), None)["bias"]
    np.testing.assert_allclose(fetch(out), expected.out, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(fetch(leaves["bias"].grad), d_bias, rtol=1e-4, atol=1e-5)


def test_under_the_transformations_of_jax(torchax):
    def through_torch(**arguments):
        return torchax.interop.call_torch(attention, **arguments)

    arguments = problems.problem(["bias", "causal", "dropout"], kv_len=30)
    results, program = jax_steps.run(through_torch, arguments)
    jax_steps.assert_right(results, arguments)
    assert 'custom_call_target="trueattn' not in program


def test_numbers_keep_all_their_bits(torchax):
    arguments = problems.problem() | {"dropout": 0.5, "kv_lengths": 2**32 + 1}
    tensors = {name: on_tpu(torchax, x) for name, x in arguments.items()}
    expected = reference.Attention(**arguments, seed=2**40 + 3).out
    for seed in (2**40 + 3, torch.tensor(2**40 + 3)):
        np.testing.assert_allclose(fetch(attention(**tensors, seed=seed)), expected, atol=1e-5)
    tensors["kv_lengths"] = torch.tensor(2**32 + 1)
    np.testing.assert_allclose(fetch(attention(**tensors, seed=seed)), expected, atol=1e-5)


def test_the_generator_seeds_dropout(torchax):
    q = on_tpu(torchax, problems.problem()["q"])

    def draw(seed):
        torch.manual_seed(seed)
        return [fetch(attention(q, q, q, dropout=0.5)).tobytes() for _ in range(2)]

    assert draw(1) == draw(1)
    assert len({*draw(1), *draw(2)}) == 4


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights(torchax, is_reentrant):
    q, v = (on_tpu(torchax, problems.problem()["q"]) for _ in range(2))
    v.requires_grad_()
    out = checkpoint(lambda v: attention(q, q, v, dropout=0.5), v, use_reentrant=is_reentrant)
    out.backward(torch.ones_like(out))
    # The output is linear in v.
    assert (fetch(v.grad) * fetch(v)).sum() == pytest.approx(fetch(out).sum(), abs=1e-3)


def test_dropout_under_jit_needs_a_traced_key(torchax):
    def attend(q):
        return torchax.interop.call_torch(lambda q: attention(q, q, q, dropout=0.5), q)

    @jax.jit
    def with_key(q, key):
        with torchax.default_env().override_property(prng=key):
            return attend(q)

    q = jax.numpy.asarray(problems.problem()["q"])
    outs = [np.asarray(with_key(q, jax.random.PRNGKey(seed))).tobytes() for seed in (1, 1, 2)]
    assert outs[0] == outs[1] != outs[2]
    with pytest.raises(ValueError, match="seed is missing, with dropout in a call that JAX traces"):
        jax.jit(attend)(q)


def test_packed_sequences(torchax):
    q = torch.from_numpy(problems.problem()["q"][0])

    def attend(starts):
        x, starts = q.to("jax"), torch.tensor(starts, dtype=torch.int32).to("jax")
        return flash_attn_varlen_func(x, x, x, starts, starts, 19, 19, causal=True)

    ids = np.int32(np.arange(19) >= 3)
    expected = reference.Attention(
        *[q.numpy()] * 3, causal=True, q_segment_ids=ids, kv_segment_ids=ids
    ).out
    np.testing.assert_allclose(fetch(attend([0, 3, 19])), expected, atol=1e-5)
    with pytest.raises(ValueError, match="cu_seqlens_q is impossible"):
        attend([0, 7, 3])


def test_a_packed_call_drops_what_it_does_on_the_cpu(torchax):
    q = problems.problem()["q"][0]
    starts = np.int32([0, 3, 19])
    torch.manual_seed(0)
    seed = _private.draw_seed_on_host()
    torch.manual_seed(0)
    x, given = on_tpu(torchax, q), on_tpu(torchax, starts)
    out = flash_attn_varlen_func(x, x, x, given, given, 19, 19, 0.5)
    ids = dict.fromkeys(("q_segment_ids", "kv_segment_ids"), np.int32(np.arange(19) >= 3))
    expected = reference.Attention(q, q, q, dropout=0.5, seed=seed, **ids).out
    np.testing.assert_allclose(fetch(out), expected, atol=1e-5)


@pytest.mark.parametrize("names", [["cache_batch_idx", "cache_leftpad"], ["block_table"], []])
def test_a_cache_is_written_and_read_as_on_the_cpu(torchax, names):
    generator = np.random.default_rng(0)
    shapes = dict.fromkeys("qkv", (2, 2, 2, 8)) | dict.fromkeys(
        ("rotary_cos", "rotary_sin"), (9, 2)
    )
    shapes |= dict.fromkeys(("k_cache", "v_cache"), (3, 6, 2, 8))
    arrays = {name: generator.standard_normal(x, np.float32) for name, x in shapes.items()}
    indices = {"cache_batch_idx": [2, 0], "cache_leftpad": [1, 3], "block_table": [[2], [1]]}
    arrays |= {name: np.int32(indices[name]) for name in names}
    arrays["cache_seqlens"] = np.int32([2, 4])
    there = {name: on_tpu(torchax, x.copy()) for name, x in arrays.items()}
    here = {name: torch.from_numpy(x) for name, x in arrays.items()}
    outs = [flash_attn_with_kvcache(**tensors, causal=True) for tensors in (there, here)]
    for got, expected in (outs, (there["k_cache"], here["k_cache"])):
        np.testing.assert_allclose(fetch(got), expected.numpy(), atol=1e-5)


def test_autocast(torchax):
    q = on_tpu(torchax, problems.problem()["q"])
    with torchax.amp.autocast("jax", torch.bfloat16):
        assert attention(q, q, q).dtype == torch.bfloat16


@pytest.mark.parametrize("twin", ["torch_xla", "sdpa"])
def test_the_twins_train_as_on_the_cpu(torchax, twin):
    def train(device):
        generator = np.random.default_rng(0)
        shapes = [(2, 3, 21, 8)] * 3 + [(3, 21, 21)]
        arrays = [torch.from_numpy(generator.standard_normal(x, np.float32)) for x in shapes]
        q, k, v, bias = leaves = [x.to(device).requires_grad_() for x in arrays]
        ids = (torch.arange(21) // 6 / 2).expand(2, 21).contiguous().to(device)
        if twin == "sdpa":
            out = scaled_dot_product_attention(q, k, v, bias)
        else:
            out = flash_attention(q, k, v, True, ids, ids, 0.3, ab=bias)
        (out * out).sum().backward()
        return [out, *[leaf.grad for leaf in leaves]]

    for got, expected in zip(train("jax"), train("cpu"), strict=True):
        np.testing.assert_allclose(fetch(got), expected.detach().numpy(), atol=2e-5, rtol=2e-5)


def test_what_cannot_be_done_raises(torchax):
    tensors, leaves = leaves_of(torchax, problems.problem(["alibi_slopes"]))
    with pytest.raises(ValueError, match="bias is on cpu; expected q's jax"):
        attention(**tensors, bias=torch.zeros(19, 19))
    with pytest.raises(ValueError, match=r"bias has shape \(3, 3\)"):
        attention(**tensors, bias=torch.zeros(3, 3, device="jax"))
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(attention(**tensors).sum(), leaves["q"], create_graph=True)
    with pytest.raises(ValueError, match="q_offset is a tensor of 4294967296"):
        attention(**tensors, q_offset=torch.tensor(2**32))
    with pytest.raises(NotImplementedError, match=r"under torch\.func"):
        torch.func.vmap(lambda x: attention(x, x, x))(tensors["q"].detach())
    with pytest.raises(NotImplementedError, match="input is on a TPU"):
        functional.softmax(tensors["q"], -1)


def test_slopes_and_scale_train(torchax):
    arguments = problems.problem(["alibi_slopes"])
    tensors, _ = leaves_of(torchax, arguments)
    slopes = tensors["alibi_slopes"].requires_grad_()
    scale = on_tpu(torchax, np.array(0.3, np.float32)).requires_grad_()
    attention(**tensors, scale=scale).square().sum().backward()

    def loss(slopes, scale):
        out = trueattn.jax.attention(**arguments | {"alibi_slopes": slopes}, scale=scale)
        return (out**2).sum()

    expected = jax.grad(loss, (0, 1))(arguments["alibi_slopes"], 0.3)
    for leaf, gradient in zip((slopes, scale), expected, strict=True):
        np.testing.assert_allclose(leaf.grad.jax(), gradient, rtol=1e-4)


def test_the_bridge_to_torch_tpu(monkeypatch):
    """torch-tpu needs a TPU. This stand-in exports as it does, but runs the function on the CPU."""
    from torch_support import to_torch
    from trueattn.torch import _attention
    from trueattn.torch._tpu import bridges

    programs = []

    def jax_op(name, function):
        assert name.count("::") == 1
        hints = inspect.get_annotations(function, eval_str=True)
        assert list(hints.values()) == [list[jax.Array], str, list[jax.Array]]

        def operator(tensors, request):
            arrays = [x.detach().numpy() for x in tensors]
            jitted = jax.jit(function, static_argnums=1)
            exported = jax.export.export(jitted, platforms=["tpu"])(arrays, request)
            assert [x.dtype for x in exported.in_avals] == [x.dtype for x in arrays]
            programs.append(exported.mlir_module())
            return [torch.from_numpy(np.array(x)) for x in jitted(arrays, request)]

        return operator

    pallas = types.SimpleNamespace(jax_op=jax_op)
    monkeypatch.setattr(torch, "tpu", types.SimpleNamespace(pallas=pallas), raising=False)
    monkeypatch.setattr(bridges, "_operator", bridges._operator.__wrapped__)
    monkeypatch.setattr(_attention, "is_on_tpu", lambda _: True)

    arguments = problems.problem(jax_steps.EVERY_OPTION, kv_len=37)
    arguments["kv_lengths"] = arguments["kv_lengths"].astype(np.int64)
    tensors = to_torch(arguments)
    leaves = {name: tensors[name].requires_grad_() for name in reference.TRAINABLE}
    out, lse = attention(**tensors, return_lse=True)
    torch.autograd.backward((out, lse), [*map(torch.from_numpy, problems.cotangents(arguments))])
    results = {"out": out, "lse": lse} | {name: leaf.grad for name, leaf in leaves.items()}
    jax_steps.assert_right({name: x.detach().numpy() for name, x in results.items()}, arguments)
    assert ["tpu_custom_call" in program for program in programs] == [True, True]
