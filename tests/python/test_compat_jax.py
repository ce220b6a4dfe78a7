"""`dot_product_attention` against JAX's own, and `attention_fn` inside Flax's layers."""

import importlib
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_steps import QUICK_COMPILE, count_passes
from trueattn.compat.flax import attention_fn
from trueattn.jax import dot_product_attention


@pytest.fixture(autouse=True)
def on_device(device):
    with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):
        yield


def normal(seed, *shape, dtype=jnp.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def differentiated(function, primals):
    """The results and their gradients, and how many times the program calls trueattn."""

    def run(*primals):
        out, pull_back = jax.vjp(function, *primals)
        return out, pull_back(jax.tree.map(lambda x: normal(9, *x.shape, dtype=x.dtype), out))

    traced = jax.jit(run).trace(*primals)
    return traced.lower().compile(QUICK_COMPILE)(*primals), count_passes(traced)


def assert_alike(ours, theirs, *primals, tolerance=2e-5):
    results, calls = differentiated(ours, primals)
    expected, stock_calls = differentiated(theirs, primals)
    assert (calls, stock_calls) == (2, 0)
    for result, true in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert (result.shape, result.dtype) == (true.shape, true.dtype)
        true = np.asarray(true, np.float32)
        bound = tolerance * max(np.abs(true).max(), 1)
        np.testing.assert_allclose(np.asarray(result, np.float32), true, rtol=0, atol=bound)


def random_call(seed):
    rng = random.Random(seed)
    batch = rng.choice([(), (1,), (3,)])
    heads, kv_heads = rng.choice([(1, 1), (4, 4), (6, 2)])
    q_len, kv_len, dim = rng.randint(1, 40), rng.randint(1, 40), rng.randint(1, 20)
    entries = batch[0] if batch else 1

    def pairwise():
        full = (entries, heads, q_len, kv_len)[rng.randint(0, 2) :]
        return [size if rng.random() < 0.7 else 1 for size in full]

    def lengths(longest):
        return np.int32([rng.randint(0, longest) for _ in range(entries)])

    primals = [normal(1, *batch, q_len, heads, dim)]
    primals += [normal(seed, *batch, kv_len, kv_heads, dim) for seed in (2, 3)]
    primals += [normal(4, *pairwise())] * (rng.random() < 0.5)
    choices = {
        "mask": normal(5, *pairwise()) > -0.5,
        "scale": rng.choice([0.4, np.float32(0.25), jnp.asarray(-0.5)]),
        "is_causal": True,
        "query_seq_lengths": lengths(q_len),
        "key_value_seq_lengths": lengths(kv_len),
        "local_window_size": rng.choice([3, (5, 0), (2, 9)]),
        "implementation": "xla",
    }
    return primals, {name: value for name, value in choices.items() if rng.random() < 0.4}


def stock(*primals, **options):
    """JAX's output and residual, but with 0 and -inf in rows that see no key."""
    out, residual = jax.nn.dot_product_attention(*primals, **options, return_residual=True)
    is_empty = residual < -1e30
    return jnp.where(is_empty[..., None], 0, out), jnp.where(is_empty, -jnp.inf, residual)


@pytest.mark.parametrize("seed", range(20))
def test_random_calls_match_jax(seed):
    primals, options = random_call(seed)
    assert_alike(
        lambda *x: dot_product_attention(*x, **options),
        lambda *x: stock(*x, **options)[0],
        *primals,
    )


QKV_SHAPES = [(2, 9, 4, 8), (2, 13, 2, 8), (2, 13, 2, 8)]


@pytest.mark.parametrize(
    ("window", "is_causal"), [((-2, 5), False), ((5, -2), True), ((-1, 3), True), (-1, False)]
)
def test_a_negative_window_bound_is_literal(window, is_causal):
    qkv = [normal(seed, *shape) for seed, shape in enumerate(QKV_SHAPES)]
    options = {"local_window_size": window, "is_causal": is_causal}
    assert_alike(
        lambda *x: dot_product_attention(*x, **options), lambda *x: stock(*x, **options)[0], *qkv
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 2e-5), (jnp.bfloat16, 2e-2)])
def test_the_residual_a_traced_scale_and_a_bias_of_another_type(dtype, tolerance):
    qkv = [normal(seed, *shape, dtype=dtype) for seed, shape in enumerate(QKV_SHAPES)]

    def calling(function):
        return lambda scale, *x: function(*x, scale=scale, is_causal=True, return_residual=True)

    calls = calling(dot_product_attention), calling(jax.nn.dot_product_attention)
    bias = normal(4, 4, 9, 13, dtype=jnp.float16)
    results, _ = differentiated(calls[0], [jnp.float32(0.3), *qkv, bias])
    assert results[1][-1].dtype == jnp.float16
    assert_alike(*calls, jnp.float32(0.3), *qkv, bias.astype(jnp.float32), tolerance=tolerance)


