"""Lowers the Pallas kernels to Mosaic and, under `scripts/test tpu`, compiles them for each chip.

Lowering checks the blocks' shapes and that Mosaic has each operation. Only the compiler checks
layouts and memory.
"""

import functools
import math
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding

import jax_steps
import problems
from trueattn.jax import attention, ring_attention

CHIPS = ("v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1")
needs_libtpu = pytest.mark.skipif(
    "TRUEATTN_TEST_TPU_COMPILER" not in os.environ, reason="needs libtpu: see docs/tpu.md"
)
WIDE = {"dtype": "bfloat16", "dim": 128, "v_dim": 128, "heads": 2, "kv_heads": 2, "batch": (2,)}


def variant(options=(), q_len=1024, kv_len=1024, bias=None, **sizes):
    def make():
        arguments = problems.problem(options, q_len=q_len, kv_len=kv_len, **WIDE | sizes)
        return arguments | ({} if bias is None else {"bias": np.zeros(bias, np.float32)})

    return make


VARIANTS = {
    "plain": variant(),
    "every option": variant(jax_steps.EVERY_OPTION, 700, 1100, kv_heads=1),
    "float32": variant(jax_steps.EVERY_OPTION, 700, 1100, dtype="float32", dim=40, v_dim=72),
    "4173 keys": variant(["causal"], 4173, 4173, dim=64, v_dim=64),
    "one short tile": variant(jax_steps.EVERY_OPTION, 19, 77, dim=20, v_dim=1),
    "one query": variant(["kv_lengths", "causal", "dropout", "alibi_slopes"], 1, kv_heads=1),
    "one key": variant(["bias", "segments"], kv_len=1),
    "widest heads": variant(["bias"], 300, 300, dtype="float32", dim=1024, v_dim=1024),
    "bias of keys": variant(bias=(2, 1, 1, 1024)),
    "bias of queries": variant(["q_positions", "causal"], bias=(1024, 1)),
    "bias of heads": variant(bias=(2, 1, 1), batch=(2, 1, 2, 2)),
}


@pytest.fixture(params=["lowering", *[pytest.param(x, marks=needs_libtpu) for x in CHIPS]])
def build(request):
    """Gives a step's text, given how its arrays are split over a mesh of the first chips."""
    is_lowering = request.param == "lowering"

    def build(function, arrays, cotangents, options, chips=1, **splits):
        # With explicit axes the lowering shows the collectives.
        shape, names = (min(chips, 2), max(chips // 2, 1)), ("x", "y")
        if is_lowering:
            mesh = Mesh(
                np.reshape(jax.devices("cpu")[:chips], shape), names, (AxisType.Explicit,) * 2
            )
        else:
            devices = topologies.get_topology_desc(request.param, platform="tpu").devices
            mesh = Mesh(np.reshape(devices[:chips], shape), names)

        def types(arrays):
            specs = jax_steps.specs_of(arrays, mesh, **splits)
            return {
                name: jax.ShapeDtypeStruct(
                    x.shape, x.dtype, sharding=NamedSharding(mesh, specs[name])
                )
                for name, x in arrays.items()
            }

        step = jax.jit(jax_steps.step_of(function, options))
        lowered = step.trace(types(arrays), types(cotangents)).lower(lowering_platforms=("tpu",))
        program = (lowered if is_lowering else lowered.compile()).as_text()
        assert program.count("tpu_custom_call") >= 2
        return program

    return build


def parts(arguments):
    arrays, options = jax_steps.separate(arguments)
    return arrays, jax_steps.cotangents(arguments), options


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(build, name):
    build(attention, *parts(VARIANTS[name]()))


def test_in_64_bit_mode(build):
    arguments = VARIANTS["every option"]()
    for name in ("q_offset", "kv_lengths", "q_segment_ids"):
        arguments[name] = arguments[name].astype(np.int64)
    with jax.enable_x64(True):
        build(attention, *parts(arguments))


def shapes_only(length, bias=None, heads=4):
    tokens = jax.ShapeDtypeStruct((2, length, heads, 128), jnp.bfloat16)
    arrays = dict.fromkeys("qkv", tokens)
    arrays |= {} if bias is None else {"bias": jax.ShapeDtypeStruct(bias, jnp.bfloat16)}
    return arrays, {"out": tokens, "lse": jax.ShapeDtypeStruct((2, heads, length), jnp.float32)}


@pytest.mark.parametrize("splits", [{"B": "x", "H": "y", "G": "y"}, {"B": "x", "T": "y"}])
def test_4992_keys_with_a_bias_on_four_chips(build, splits):
    options = {"dropout": 0.1, "seed": 1}
    program = build(attention, *shapes_only(4992, (4, 4992, 4992)), options, chips=4, **splits)
    assert not re.search("all.gather|all.to.all", program)


def test_a_ring(build):
    ring = functools.partial(ring_attention, axis_name="y", order="zigzag")
    program = build(ring, *shapes_only(4992), {"causal": True}, chips=4, B="x", T="y", S="y")
    assert re.search("collective.permute", program)
    assert not re.search("all.gather", program)


def test_a_long_step_holds_no_array_of_scores(build):
    length, options = 32768, {"causal": True, "dropout": 0.1, "seed": 1}
    program = build(attention, *shapes_only(length, (length,), heads=2), options)
    shapes = re.findall(r"tensor<((?:\d+x)+)|\w\[([\d,]+)\]", program)
    largest = max(math.prod(map(int, re.findall(r"\d+", "".join(x)))) for x in shapes)
    assert largest == 2 * length * 2 * 128
