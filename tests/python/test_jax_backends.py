"""The XLA and Pallas back ends, on JAX's default device: a TPU, if there is one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_steps
import problems
from trueattn.jax import attention, use_backend
from trueattn.jax._backends.pallas import backend as pallas_backend
from trueattn.jax._backends.pallas import tile_classes

# On both sides of the tiles' edges.
LENGTHS = (1, 77, 512, 513, 700, 1100)
SMALL = {"batch": (2,), "heads": 2, "kv_heads": 1}


@pytest.fixture(params=["xla", "pallas"])
def backend(request):
    with use_backend(request.param):
        yield request.param


def check(arguments):
    results, program = jax_steps.run(attention, arguments)
    jax_steps.assert_right(results, arguments)
    assert 'custom_call_target="trueattn' not in program
    return results


@pytest.mark.parametrize("seed", range(8))
def test_random_problem(backend, seed):
    q_len, kv_len = np.random.default_rng(seed).choice(LENGTHS, 2).tolist()
    types = list(problems.TOLERANCES) if backend == "xla" else ["bfloat16", "float32"]
    check(problems.random_problem(seed, q_len=q_len, kv_len=kv_len, dtype=types[seed % len(types)]))


@pytest.mark.parametrize("shape", [(), (530,), (300, 1), (2, 1, 1, 530), (2, 300, 530)])
def test_bias_of_any_broadcast_shape(backend, shape):
    bias = np.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
    check(problems.problem(["causal"], q_len=300, kv_len=530, **SMALL) | {"bias": bias})


def test_keys_shared_by_the_batch(backend):
    arguments = problems.problem(["causal", "dropout"], q_len=520, kv_len=520, **SMALL)
    check(arguments | {"k": arguments["k"][0]})


@pytest.mark.parametrize("batch, q_len, kv_len", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_axes(backend, batch, q_len, kv_len):
    check(
        problems.problem(["bias", "sinks", "dropout"], batch=(batch,), q_len=q_len, kv_len=kv_len)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"q_offset": 2**40, "window": (2**40 - 3, None)},
        {"q_offset": -(2**40), "window": (None, 2**40 + 3)},
        {"q_segment_ids": np.arange(19) // 7 << 32, "kv_segment_ids": np.arange(19) // 5 << 32},
    ],
)
def test_integers_of_64_bits(backend, options):
    arguments = problems.problem() | options
    arrays, static = jax_steps.separate(arguments)
    with jax.enable_x64(True):
        step = jax.jit(jax_steps.step_of(attention, static))
        results = jax.device_get(step(arrays, jax_steps.cotangents(arguments)))
    jax_steps.assert_right(results, arguments)


def test_the_widest_window_hides_nothing(backend):
    q, k, v = problems.problem().values()
    widest = attention(q, k, v, window=(2**63 - 1, 2**63 - 1), q_offset=5)
    np.testing.assert_allclose(widest, attention(q, k, v), atol=1e-6)


def test_an_entry_has_the_same_bits_in_any_batch(backend):
    options = ["causal", "kv_lengths", "bias", "dropout"]
    whole = problems.problem(options, dtype="bfloat16", q_len=520, kv_len=520, dim=64, v_dim=64)
    part = {name: whole[name][1:] for name in ("q", "k", "v", "kv_lengths")}
    part = whole | part | {"dropout_origin": (6, 2, 11, 7)}
    cotangents = jax_steps.cotangents(whole)

    def run(arguments, entries):
        arrays, static = jax_steps.separate(arguments)
        step = jax.jit(jax_steps.step_of(attention, static))
        return step(arrays, {name: x[entries] for name, x in cotangents.items()})

    second = {name: x[1:] for name, x in run(whole, slice(None)).items()}
    jax_steps.assert_same_bits(run(part, slice(1, None)), second, ("out", "lse", "q", "k", "v"))


@pytest.mark.parametrize("bias", [None, np.ones((19, 19), np.float32)], ids=["plain", "bias"])
@pytest.mark.parametrize("size", [1e4, 1e12])
def test_huge_scores_pick_one_key_in_both_passes(backend, size, bias):
    q, k, v = problems.problem(dim=24, **SMALL).values()
    out, pull_back = jax.vjp(lambda v: attention(q * size, k * size, v, bias=bias), v)
    best = np.einsum("bihd,bjd->bihj", q, k[:, :, 0]).argmax(-1)
    weights = np.eye(19, dtype=np.float32)[best]
    np.testing.assert_allclose(out, np.einsum("bihj,bje->bihe", weights, v[:, :, 0]), 1e-6)
    np.testing.assert_allclose(pull_back(jnp.ones_like(out))[0][..., 0, 0], weights.sum((1, 2)))


def test_hidden_tiles_are_not_computed(backend):
    """A weight of 0 would still carry the NaN into the output."""
    q, k, v = problems.problem(q_len=1024, kv_len=1024, **SMALL).values()
    v[:, 512:] = np.nan
    halves = np.arange(1024, dtype=np.int32) // 512
    for options in (
        {"causal": True},
        {"mask": halves == 0},
        {"q_segment_ids": halves, "kv_segment_ids": halves},
    ):
        assert np.isfinite(attention(q, k, v, **options)[:, :512]).all()


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_mesh_of_one_device(backend, kind):
    mesh = jax_steps.Meshes(jax.devices()[:1])(kind, data=1)
    arguments = problems.problem(["causal", "bias"])
    with jax.set_mesh(mesh):
        results, _ = jax_steps.run(attention, arguments, jax_steps.sharder(mesh, B="data"))
    jax_steps.assert_right(results, arguments)


def test_scratch_memory_is_linear():
    def step(q, k, v, bias):
        out, pull_back = jax.vjp(
            lambda *x: attention(*x[:3], bias=x[3], causal=True), q, k, v, bias
        )
        return pull_back(out)

    length = 32768
    tokens = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.bfloat16)
    with use_backend("xla"):
        lowered = jax.jit(step).lower(*[tokens] * 3, jax.ShapeDtypeStruct((length,), jnp.float32))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < length**2 / 4


def test_gradients_that_do_not_fit_one_kernel_get_their_own(monkeypatch):
    arguments = problems.problem(["bias", "window"], q_len=700, kv_len=600, **SMALL)
    with use_backend("pallas"):
        together = check(arguments)
        monkeypatch.setattr(pallas_backend, "_MAX_SUM_BYTES", 2**19)
        jax.clear_caches()
        jax_steps.assert_same_bits(check(arguments), together, ("q", "k", "v"))


def test_entries_that_share_their_tile_classes_keep_their_bits(monkeypatch):
    arguments = problems.problem(q_len=600, kv_len=1100, **SMALL)
    arguments["kv_lengths"] = np.array([100, 1100], np.int32)
    with use_backend("pallas"):
        apart = check(arguments)
        monkeypatch.setattr(tile_classes, "_MAX_WORDS", 7)
        jax.clear_caches()
        jax_steps.assert_same_bits(check(arguments), apart, apart)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's programs")
def test_the_back_end_is_that_of_the_trace():
    q = jnp.ones((4, 1, 8))
    attend = jax.jit(lambda q: attention(q, q, q))

    def is_native(function):
        return "custom_call @trueattn" in function.lower(q).as_text()

    assert is_native(attend)
    with use_backend("xla"):
        assert not is_native(attend)
        _, pull_back = jax.vjp(attend, q)
        with use_backend("native"):
            assert is_native(attend)
    assert not is_native(jax.jit(pull_back))
    assert is_native(attend)


def test_bad_choices_are_named():
    with pytest.raises(ValueError, match="name is 'tpu'; expected one of"):
        use_backend("tpu")
    q = jnp.ones((4, 1, 8), jnp.float16)
    attend = functools.partial(attention, q, q)
    with use_backend("pallas"), pytest.raises(TypeError, match="float16; expected bfloat16 or"):
        attend(q)
    with use_backend("native"), pytest.raises(NotImplementedError, match="CPUs and CUDA only"):
        jax.export.export(jax.jit(attend), platforms=["tpu"])(q)