@pytest.mark.parametrize("flag", [1, 0, None, np.int32(1)])
def test_a_flag_may_be_an_integer_or_none(flag):
    x = normal(0, 1, 5, 2, 4)
    expected = jax.nn.dot_product_attention(x, x, x, is_causal=flag)
    for function in (dot_product_attention, attention_fn):
        np.testing.assert_allclose(function(x, x, x, is_causal=flag), expected, atol=2e-5)


def test_nan_in_the_padding_reaches_no_gradient():
    lengths = {"query_seq_lengths": np.int32([9, 4]), "key_value_seq_lengths": np.int32([6, 13])}

    def results(filling):
        q, k, v = (normal(seed, *shape) for seed, shape in enumerate(QKV_SHAPES))
        q[1, 4:] = k[0, 6:] = v[0, 6:] = filling
        return differentiated(
            lambda scale, *x: dot_product_attention(*x, scale=scale, **lengths), [0.3, q, k, v]
        )[0]

    jax.tree.map(np.testing.assert_array_equal, results(np.nan), results(1))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"implementation": "triton"}, ValueError),
        ({"local_window_size": (1, 2, 3)}, TypeError),
        ({"scale": np.ones(3)}, ValueError),
        ({"is_causal": "no"}, TypeError),
    ],
)
def test_bad_input_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        dot_product_attention(*[jnp.ones((2, 1, 4))] * 3, **options)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_linen(dtype):
    x, memory = normal(0, 2, 3, 7, 12), normal(1, 2, 3, 10, 12)
    mask = nn.make_attention_mask(jnp.ones((2, 3, 7)), normal(2, 2, 3, 10) > -1)
    assert mask.dtype == jnp.float32

    def applying(**options):
        layer = nn.MultiHeadDotProductAttention(3, dtype=dtype, dropout_rate=0.5, **options)
        return lambda weights, *x: layer.apply(weights, *x, mask=mask, deterministic=True)

    weights = nn.MultiHeadDotProductAttention(3).init(jax.random.key(0), x)
    calls = applying(attention_fn=attention_fn), applying()
    assert_alike(*calls, weights, x, memory, tolerance=5e-2 if dtype else 2e-5)


@pytest.fixture
def nnx():
    # Flax 0.12.12 cannot import this part of itself beside JAX 0.12.2.
    if jax.__version_info__ >= (0, 12):
        return pytest.importorskip("flax.nnx", exc_type=ImportError)
    return importlib.import_module("flax.nnx")


def test_nnx_with_grouped_heads_and_causality(nnx):
    def applying(**options):
        layer = nnx.MultiHeadAttention(
            4, 8, num_kv_heads=2, decode=False, rngs=nnx.Rngs(0), **options
        )
        graph, state = nnx.split(layer)
        return state, lambda state, x: nnx.merge(graph, state)(x, is_causal=True)

    (state, ours), (_, theirs) = applying(attention_fn=attention_fn), applying()
    assert_alike(ours, theirs, state, normal(0, 2, 11, 8))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("has_mask", [False, True])
