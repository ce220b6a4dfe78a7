"""Forward mode, second derivatives and the weights in JAX, in each back end and on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import problems
import reference
from derivative_cases import KINDS, derivative
from function_cases import RandomFunctions, dense_attention
from jax_steps import QUICK_COMPILE
from trueattn.jax import attention, attention_weights, packed_attention, ring_attention, use_backend

FLOATS = ("q", "k", "v", "bias", "sinks", "alibi_slopes", "scale")


def run(function, *inputs):
    return jax.device_get(jax.jit(function).lower(*inputs).compile(QUICK_COMPILE)(*inputs))


def assert_close(results, expected, tolerance=2e-4):
    def close(result, exact):
        assert np.isfinite(exact).all()
        np.testing.assert_allclose(result, exact, rtol=0, atol=tolerance * (1 + abs(exact).max()))

    jax.tree.map(close, results, expected)


def directions(x):
    rng = np.random.default_rng(5)
    return [
        {name: rng.standard_normal(np.shape(a)).astype(a.dtype) for name, a in x.items()}
        for _ in "uw"
    ]


def derivatives(function, x, kinds=KINDS):
    return run(
        lambda *at: [derivative(kind, jax, function, *at) for kind in kinds], x, *directions(x)
    )


@pytest.mark.parametrize(("backend", "seed"), [("native", 0), ("native", 1), ("xla", 3)])
def test_random_functions(backend, seed):
    case = RandomFunctions(seed, jnp, lambda x: x.astype(jnp.float64))

    def through(attend):
        return lambda x: attend(
            x["q"], x["k"], x["v"], q_offset=3, **case.bind(x | jax.tree.map(jnp.asarray, fixed))
        )

    kinds = KINDS[1:4] if backend == "native" else KINDS[2:3]
    with jax.enable_x64(True), use_backend(backend):
        x, fixed = case.arrays()
        expected = derivatives(through(functools.partial(dense_attention, jnp)), x, kinds)
        assert_close(derivatives(through(attention), x, kinds), expected, 1e-7)


def with_lse(attend, arguments):
    def function(x):
        out, lse = attend(**arguments | x, return_lse=True)
        return out + jnp.maximum(lse, -9).swapaxes(-1, -2)[..., None]

    return function, {name: np.float32(arguments.pop(name)) for name in FLOATS if name in arguments}


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_back_ends_agree_on_every_option(is_packed):
    options = [x for x in problems.OPTIONS if x != "q_positions"]
    arguments, attend = problems.problem(options, q_len=9, kv_len=11), attention
    if is_packed:
        arguments = problems.problem(["causal", "alibi_slopes", "scale", "sinks"], batch=())
        starts = np.array([0, 4, 4, 17], np.int32)
        attend = functools.partial(packed_attention, q_starts=starts, kv_starts=starts)
    function, x = with_lse(attend, arguments)
    results = []
    for backend in ("native", "pallas"):
        with use_backend(backend):
            results.append(derivatives(function, x, KINDS[1:3]))
    assert_close(*results)


def _plain(q, k, v, bias, scale):
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) * scale + bias)
    return jnp.einsum("bhts,bshd->bthd", weights, v)


def _fused(q, k, v, bias, scale):
    return attention(q, k, v, bias=bias, scale=scale)


def _per_sample(loss, x):
    """The bias is shared, and each sample has its own gradient of it."""
    return jax.vmap(jax.grad(lambda bias, y: loss(y, bias)), (None, 0))(
        x[0, :, :, :1] * x[0, :, 0, 0], jnp.stack([x, x * x])
    )


def _linear_twice(loss, x):
    _, hvp = jax.linearize(jax.grad(loss), x)
    return jax.linear_transpose(hvp, x)(x), jax.jvp(hvp, (x,), (x * x,))


def _transposed_vjp(loss, x):
    value, pull_back = jax.vjp(loss, x)
    return jax.linear_transpose(jax.vmap(pull_back), value[None])((x[None],))


ROUTES = {
    "linearize": lambda loss, x: jax.linearize(loss, x)[1](x),
    "hessian": lambda loss, x: jax.hessian(loss)(x),
    "jacfwd twice": lambda loss, x: jax.jacfwd(jax.jacfwd(loss))(x),
    "jacrev twice": lambda loss, x: jax.jacrev(jax.jacrev(loss))(x),
    "jacrev of jacfwd": lambda loss, x: jax.jacrev(jax.jacfwd(loss))(x),
    "remat": lambda loss, x: jax.grad(lambda x: (jax.grad(jax.checkpoint(loss))(x) ** 2).sum())(x),
    "scan": lambda loss, x: jax.hessian(
        lambda x: jax.lax.scan(lambda y, _: (y * jnp.sin(loss(y)), None), x, length=2)[0].sum()
    )(x),
    "jvp of per-sample gradients": lambda loss, x: jax.jvp(
        functools.partial(_per_sample, loss), (x,), (x,)
    ),
    "grad of per-sample gradients": lambda loss, x: jax.grad(
        lambda x: (_per_sample(loss, x) ** 2).sum()
    )(x),
    "a linear map's derivatives": _linear_twice,
    "a transposed vjp": _transposed_vjp,
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_matches_the_formula(route):
    x = np.random.default_rng(0).standard_normal((1, 3, 1, 2), np.float32)

    def results(attend):
        def loss(x, bias=None):
            bias = x[0, :, 0, :1] * x[0, :, 0, 1] if bias is None else bias[:, 0]
            return jnp.sin(attend(x, jnp.cos(x), 2 * x, bias, x.sum())).sum()

        return run(functools.partial(ROUTES[route], loss), x)

    assert_close(results(_fused), results(_plain))


def test_a_hessian_at_the_optimum_of_a_score_function_in_xla():
    """The cotangent is 0 there, and its tangent is not."""
    x = np.random.default_rng(0).standard_normal((3, 1, 2), np.float32)

    def loss(x):
        out = attention(x, x, x, score_mod=lambda score, *_: jnp.tanh(score))
        return ((out - jax.lax.stop_gradient(out)) ** 2).sum()

    expected = run(jax.hessian(loss), x)
    with use_backend("xla"):
        assert_close(run(jax.hessian(loss), x), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("x", None, "y"), P(None, ("x", "y"))])
def test_sharded(spec, kind):
    arguments = problems.problem(
        ["bias", "sinks", "alibi_slopes", "scale", "causal", "dropout"], q_len=16, kv_len=16
    )
    function, x = with_lse(attention, arguments)
    expected = (
        derivatives(function, x),
        run(lambda x: attention_weights(x["q"], x["k"], **arguments), x),
    )
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu")[:4])

    def placed(arrays):
        return {
            name: jax.device_put(a, NamedSharding(mesh, spec if name == "q" else P()))
            for name, a in arrays.items()
        }

    at = [placed(arrays) for arrays in (x, *directions(x))]
    with jax.set_mesh(mesh):
        results = run(lambda *at: [derivative(kind, jax, function, *at) for kind in KINDS], *at)
        assert_close(
            (results, run(lambda x: attention_weights(x["q"], x["k"], **arguments), at[0])),
            expected,
        )


def test_in_shard_map_and_not_in_a_ring():
    function, x = with_lse(
        attention, problems.problem(["bias", "alibi_slopes"], q_len=8, kv_len=8, batch=(4,))
    )
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    specs = {name: P("x") if name in "qkv" else P() for name in x}
    mapped = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=P("x"))
    assert_close(derivatives(mapped, x), derivatives(function, x))
    ring = jax.shard_map(
        lambda q: ring_attention(q, q, q, axis_name="x"),
        mesh=mesh,
        in_specs=P(None, "x"),
        out_specs=P(None, "x"),
    )
    for kind in ("forward", "reverse over reverse"):
        with pytest.raises(NotImplementedError, match="ring_attention has no forward mode"):
            derivatives(lambda x: ring(x["q"]), {"q": x["q"]}, [kind])


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("second", [jax.hessian, lambda f: jax.jacfwd(jax.jacfwd(f))])
def test_a_third_derivative_raises(outer, second):
    with pytest.raises(NotImplementedError, match="third derivatives"):
        jax.eval_shape(
            outer(second(lambda x: attention(x, x, x).sum())), np.ones((2, 1, 2), np.float32)
        )


@pytest.mark.parametrize(
    ("backend", "seed"), [*[("native", seed) for seed in range(6)], ("pallas", 4)]
)
def test_the_weights_are_what_multiplies_v(backend, seed):
    arguments = problems.random_problem(seed, dtype=("float32", "bfloat16")[seed % 2])
    keys, heads = arguments["k"].shape[-3:-1]
    arguments["v"] = np.eye(keys)[:, None].repeat(heads, 1)
    expected = reference.Attention(**arguments).out.swapaxes(-2, -3)
    del arguments["v"]
    # A function that changes nothing still takes the route for functions.
    function = {"score_mod": lambda score, *_: score + 0} if backend == "native" else {}
    with use_backend(backend):
        results = [
            attention_weights(**arguments | x) for x in ({}, function, {"sum_queries": True})
        ]
    assert all(x.dtype == np.float32 for x in results)
    assert_close(results, [expected, expected, expected.sum(-2)], 1e-5)


def test_the_weights_are_differentiable():
    x = np.random.default_rng(0).standard_normal((1, 5, 2, 4), np.float32)

    def slopes(weights):
        return jax.grad(lambda x: jnp.sin(weights(x, jnp.cos(x)) * 3).sum())(x)

    assert_close(
        slopes(attention_weights),
        slopes(lambda q, k: jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / 2)),
    )
