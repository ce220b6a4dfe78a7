"""`jax.export`, and the platforms for which only an export can lower here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jax_steps
import problems
from trueattn.jax import attention, use_backend


def shaped(*shapes, dtype=jnp.float32):
    scope = export.SymbolicScope()
    return [jax.ShapeDtypeStruct(export.symbolic_shape(x, scope=scope), dtype) for x in shapes]


def attend(q, k):
    return attention(q, k, k)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_one_program_serves_every_size(dtype):
    def sized(batch, q_len, kv_len):
        return problems.problem(
            jax_steps.EVERY_OPTION, dtype=dtype, batch=(batch,), q_len=q_len, kv_len=kv_len
        ) | {"window": (40, 3)}

    arrays, options = jax_steps.separate(sized(3, 5, 7))
    symbols = dict(zip((3, 5, 7), export.symbolic_shape("b, t, s"), strict=True))
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct([symbols.get(size, size) for size in x.shape], x.dtype),
        (arrays, jax_steps.cotangents(sized(3, 5, 7))),
    )
    with jax.enable_x64(dtype == "float64"):
        with use_backend("xla"):
            exported = export.export(jax.jit(jax_steps.step_of(attention, options)))(*types)
        for sizes in ((1, 1, 9), (2, 600, 530)):
            arguments = sized(*sizes) | options
            results = exported.call(
                jax_steps.separate(arguments)[0], jax_steps.cotangents(arguments)
            )
            jax_steps.assert_right(jax.device_get(results), arguments)


def test_a_saved_program_with_arithmetic_on_its_sizes():
    pytest.importorskip("flatbuffers")

    def loss(x):
        length, keys = x.shape[0], x[1:]
        return attention(
            x, keys, keys, causal=True, q_offset=length - 4, q_lengths=length - 1
        ).sum()

    with use_backend("xla"):
        saved = export.export(jax.jit(loss))(*shaped("t, 1, 8")).serialize(vjp_order=1)
    x = np.random.default_rng(0).standard_normal((5, 1, 8), np.float32)
    loaded = export.deserialize(saved).call
    np.testing.assert_allclose(jax.grad(loaded)(x), jax.grad(loss)(x), atol=1e-5)


@pytest.mark.parametrize("shape", ["2, 5, 1, 8", "b, t, 1, 8"])
def test_the_native_back_end_points_to_the_xla_one(shape):
    with pytest.raises((TypeError, ValueError), match=r"To export, trace inside .*use_backend"):
        export.export(jax.jit(attend))(*shaped(shape, shape))


def test_the_native_back_end_exports_for_those_who_insist():
    q = np.random.default_rng(0).standard_normal((5, 1, 8), np.float32)
    allowed = [export.DisabledSafetyCheck.custom_call("trueattn_forward")]
    exported = export.export(jax.jit(attend), disabled_checks=allowed)(q, q)
    np.testing.assert_array_equal(exported.call(q, q), attend(q, q))


@pytest.mark.parametrize(
    "q, k, error, words",
    [
        ("b, t, 1, 8", "c, t, 1, 8", ValueError, r"k has shape .* 11 for b, 12 for t, 13 for c"),
        ("t, h, 8", "t, h, 8", TypeError, "expected only batch axes and lengths"),
    ],
)
def test_bad_symbolic_sizes_are_named(q, k, error, words):
    with use_backend("xla"), pytest.raises(error, match=words):
        export.export(jax.jit(attend))(*shaped(q, k))


@pytest.mark.parametrize(
    "platform, shape, dtype, is_pallas",
    [
        ("tpu", "4992, 2, 64", jnp.bfloat16, True),
        ("tpu", "4992, 2, 64", jnp.float16, False),
        ("tpu", "512, 1, 2048", jnp.bfloat16, True),
        ("tpu", "512, 1, 2048", jnp.float32, False),
        ("tpu", "t, 2, 64", jnp.bfloat16, False),
        ("tpu", "2000000, 1, 64", jnp.bfloat16, False),
        ("rocm", "4992, 2, 64", jnp.bfloat16, False),
    ],
)
def test_auto_chooses_by_platform_and_problem(platform, shape, dtype, is_pallas):
    exported = export.export(jax.jit(attend), platforms=[platform])(
        *shaped(shape, shape, dtype=dtype)
    )
    program = exported.mlir_module()
    assert ("tpu_custom_call" in program) == is_pallas
    assert ("stablehlo.while" in program) != is_pallas
