"""The CUDA runtime under JAX: command buffers and several GPUs."""

import jax
import pytest

import jax_steps
import problems
from trueattn.jax import attention

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpus():
    try:
        return jax.devices("cuda")
    except RuntimeError as error:
        pytest.skip(f"JAX has no CUDA plugin: {error}")


def make_problem(seed):
    sizes = {"q_len": 200, "kv_len": 200, "dim": 64, "v_dim": 64}
    arguments = problems.problem(("bias", "causal"), seed=seed, dtype="bfloat16", **sizes)
    return arguments | {"dropout": 0.25, "seed": 7}


def inputs_on(gpu, arguments):
    return jax.device_put((jax_steps.separate(arguments)[0], jax_steps.cotangents(arguments)), gpu)


def make_step(**compiler_options):
    step = jax_steps.step_of(attention, jax_steps.separate(make_problem(0))[1])
    return jax.jit(step, compiler_options=compiler_options)


def test_a_command_buffer_follows_new_arguments(gpus):
    captured = make_step(
        xla_gpu_enable_command_buffer="FUSION,CUSTOM_CALL", xla_gpu_graph_min_graph_size=1
    )
    plain = make_step(xla_gpu_enable_command_buffer="")
    # Keeping the inputs gives each call other addresses than those that were recorded.
    calls = [inputs_on(gpus[0], make_problem(seed)) for seed in range(3)]
    for seed in (0, 0, 1, 2, 0):
        results = jax.device_get(captured(*calls[seed]))
        jax_steps.assert_right(results, make_problem(seed))
        jax_steps.assert_same_bits(results, plain(*calls[seed]), results)


def test_every_gpu_at_once(gpus):
    step, arguments = make_step(), make_problem(0)
    pending = [step(*inputs_on(gpu, arguments)) for gpu in gpus]
    for gpu, results in zip(gpus, pending, strict=True):
        assert results["out"].devices() == {gpu}
        jax_steps.assert_right(jax.device_get(results), arguments)
