"""The Pallas kernels in the interpreter that models a TPU: its memory starts as NaN, a read out of
bounds raises, and two cores share the parallel axes in a random order while races are sought."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

import jax_steps
import problems
import reference
from trueattn._operands import saved_outputs
from trueattn.jax._attention import operands_of
from trueattn.jax._backends.pallas import grid
from trueattn.jax._backends.pallas.backend import PallasBackend
from trueattn.jax._call import Call
from trueattn.jax._distributed.local import Split, run_shard
from trueattn.jax._inputs import read_arguments


@pytest.fixture(autouse=True)
def fresh_interpreter():
    pltpu.reset_tpu_interpret_mode_state()


def run(arguments, seed):
    """The interpreter's callbacks cannot be in a primitive's lowering, so this goes below that."""
    checks = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, random_seed=seed)
    arrays, scalars = read_arguments(arguments)
    call = Call(scalars, (), (), "pallas")

    def one_pass(operands, results):
        this = replace(call, operands=tuple(operands), results=tuple(results))
        compiled = jax.jit(lambda *x: run_shard(this, PallasBackend(checks), Split(), x))
        with jax.enable_x64(True):
            made = jax.device_get(compiled(*operands.values()))
        assert not interpret_pallas_call.races.races_found, "race"
        return dict(zip(results, made, strict=True))

    inputs, saved = operands_of(jax.device_put(arrays), call), saved_outputs(arrays["q"])
    outputs = one_pass(inputs, ("lse", *saved))
    rows = {name: outputs[name] for name in saved}
    rows |= {f"d_{name}": x for name, x in jax_steps.cotangents(arguments).items()}
    trained = [name for name in reference.TRAINABLE if name in inputs]
    gradients = one_pass(inputs | rows, [f"d_{name}" for name in trained])
    results = {name: gradients[f"d_{name}"].reshape(arguments[name].shape) for name in trained}
    return results | {name: outputs[name] for name in ("out", "lse")}


@pytest.mark.parametrize("seed", range(6))
def test_random_problem(seed):
    q_len, kv_len = np.random.default_rng(seed).integers(300, 1100, 2).tolist()
    sizes = {"q_len": q_len, "kv_len": kv_len, "batch": (1 + seed % 2,), "heads": 2}
    dtype = "bfloat16" if seed % 3 else "float32"
    arguments = problems.random_problem(seed, dtype=dtype, kv_heads=1 + seed // 3, **sizes)
    jax_steps.assert_right(run(arguments, seed), arguments)


def test_a_sum_that_two_cores_share_is_noticed(monkeypatch):
    monkeypatch.setattr(grid.Grid, "_count_parallel", lambda self, _: len(self.order))
    arguments = problems.problem(batch=(), heads=1, kv_heads=1, q_len=8, kv_len=1024)
    with pytest.raises(AssertionError, match="race"):
        run(arguments, 0)
