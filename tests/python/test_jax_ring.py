"""ring_attention on up to four CPUs or GPUs, merge_attention, and zigzag order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_steps
import problems
from jax_steps import EVERY_OPTION, assert_collectives, collectives, sharder, specs_of
from trueattn._distributed.layout import Ring
from trueattn.jax import attention, from_zigzag, merge_attention, ring_attention, to_zigzag

orders = pytest.mark.parametrize("order", ["contiguous", "zigzag"])
kinds = pytest.mark.parametrize("kind", ["auto", "explicit"])
on_cpus = jax_steps.Meshes(jax.devices("cpu"))
on_whole_arrays = functools.partial(ring_attention, axis_name="ring")


def in_shard_map(mesh, **splits):
    def function(**arguments):
        arrays = {name: x for name, x in arguments.items() if isinstance(x, jax.Array)}
        batch = (splits.get("B"),) * (arrays["q"].ndim - 3)

        def on_shard(shards):
            if "B" in splits:
                first, *others = arguments["dropout_origin"]
                first += jax.lax.axis_index(splits["B"]) * len(shards["q"])
                shards["dropout_origin"] = (first, *others)
            return ring_attention(**arguments | shards, axis_name="ring")

        return jax.shard_map(
            on_shard,
            mesh=mesh,
            in_specs=(specs_of(arrays, mesh, T="ring", S="ring", **splits),),
            axis_names={"ring", *splits.values()},
            out_specs=(PartitionSpec(*batch, "ring"), PartitionSpec(*batch, None, "ring")),
        )(arrays)

    return function


def in_zigzag_order(ring, devices):
    """Takes and returns arrays in natural order, of any length."""

    def function(**arguments):
        q_len, kv_len = (arguments[name].shape[-3] for name in "qk")
        for name, x in arguments.items():
            letters = jax_steps.axis_letters(name, x.ndim) if isinstance(x, jax.Array) else ""
            for axis, letter in enumerate(letters):
                if letter in "TSK" and x.shape[axis] != 1:
                    arguments[name] = to_zigzag(arguments[name], devices, axis=axis)
        out, lse = ring(**{"kv_lengths": kv_len} | arguments, order="zigzag")
        restore = functools.partial(from_zigzag, devices=devices, length=q_len)
        return restore(out, axis=-3), restore(lse, axis=-1)

    return function


def check(ring, arguments, mesh, order="contiguous", **splits):
    function = in_zigzag_order(ring, mesh.shape["ring"]) if order == "zigzag" else ring
    with jax.set_mesh(mesh):
        results, program = jax_steps.run(function, arguments, sharder(mesh, **splits))
    jax_steps.assert_right(results, arguments)
    return results, collectives(program)


@orders
@pytest.mark.parametrize(
    "devices, dtype", [(1, "float32"), (2, "float16"), (3, "float64"), (4, "bfloat16")]
)
def test_every_option_in_shard_map(make_mesh, order, devices, dtype):
    mesh = make_mesh(ring=devices)
    arguments = problems.problem(EVERY_OPTION, dtype=dtype, q_len=48, kv_len=72)
    check(in_shard_map(mesh), arguments, mesh, order)


@pytest.mark.parametrize("seed", range(8))
def test_random_problem_of_any_length(make_mesh, seed):
    mesh = make_mesh(ring=4)
    if seed < 4:
        check(on_whole_arrays, problems.random_problem(seed), mesh)
    else:
        check(in_shard_map(mesh), problems.random_problem(seed), mesh, "zigzag")


@pytest.mark.parametrize("q_len, kv_len", [(1, 9), (3, 2), (0, 5), (5, 0)])
def test_fewer_tokens_than_devices(make_mesh, q_len, kv_len):
    arguments = problems.problem(["bias", "sinks", "causal"], q_len=q_len, kv_len=kv_len)
    check(on_whole_arrays, arguments, make_mesh(ring=4))


@orders
@pytest.mark.parametrize("shape", [(2, 1, 1, 16), (16, 1), ()], ids=str)
def test_bias_shared_by_queries_or_keys(make_mesh, order, shape):
    mesh = make_mesh(ring=4)
    bias = np.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
    arguments = problems.problem(["q_positions", "causal"], q_len=16, kv_len=16) | {"bias": bias}
    check(in_shard_map(mesh), arguments, mesh, order)


def test_positions_at_the_ends_of_int64_do_not_wrap_around(make_mesh):
    q, k, v = problems.problem(q_len=8, kv_len=8).values()
    with jax.enable_x64(True), jax.set_mesh(make_mesh(ring=2)):
        after = on_whole_arrays(q, k, v, causal=True, q_offset=2**63 - 1)
        before = on_whole_arrays(q, k, v, causal=True, q_positions=np.full(8, -(2**63)))
    np.testing.assert_allclose(after, attention(q, k, v), atol=1e-5)
    np.testing.assert_array_equal(before, 0)


def test_a_nan_query_has_a_nan_lse(make_mesh):
    q, k, v = problems.problem(batch=(), q_len=4, kv_len=4).values()
    q[1] = np.nan
    with jax.set_mesh(make_mesh(ring=2)):
        _, lse = on_whole_arrays(q, k, v, return_lse=True)
    assert np.isnan(lse)[:, 1].all()


def test_a_hugely_negative_bias_row_averages_its_values(make_mesh):
    """Four shards have 4, 4, 1 and 0 keys, which an LSE beside -1e9 could not tell."""
    zeros, v = np.zeros((16, 1, 1), np.float32), np.arange(16, dtype=np.float32).reshape(16, 1, 1)

    def mean(v):
        return on_whole_arrays(zeros, zeros, v, bias=np.float32(-1e9), kv_lengths=9).mean()

    with jax.set_mesh(make_mesh(ring=4)):
        value, gradient = jax.value_and_grad(mean)(v)
    np.testing.assert_allclose(value, 4, rtol=1e-6)
    np.testing.assert_allclose(gradient.ravel(), [1 / 9] * 9 + [0] * 7, rtol=1e-6)


@pytest.mark.parametrize(
    "kind, manual",
    [("auto", None), ("explicit", None), ("auto", {}), ("explicit", {"B": "data"})],
    ids=["whole, auto", "whole, explicit", "shard_map of the ring", "shard_map of both"],
)
def test_with_a_sharded_batch_nothing_is_gathered(make_grid, kind, manual):
    mesh = make_grid(kind, data=2, ring=2)
    arguments = problems.problem(EVERY_OPTION, q_len=24, kv_len=24)
    ring = on_whole_arrays if manual is None else in_shard_map(mesh, **manual)
    results, found = check(ring, arguments, mesh, B="data", T="ring", S="ring")
    assert_collectives(found, mesh, {"collective-permute": None, "all-reduce": None})
    assert mesh.shape["ring"] == 1 or "collective-permute" in found
    if mesh.devices.flat[0].platform == "cpu" and mesh.size == 4:
        assert set(found["all-reduce"]) == {(4,), (4, 12, 24)}
    again, _ = check(ring, arguments, mesh, B="data", T="ring", S="ring")
    jax_steps.assert_same_bits(again, results, results)


def test_explicit_axes_with_a_length_that_they_do_not_divide(make_grid):
    mesh = make_grid("explicit", model=2, ring=2)
    check(on_whole_arrays, problems.problem(EVERY_OPTION), mesh, H="model", G="model")


def test_under_strict_promotion_rules(make_mesh):
    mesh = make_mesh(ring=2)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        check(on_whole_arrays, problems.problem(["causal", "dropout"]), mesh, "zigzag")


def test_under_vmap_and_remat(make_mesh):
    @jax.checkpoint
    def mapped(q, k, v, bias):
        options = {"bias": bias, "causal": True, "return_lse": True}
        return jax.vmap(functools.partial(on_whole_arrays, **options))(q, k, v)

    arguments = problems.problem(["bias", "causal"], batch=(3, 2))
    check(lambda causal, return_lse, **arrays: mapped(**arrays), arguments, make_mesh(ring=4))


@pytest.mark.parametrize("wanted", ["q", "v", "bias", "sinks"])
def test_one_gradient_alone(make_mesh, wanted):
    arguments = problems.problem(["bias", "sinks"])
    d_out, _ = problems.cotangents(arguments)
    gradient = jax.grad(lambda x: (on_whole_arrays(**arguments | {wanted: x}) * d_out).sum())
    with jax.set_mesh(make_mesh(ring=3)):
        result = np.asarray(jax.jit(gradient)(arguments[wanted]))
    problems.assert_matches_reference({wanted: result}, arguments, d_out)


def test_memory_falls_as_devices_double():
    def bytes_per_device(devices):
        mesh = on_cpus(ring=devices)
        sharding = NamedSharding(mesh, PartitionSpec("ring"))
        x = jax.ShapeDtypeStruct((2**17, 2, 64), np.float32, sharding=sharding)
        ring = functools.partial(on_whole_arrays, causal=True, order="zigzag")
        step = jax.grad(lambda *qkv: (ring(*qkv) ** 2).sum(), (0, 1, 2))
        memory = jax.jit(step).lower(x, x, x).compile().memory_analysis()
        return (
            memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        )

    assert bytes_per_device(4) <= 0.6 * bytes_per_device(2)


@pytest.mark.parametrize(
    "change, error, words",
    [
        ({"axis_name": "rows"}, ValueError, "axis_name is 'rows'"),
        ({"order": "striped"}, ValueError, "order is 'striped'"),
        ({"order": "zigzag"}, ValueError, "q has .* tokens.*to_zigzag"),
        ({"bias": np.zeros((1, 5), np.float32)}, ValueError, "bias"),
        ({"is_causal": True}, TypeError, "is_causal"),
    ],
)
@pytest.mark.parametrize("manual", [False, True], ids=["whole", "shard_map"])
def test_bad_input(manual, change, error, words):
    def call(x):
        return ring_attention(x, x, x, **{"axis_name": "ring"} | change)

    spec = PartitionSpec("ring")
    with jax.set_mesh(on_cpus(ring=4)), pytest.raises(error, match=words):
        function = jax.shard_map(call, in_specs=spec, out_specs=spec) if manual else call
        jax.eval_shape(function, jnp.zeros((20, 1, 4)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_merged_parts_equal_the_whole(dtype):
    def in_parts(k, v, sinks=None, q_offset=0, **options):
        parts = [
            attention(
                k=k[:, start:stop],
                v=v[:, start:stop],
                sinks=None if start else sinks,
                q_offset=q_offset - start,
                **options,
            )
            for start, stop in ((0, 4), (4, 15), (15, 19))
        ]
        return merge_attention(*zip(*parts, strict=True))

    # Some rows see nothing in one part, and some nothing in any.
    for options in (["causal", "sinks"], ["causal", "q_lengths"]):
        arguments = problems.problem(options, dtype=dtype)
        jax_steps.assert_right(jax_steps.run(in_parts, arguments)[0], arguments)


@pytest.mark.parametrize(
    "outs, lses, error, words",
    [
        ([], [], ValueError, "at least 1"),
        ([np.zeros((3, 2, 4))] * 2, [np.zeros((2, 3))], ValueError, "same number"),
        ([np.zeros((3, 2, 4))], [np.zeros((3, 2))], ValueError, r"lses\[0\] has shape \(3, 2\)"),
        ([np.zeros((3, 2, 4), np.int32)], [np.zeros((2, 3))], TypeError, r"outs\[0\].*int32"),
    ],
)
def test_merge_names_bad_input(outs, lses, error, words):
    with pytest.raises(error, match=words):
        merge_attention(outs, lses)


def test_zigzag_order_pads_and_returns():
    tokens = jnp.arange(1, 11)
    dealt = to_zigzag(tokens, 3, axis=0)
    assert dealt.tolist() == [1, 2, 0, 0, 3, 4, 9, 10, 5, 6, 7, 8]
    assert from_zigzag(dealt, 3, axis=-1, length=10).tolist() == tokens.tolist()
    with pytest.raises(ValueError, match="multiple of 6"):
        from_zigzag(tokens, 3, axis=0)
    with pytest.raises(ValueError, match="axis is 1"):
        to_zigzag(tokens, 3, axis=1)


@kinds
def test_zigzag_order_of_a_sharded_axis(make_mesh, kind):
    tokens = np.arange(12)
    sharded = jax.device_put(tokens, NamedSharding(make_mesh(kind, x=4), PartitionSpec("x")))
    dealt = to_zigzag(sharded, 4, axis=0)
    np.testing.assert_array_equal(dealt, to_zigzag(tokens, 4, axis=0))
    np.testing.assert_array_equal(from_zigzag(dealt, 4, axis=0, length=11), tokens[:11])


def test_zigzag_gives_every_device_the_same_causal_work_in_every_step():
    def tokens(rank):
        chunks = Ring(4, "zigzag").chunks(rank, 6)
        return np.concatenate([np.arange(first, first + size) for first, _, size in chunks])

    for step in range(4):
        pairs = {(tokens((rank - step) % 4) <= tokens(rank)[:, None]).sum() for rank in range(4)}
        assert len(pairs) == 1
