"""Packed sequences and pages in JAX, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_steps
import layouts
import problems
from trueattn.jax import attention, packed_attention, use_backend

EVERYTHING = [x for x in problems.OPTIONS if x not in ("q_offset", "q_positions")]
WITHOUT_PAIRS = [x for x in EVERYTHING if x not in ("bias", "mask")]
STARTS = np.array([0, 5, 5, 11], np.int32)


@pytest.fixture(params=["native", "xla"])
def backend(request):
    with use_backend(request.param):
        yield request.param


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(arguments, function=None, page_size=None):
    function = function or layouts.packed(packed_attention, arguments, jnp, np.asarray, page_size)
    results, _ = jax_steps.run(function, arguments)
    if page_size is not None:
        del results["k"], results["v"]
    jax_steps.assert_right(results, arguments)


@pytest.mark.parametrize(
    ("options", "batch", "bias"),
    [
        (EVERYTHING, (2, 3), None),
        (WITHOUT_PAIRS, (2, 3), (3, 4, 1, 23)),
        (["q_positions", "window"], (3,), (19, 1)),
    ],
)
def test_a_pack_is_the_padded_batch(backend, options, batch, bias):
    arguments = layouts.problem(options, batch=batch, kv_len=23)
    check(arguments | ({} if bias is None else {"bias": normal(*bias)}))


def test_a_pack_of_several_tiles_in_pallas():
    with use_backend("pallas"):
        check(layouts.problem(WITHOUT_PAIRS, q_len=300, kv_len=300, heads=2, kv_heads=1))


def test_pages(backend):
    arguments = layouts.problem(EVERYTHING, kv_len=24)
    check(arguments, layouts.paged(attention, arguments, np.asarray, 6), 6)
    check(layouts.problem(WITHOUT_PAIRS, kv_len=24), page_size=6)


def test_paged_keys_refuse_a_gradient():
    def loss(pool):
        return attention(normal(3, 1, 8), pool, pool, page_table=np.array([1, 0])).sum()

    with pytest.raises(NotImplementedError, match="k is paged"):
        jax.grad(loss)(normal(2, 4, 1, 8))


def test_grad_of_vmap_sums_the_keys_that_packs_share(backend):
    def loss(k, q, starts):
        return (packed_attention(q, k, k, starts, starts, dropout=0.3, seed=1) ** 2).sum()

    k, q, starts = normal(12, 2, 8), normal(2, 12, 2, 8), np.stack([STARTS, STARTS // 2])
    mapped = jax.grad(lambda k: jax.vmap(loss, (None, 0, 0))(k, q, starts).sum())
    looped = jax.grad(lambda k: sum(loss(k, *each) for each in zip(q, starts, strict=True)))
    np.testing.assert_allclose(jax.jit(mapped)(k), jax.jit(looped)(k), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message", "spoiled"),
    [
        ({"q_starts": np.array([0, 7, 3, 9])}, r"q_starts\[2\] is 3", range(12)),
        ({"bias": normal(5, 5)}, "the bias is too short", range(5, 12)),
        (
            dict.fromkeys("kv", normal(3, 4, 2, 8))
            | {"kv_starts": None, "page_table": np.array([[3], [0], [0]])},
            "page_table holds 3",
            range(5),
        ),
    ],
)
def test_bad_indices_raise_or_give_nan(backend, changes, message, spoiled):
    arguments = dict.fromkeys("qkv", normal(12, 2, 8)) | {"q_starts": STARTS, "kv_starts": STARTS}
    with pytest.raises(ValueError, match=message):
        packed_attention(**arguments | changes)
    out = jax.jit(packed_attention)(**arguments | changes)
    assert np.flatnonzero(np.isnan(out).all((1, 2))).tolist() == list(spoiled)


def test_a_nan_stays_in_its_sequence(backend):
    q, v = normal(12, 2, 8), normal(12, 2, 8)
    v[[2, 11]] = np.nan
    out = packed_attention(q, q, v, STARTS, STARTS)
    assert np.isnan(out[:5]).all() and np.isfinite(out[5:]).all()


@pytest.mark.parametrize(("tokens", "starts"), [(4, [0]), (4, [2, 2]), (0, [0, 0])])
def test_a_pack_with_nothing_in_it(backend, tokens, starts):
    def loss(x):
        options = {"sinks": normal(2), "dropout": 0.5, "seed": 1}
        return packed_attention(x, x, x, np.array(starts), np.array(starts), **options).sum()

    total, gradient = jax.jit(jax.value_and_grad(loss))(normal(tokens, 2, 8))
    assert total == 0 and gradient.shape == (tokens, 2, 8) and not gradient.any()


def test_each_sequence_may_have_its_own_dropout_origin(backend):
    x, origins = normal(11, 2, 8), np.array([[7, 1, 2, 3], [0, 0, 0, 0], [-2, 0, 5, 9]], np.int32)
    options = {"dropout": 0.5, "seed": 1}
    out = packed_attention(x, x, x, STARTS, STARTS, dropout_origin=origins, **options)
    for tokens, origin in ((slice(5), (7, 1, 2, 3)), (slice(5, 11), (0, 0, 5, 9))):
        alone = attention(*[x[tokens]] * 3, dropout_origin=origin, **options)
        np.testing.assert_allclose(out[tokens], alone, atol=1e-5)


def test_only_the_native_back_end_promises_row_invariance():
    with use_backend("xla"), pytest.raises(NotImplementedError, match="row_invariant"):
        attention(*[normal(3, 1, 8)] * 3, row_invariant=True)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("spec", [("x", None, "y"), (None, "x", "y")], ids=str)
def test_packs_and_heads_are_sharded_and_tokens_gathered(make_grid, kind, spec):
    def step(q, starts, sinks):
        options = {"causal": True, "dropout": 0.3, "seed": 1}
        call = lambda q, sinks: packed_attention(q, q, q, starts, starts, sinks=sinks, **options)  # noqa: E731
        out, pull = jax.vjp(call, q, sinks)
        return out, *pull(out)

    q, starts, sinks = normal(2, 12, 2, 8), np.stack([STARTS, STARTS // 2]), normal(3, 2)
    expected, mesh = jax.jit(step)(q, starts, sinks), make_grid(kind, x=2, y=2)
    with jax.set_mesh(mesh):
        results = jax.jit(step)(
            jax.device_put(q, NamedSharding(mesh, PartitionSpec(*spec))), starts, sinks
        )
    for result, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, exact, atol=1e-5)
