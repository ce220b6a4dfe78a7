"""trueattn.jax.attention under JAX's transformations."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_steps
import problems
from trueattn.jax import attention


@pytest.fixture(autouse=True)
def on_device(device):
    with jax.default_device(jax.devices(device)[0]):
        yield


def assert_close(actual, expected):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.shape == y.shape
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4, equal_nan=False)


def stack(trees):
    return jax.tree.map(lambda *items: np.stack(items), *trees)


def variants(mapped, count=3):
    """Shared arrays, `count` dicts of those named in `mapped`, and the options."""
    names = [name for name in jax_steps.EVERY_OPTION if "lengths" not in name]
    drawn = [problems.problem(names, seed=seed) for seed in range(count)]
    for index, arguments in enumerate(drawn):
        arguments["seed"] = np.array([index, 9], np.uint32)
        arguments["dropout_origin"] = np.arange(4, dtype=np.int32) * index
        arguments["kv_lengths"] = np.array([19, 12 + index], np.int32)
    shared, options = jax_steps.separate(drawn[0])
    return shared, [{name: arguments[name] for name in mapped} for arguments in drawn], options


MAPPED = [
    ("q",),
    ("k", "v"),
    ("q", "k", "v", "mask", "kv_lengths", "q_offset"),
    ("bias",),
    ("sinks", "alibi_slopes"),
    ("q_segment_ids", "kv_segment_ids"),
    ("seed",),
    ("dropout_origin",),
]


@pytest.mark.parametrize("mapped", MAPPED, ids="+".join)
def test_vmap_and_grad_in_either_order_equal_a_loop(mapped):
    shared, own, options = variants(mapped)
    cotangents = jax_steps.cotangents(shared)
    step = jax.jit(jax_steps.step_of(attention, options))
    looped = stack([step(shared | arrays, cotangents) for arrays in own])
    last = {name: np.moveaxis(array, 0, -1) for name, array in stack(own).items()}
    assert_close(jax.vmap(lambda arrays: step(shared | arrays, cotangents), -1)(last), looped)

    def mapped_attention(**arguments):
        inner = {name: arguments.pop(name) for name in mapped}
        return jax.vmap(lambda arrays: attention(**arguments | arrays))(inner)

    outside = jax_steps.step_of(mapped_attention, options)
    summed = {x: y if x in (*mapped, "out", "lse") else y.sum(0) for x, y in looped.items()}
    assert_close(jax.jit(outside)(shared | stack(own), stack([cotangents] * 3)), summed)


def loss(q, bias, **options):
    return (attention(q, q, q, bias=bias, dropout=0.25, seed=5, **options) ** 2).sum()


def small():
    arguments = problems.problem(["bias"], q_len=9, kv_len=9)
    return arguments["q"], arguments["bias"]


def test_grad_between_two_vmaps():
    q, bias = small()
    qs = np.stack([q * factor for factor in np.linspace(0.5, 1, 6, dtype=np.float32)])
    qs = qs.reshape(2, 3, *q.shape)
    inner = jax.grad(lambda bias, qs: jax.vmap(loss, (0, None))(qs, bias).sum())
    expected = np.stack([sum(jax.grad(loss, 1)(q, bias) for q in row) for row in qs])
    assert_close(jax.vmap(inner, (None, 0))(bias, qs), expected)


def test_jacrev_maps_only_the_cotangent():
    q, bias = small()

    def corner(bias):
        return attention(q, q, q, bias=bias)[0, 0, 0, :3]

    rows = [jax.grad(lambda bias, at=at: corner(bias)[at])(bias) for at in range(3)]
    assert_close(jax.jacrev(corner)(bias), np.stack(rows))


def test_transpose_of_a_mapped_linearisation():
    q, bias = small()
    _, linear = jax.linearize(lambda bias: loss(q, bias), bias)
    (pulled,) = jax.linear_transpose(jax.vmap(linear), np.stack([bias] * 2))(np.float32([1, 2]))
    gradient = jax.grad(loss, 1)(q, bias)
    assert_close(pulled, np.stack([gradient, 2 * gradient]))


def test_too_many_mapped_axes():
    q = jnp.zeros((1, 1, 1, 1, 1, 2, 1, 4))
    with pytest.raises(ValueError, match="5 batch axes"):
        jax.vmap(lambda q: attention(q, q, q))(q)


@pytest.mark.parametrize("remat", [False, True])
def test_scan_over_layers(remat):
    q, bias = small()
    keys = jax.random.split(jax.random.key(0), 3)

    def layer(x, key, bias):
        return attention(x, x, x, bias=bias, causal=True, dropout=0.25, seed=key)

    def unrolled(x, bias):
        for index in range(len(keys)):
            x = layer(x, keys[index], bias)
        return x.sum()

    def scanned(x, bias):
        body = jax.checkpoint(layer) if remat else layer
        return jax.lax.scan(lambda x, key: (body(x, key, bias), None), x, keys)[0].sum()

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(q, bias) for f in (scanned, unrolled)))


def test_eager_jit_and_disabled_jit_give_the_same_bits():
    gradient = jax.grad(loss, (0, 1))
    with jax.disable_jit():
        op_by_op = gradient(*small())
    for other in (gradient(*small()), jax.jit(gradient)(*small())):
        jax_steps.assert_same_bits(other, op_by_op, (0, 1))


def test_gradient_of_the_lse_alone():
    arguments = problems.problem(["sinks"])
    d_out, d_lse = problems.cotangents(arguments)

    def weighted(trainable):
        return (attention(**trainable, return_lse=True)[1] * d_lse).sum()

    results = jax.device_get(jax.grad(weighted)(arguments))
    problems.assert_matches_reference(results, arguments, 0 * d_out, d_lse)


def buffers(function, *arguments):
    """The names of the buffers of all custom calls."""
    text = jax.jit(function).lower(*arguments).as_text()
    return set(" ".join(re.findall(r'names = "(.*?)"', text)).split())


@pytest.mark.native
def test_only_what_is_asked_for_is_computed():
    q, bias = small()
    assert not {"row_stats", "lse"} & buffers(loss, q, bias)
    assert "d_bias" not in buffers(jax.grad(loss, 0), q, bias)
    assert "d_bias" not in buffers(lambda *x: jax.grad(loss, (0, 1))(*x)[0], q, bias)
    assert {"d_q", "d_k", "d_v", "d_bias"} & buffers(jax.grad(loss, 1), q, bias) == {"d_bias"}


@pytest.mark.native
def test_a_shared_bias_is_never_expanded():
    q = jax.ShapeDtypeStruct((64, 1, 512, 2, 8), np.float32)
    bias = jax.ShapeDtypeStruct((2, 512, 512), np.float32)
    gradient = jax.grad(lambda bias, q: jax.vmap(loss, (0, None))(q, bias).sum())
    text = jax.jit(gradient).lower(bias, q).as_text()
    assert "d_bias" in text
    assert set(re.findall(r"<([\dx]*)2x512x512xf32>", text)) <= {"", "1x", "1x1x"}