def test_nnx_decoding_equals_the_causal_pass(is_causal, has_mask, nnx):
    def layer(**options):
        return nnx.MultiHeadAttention(4, 8, num_kv_heads=2, rngs=nnx.Rngs(0), **options)

    x = normal(0, 2, 4, 8)
    mask = np.array([[1, 0, 1, 1], [1, 1, 0, 1]], bool)[:, None, None] if has_mask else None
    decoder = layer(decode=True, attention_fn=attention_fn)
    decoder.init_cache(x.shape)
    steps = [decoder(x[:, at : at + 1], mask=mask, is_causal=is_causal) for at in range(4)]
    expected = layer(decode=False)(x, mask=mask, is_causal=True)
    np.testing.assert_allclose(jnp.concatenate(steps, 1), expected, atol=1e-5)


@pytest.mark.parametrize("is_shared", [True, False])
def test_flax_dropout(is_shared):
    """With the identity as values, the output is the weights; its gradient must use them too."""
    q, v = jnp.zeros((2, 48, 3, 48)), jnp.broadcast_to(jnp.eye(48)[:, None], (2, 48, 3, 48))
    options = {"dropout_rng": jax.random.key(5), "dropout_rate": 0.25}
    weights, pull_back = jax.vjp(
        lambda v: attention_fn(q, q, v, broadcast_dropout=is_shared, **options), v
    )
    np.testing.assert_allclose(np.unique(weights), [0, 1 / 48 / 0.75], rtol=1e-6)
    assert np.mean(weights == 0) == pytest.approx(0.25, abs=0.03)
    patterns = {np.asarray(weights[b, :, h]).tobytes() for b in range(2) for h in range(3)}
    assert len(patterns) == (1 if is_shared else 6)
    np.testing.assert_allclose(pull_back(v)[0], weights.transpose(0, 3, 2, 1), rtol=1e-5)


def test_linen_passes_its_dropout_key():
    layer = nn.MultiHeadDotProductAttention(2, dropout_rate=0.5, attention_fn=attention_fn)
    x = normal(0, 1, 9, 8)
    weights = layer.init(jax.random.key(0), x, deterministic=True)
    run = jax.jit(lambda key: layer.apply(weights, x, deterministic=False, rngs={"dropout": key}))
    first, again, other = (run(jax.random.PRNGKey(seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)


def test_linen_sows_the_weights_before_dropout():
    x, mask = normal(0, 2, 9, 8), np.tril(np.ones((9, 9), bool))
    parameters = nn.MultiHeadDotProductAttention(2).init(jax.random.key(0), x)

    def sown(**options):
        layer = nn.MultiHeadDotProductAttention(2, **options)
        keywords = {"mask": mask, "deterministic": False, "sow_weights": True}
        keywords |= {"rngs": {"dropout": jax.random.key(1)}, "mutable": "intermediates"}
        return jax.jit(lambda x: layer.apply(parameters, x, **keywords)[1]["intermediates"])(x)

    ours, theirs = sown(attention_fn=attention_fn, dropout_rate=0.5), sown(dropout_rate=0.5)
    np.testing.assert_allclose(ours["attention_weights"], theirs["attention_weights"], atol=1e-6)


def test_nnx_sows_the_weights(nnx):
    def sown(**options):
        layer = nnx.MultiHeadAttention(4, 8, decode=False, rngs=nnx.Rngs(0), **options)
        layer(normal(0, 2, 9, 8), sow_weights=True, is_causal=True)
        return jax.tree.leaves(nnx.state(layer, nnx.Intermediate))

    (ours,), (theirs,) = sown(attention_fn=attention_fn), sown()
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_flax_refusals_name_the_argument():
    x = jnp.ones((1, 3, 2, 4))
    for name in ("qk_attn_weights_einsum", "attn_weights_value_einsum", "einsum_dot_general"):
        with pytest.raises(NotImplementedError, match=name):
            attention_fn(x, x, x, **{name: jnp.einsum})
    with pytest.raises(ValueError, match="dropout_rng is None"):
        attention_fn(x, x, x, dropout_rate=0.1)
