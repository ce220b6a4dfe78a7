"""Score and mask functions in JAX: their meaning in each back end, transforms and sharding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import function_cases
import jax_steps
import problems
from function_cases import RandomFunctions, as_functions, dense_attention, neighbourhood
from jax_steps import EVERY_OPTION, QUICK_COMPILE
from trueattn.jax import attention, block_mask, packed_attention, ring_attention, use_backend

backends = pytest.mark.parametrize("backend", ["native", "xla"])
dense = functools.partial(dense_attention, jnp)


def step(function, *inputs):
    def run(*inputs):
        out, pull = jax.vjp(function, *inputs)
        return out, pull(jnp.cos(out))

    return jax.device_get(jax.jit(run).lower(*inputs).compile(QUICK_COMPILE)(*inputs))


def assert_close(results, expected, tolerance=2e-5):
    close = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    jax.tree.map(functools.partial(close, equal_nan=False), results, expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_functions_mean_what_they_do_on_arrays(seed):
    functions = RandomFunctions(seed, jnp, lambda x: x.astype(jnp.float64))
    trained, fixed = functions.arrays()

    def run(function, trained):
        tables = jax.tree.map(jnp.asarray, trained | fixed)
        return function(*[trained[x] for x in "qkv"], **functions.bind(tables), q_offset=-3)

    with jax.enable_x64(True):
        expected = step(functools.partial(run, dense), trained)
        for backend in ("native", "xla")[: 1 + seed % 2]:
            with use_backend(backend):
                assert_close(step(functools.partial(run, attention), trained), expected, 1e-9)


@backends
def test_with_every_other_option(backend):
    arguments = problems.problem(EVERY_OPTION, kv_len=140)
    with use_backend(backend):
        jax_steps.assert_right(jax_steps.run(as_functions(attention), arguments)[0], arguments)


def functions_of(table):
    return {
        "score_mod": lambda s, b, h, i, j: s + table[h, jnp.clip(j - i, -4, 4) + 4] * (1 + b),
        "mask_mod": lambda b, h, i, j: j <= i + h,
    }


def layer(x, table, function=attention):
    return function(x, x, x, **functions_of(table), q_offset=0)


def layer_inputs(*mapped):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((*mapped, *x), np.float32) for x in ((2, 21, 3, 8), (3, 9))]


dense_layer = functools.partial(layer, function=dense)


@backends
@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_under_vmap_and_remat(backend, axes):
    inputs = [x if axis == 0 else x[0] for x, axis in zip(layer_inputs(3), axes, strict=True)]
    with use_backend(backend):
        results = step(jax.vmap(jax.checkpoint(layer), axes), *inputs)
    assert_close(results, step(jax.vmap(dense_layer, axes), *inputs))


@backends
def test_packed_sequences_count_from_their_own_start(backend):
    def packed(x, table):
        starts = jnp.array([0, 5, 5, 21])
        return packed_attention(x[0], x[0], x[0], starts, starts, **functions_of(table))

    def one_by_one(x, table):
        parts = dense_layer(x[:1, :5], table), dense_layer(x[:1, 5:], 3 * table)
        return jnp.concatenate(parts, 1)[0]

    with use_backend(backend):
        assert_close(step(packed, *layer_inputs()), step(one_by_one, *layer_inputs()))


@pytest.mark.parametrize(
    ("kind", "splits", "ring"),
    [("auto", {"B": "x", "H": "y", "G": "y"}, False), ("explicit", {"B": "x", "T": "y"}, False),
     ("auto", {"B": "x", "T": "y", "S": "y"}, True)],
)  # fmt: skip
def test_indices_are_global_under_sharding(make_grid, kind, splits, ring):
    mesh = make_grid(kind, x=2, y=2)
    arguments = problems.problem(EVERY_OPTION, q_len=24, kv_len=24)
    function = functools.partial(ring_attention, axis_name="y") if ring else attention
    with jax.set_mesh(mesh):

        def place(arrays):
            whole = {x: arrays.pop(x) for x in ("bias", "mask", "q_offset") if x in arrays}
            return jax_steps.sharder(mesh, **splits)(arrays) | jax_steps.sharder(mesh)(whole)

        results, _ = jax_steps.run(as_functions(function), arguments, place)
    jax_steps.assert_right(results, arguments)


def test_slopes_at_kinks_and_rounding_follow_jax():
    kinked = [
        jnp.abs,
        jax.nn.relu,
        jax.nn.relu6,
        jax.nn.softplus,
        lambda x: jax.lax.clamp(0.0, x, 6.0),
    ]

    def run(function, x, table):
        def score_mod(s, b, h, i, j):
            rate = sum(f(table[at, h]) for at, f in enumerate(kinked))
            return s - rate * abs(i - j) / 40 + (j - i) // 2.5 / 9 + jnp.round((j - i) / 2) % 3

        return function(x, x, x, score_mod=score_mod, mask_mod=lambda *_: True, q_offset=0)

    inputs = layer_inputs()[0], np.float32([[0, 6, -1]] * len(kinked))
    assert_close(*[step(functools.partial(run, x), *inputs) for x in (attention, dense)], 1e-4)


def test_a_rule_of_the_user_s_own_is_not_dropped():
    x, whole, by_parts = layer_inputs()[0], jax.custom_jvp(jnp.floor), jax.custom_jvp(jnp.floor)
    whole.defjvp(lambda primals, tangents: (jnp.floor(*primals), *tangents))
    by_parts.defjvps(lambda tangent, *_: tangent)
    for function in (whole, by_parts):
        with pytest.raises(NotImplementedError, match="custom_jvp"):
            attention(x, x, x, score_mod=lambda s, *_, f=function: f(s))


def test_a_changed_closure_is_seen():
    x, settings = layer_inputs()[0], {}

    def mask_mod(b, h, i, j):
        return abs(i - j) <= settings["reach"]

    for reach in (1, 4):
        settings["reach"] = reach
        assert_close(
            attention(x, x, x, mask_mod=mask_mod), attention(x, x, x, window=(reach, reach))
        )


@pytest.mark.parametrize(
    ("functions", "error", "message"),
    [
        ({"score_mod": 3}, TypeError, "score_mod is of type int"),
        ({"score_mod": lambda s, b, h, i, j: jnp.arctan(s)}, NotImplementedError, "atan"),
        ({"score_mod": lambda s, b, h, i, j: s + jnp.ones(3)}, TypeError, "expected one number"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "expected one bool"),
    ],
)
def test_refusals(functions, error, message):
    x = layer_inputs()[0]
    with pytest.raises(error, match=message):
        attention(x, x, x, **functions)


@backends
def test_a_block_mask_has_the_tiles_classes_and_passes_through_jit(backend):
    x = np.random.default_rng(0).standard_normal((2, 530, 3, 4), np.float32)
    with use_backend(backend):
        blocks = jax.jit(block_mask, static_argnums=range(5))(neighbourhood, 2, 3, 500, 530)
        out = jax.jit(lambda x, blocks: attention(x, x, x, mask_mod=blocks))(x, blocks)
    visible = neighbourhood(*np.ogrid[:2, :3, :530, :530])
    np.testing.assert_array_equal(blocks.kinds, function_cases.tile_classes(visible[:, :, :500]))
    assert_close(out, attention(x, x, x, mask=visible))
