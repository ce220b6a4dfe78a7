"""trueattn.jax.attention on several CPUs or GPUs, with batch, heads or queries sharded."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_steps
import problems
from jax_steps import EVERY_OPTION, assert_collectives, collectives, sharder, specs_of
from trueattn.jax import attention

PER_ENTRY = ("out", "lse", "q", "k", "v")
kinds = pytest.mark.parametrize("kind", ["auto", "explicit"])


def run_sharded(arguments, mesh, function=attention, **splits):
    results, program = jax_steps.run(function, arguments, sharder(mesh, **splits))
    jax_steps.assert_right(results, arguments)
    return results, collectives(program)


def assert_bits_of_one_device(results, arguments):
    jax_steps.assert_same_bits(results, jax_steps.run(attention, arguments)[0], PER_ENTRY)


@kinds
@pytest.mark.parametrize("dtype, context", [("float32", False), ("bfloat16", True)])
def test_batch_and_heads_sum_only_what_they_share(make_grid, kind, dtype, context):
    arguments = problems.problem(EVERY_OPTION, dtype=dtype, batch=(4,), kv_len=23)
    mesh = make_grid(kind, data=2, model=2)
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        results, found = run_sharded(arguments, mesh, B="data", H="model", G="model")
    assert_collectives(found, mesh, {"all-reduce": [(2,), (2, 19, 23)]})
    assert_bits_of_one_device(results, arguments)


@kinds
@pytest.mark.parametrize("splits", [{"B": ("y", "x")}, {"A": "y", "B": "x"}], ids=str)
def test_any_batch_axis_needs_no_collective(make_grid, kind, splits):
    arguments = problems.problem(["dropout", "kv_lengths"], batch=(2, 4))
    results, found = run_sharded(arguments, make_grid(kind, x=2, y=2), **splits)
    assert found == {}
    assert_bits_of_one_device(results, arguments)


def test_4992_keys_with_a_bias_under_data_parallelism(make_mesh):
    sizes = {"batch": (4,), "q_len": 70, "kv_len": 4992, "heads": 2, "dim": 32, "v_dim": 32}
    arguments = problems.problem(["bias", "segments", "dropout"], dtype="bfloat16", **sizes)
    mesh = make_mesh(data=4)
    results, found = run_sharded(arguments, mesh, B="data")
    assert_collectives(found, mesh, {"all-reduce": [(2, 70, 4992)]})
    assert_bits_of_one_device(results, arguments)


@kinds
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_more_devices_than_key_heads(make_mesh, kind, kv_heads):
    mesh = make_mesh(kind, model=4)
    if kv_heads >= mesh.size:
        pytest.skip("needs four GPUs")
    arguments = problems.problem(["dropout", "bias"], heads=8, kv_heads=kv_heads)
    _, found = run_sharded(arguments, mesh, H="model")
    assert_collectives(found, mesh, {"all-reduce": None})


@kinds
def test_heads_that_straddle_groups_are_gathered(make_mesh, kind):
    arguments = problems.problem(["dropout"], heads=12, kv_heads=3)
    run_sharded(arguments, make_mesh(kind, model=4), H="model")


@kinds
@pytest.mark.parametrize(
    "options",
    [EVERY_OPTION, ("q_positions", "window"), ("causal",)],
    ids=["all", "positions", "causal"],
)
def test_queries(make_grid, kind, options):
    arguments = problems.problem(options, q_len=24, kv_len=24)
    mesh = make_grid(kind, data=2, rows=2)
    _, found = run_sharded(arguments, mesh, B="data", T="rows")
    assert_collectives(found, mesh, {"all-reduce": None})


def test_queries_at_positions_beyond_int32(make_mesh):
    arguments = problems.problem(q_len=24, kv_len=24)
    arguments |= {"q_offset": 2**31 - 10, "window": (2**31 - 5, None)}
    run_sharded(arguments, make_mesh(rows=4), T="rows")


@kinds
def test_sharded_keys_are_gathered(make_mesh, kind):
    arguments = problems.problem(EVERY_OPTION, q_len=24, kv_len=24)
    _, found = run_sharded(arguments, make_mesh(kind, rows=4), T="rows", S="rows")
    assert "all-gather" in found


@pytest.mark.parametrize("spec", [PartitionSpec("x"), PartitionSpec(None, "x")], ids=str)
def test_shardings_that_do_not_divide(make_mesh, spec):
    mesh = make_mesh(x=4)

    def constrained(q, **arguments):
        return attention(
            jax.lax.with_sharding_constraint(q, NamedSharding(mesh, spec)), **arguments
        )

    run_sharded(problems.problem(EVERY_OPTION, batch=(3,)), mesh, constrained)


@kinds
def test_no_keys(make_mesh, kind):
    run_sharded(problems.problem(["sinks"], batch=(4,), kv_len=0), make_mesh(kind, x=4), B="x")


@kinds
def test_vmap_over_a_sharded_axis(make_grid, kind):
    arguments = problems.problem(["bias", "causal"], batch=(4, 2))
    mesh, splits = make_grid(kind, data=2, model=2), {"A": "data", "H": "model", "G": "model"}

    def mapped(q, k, v, **options):
        return jax.vmap(lambda *qkv: attention(*qkv, **options))(q, k, v)

    with jax.set_mesh(mesh):
        results, found = run_sharded(arguments, mesh, mapped, **splits)
        assert_collectives(found, mesh, {"all-reduce": [(2, 19, 19)]})

        arrays, options = jax_steps.separate(arguments)
        arrays, cotangents = map(sharder(mesh, **splits), (arrays, jax_steps.cotangents(arguments)))
        axes = ({"q": 0, "k": 0, "v": 0, "bias": None}, 0)
        each = jax.jit(jax.vmap(jax_steps.step_of(attention, options), axes))
        each = each.lower(arrays, cotangents).compile(jax_steps.QUICK_COMPILE)
        assert collectives(each.as_text()) == {}
        separate = jax.device_get(each(arrays, cotangents))
    jax_steps.assert_same_bits(separate, results, PER_ENTRY)
    np.testing.assert_allclose(separate["bias"].sum(0), results["bias"], atol=1e-5)


@kinds
def test_eager_results_are_sharded_like_q(make_grid, kind):
    arguments = problems.problem(batch=(4,))
    arrays = sharder(make_grid(kind, data=2, model=2), B="data", H="model", G="model")(arguments)
    out = attention(**arrays)
    assert out.sharding.is_equivalent_to(arrays["q"].sharding, 4)
    np.testing.assert_array_equal(out, attention(**arguments))


def test_an_input_that_is_marked_reduced_and_one_that_is_unreduced(make_mesh):
    arguments = problems.problem(["bias"], batch=(4,))
    mesh = make_mesh("explicit", data=4)

    def marked(bias, **others):
        return attention(bias=jax.reshard(bias, PartitionSpec(reduced={"data"})), **others)

    def pending(x):
        q = jnp.einsum("bthd,bthd->thd", x, x, out_sharding=PartitionSpec(unreduced={"data"}))
        return attention(q, q, q)

    with jax.set_mesh(mesh):
        run_sharded(arguments, mesh, marked, B="data")
        with pytest.raises(ValueError, match="q is unreduced"):
            jax.eval_shape(pending, sharder(mesh, B="data")(arguments)["q"])


def in_shard_map(mesh, manual, check_vma=True, **splits):
    """Attention on shards, which tells each where it lies."""

    def function(dropout_origin, return_lse, **arguments):
        arrays = {name: x for name, x in arguments.items() if isinstance(x, jax.Array)}

        def on_shard(shards):
            sizes = dict(zip("BTH", shards["q"].shape, strict=False))
            first = {x: jax.lax.axis_index(splits[x]) * sizes[x] for x in sizes if x in splits}
            origin = [at + first.get(x, 0) for at, x in zip(dropout_origin, "BHTS", strict=True)]
            if "T" in first:
                shards["q_offset"] += first["T"]
                shards["q_lengths"] -= first["T"]
            return attention(**arguments | shards, dropout_origin=origin, return_lse=return_lse)

        batch, queries, heads = (splits.get(letter) for letter in "BTH")
        return jax.shard_map(
            on_shard,
            mesh=mesh,
            in_specs=(specs_of(arrays, mesh, **splits),),
            out_specs=(PartitionSpec(batch, queries, heads), PartitionSpec(batch, heads, queries)),
            axis_names=manual,
            check_vma=check_vma,
        )(arrays)

    return function


@kinds
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_over_batch_and_heads(make_grid, kind, check_vma):
    arguments = problems.problem(EVERY_OPTION, batch=(4,))
    mesh, splits = make_grid(kind, data=2, model=2), {"B": "data", "H": "model", "G": "model"}
    function = in_shard_map(mesh, {"data", "model"}, check_vma, **splits)
    results, found = run_sharded(arguments, mesh, function, **splits)
    assert_collectives(found, mesh, {"all-reduce": [(2,), (2, 19, 19)]})
    assert_bits_of_one_device(results, arguments)


def test_shard_map_over_queries(make_mesh):
    arguments = problems.problem(EVERY_OPTION, q_len=24)
    mesh = make_mesh(rows=4)
    run_sharded(arguments, mesh, in_shard_map(mesh, {"rows"}, T="rows"), T="rows")


@kinds
def test_shard_map_over_some_axes_leaves_the_others_sharded(make_grid, kind):
    arguments = problems.problem(EVERY_OPTION, batch=(4,))
    mesh = make_grid(kind, data=2, model=2)
    function = in_shard_map(mesh, {"model"}, H="model", G="model")
    with jax.set_mesh(mesh):
        results, found = run_sharded(arguments, mesh, function, B="data", H="model", G="model")
    assert_bits_of_one_device(results, arguments)
    # JAX itself gathers explicit axes on the way into such a shard_map.
    if kind == "auto":
        assert_collectives(found, mesh, {"all-reduce": None})


def test_shard_map_that_leaves_two_automatic_axes(make_mesh):
    if len(make_mesh.devices) < 4:
        pytest.skip("two axes need four GPUs")
    arguments = problems.problem(EVERY_OPTION, batch=(4,), q_len=24)
    mesh = make_mesh(rows=1, model=2, data=2)
    function = in_shard_map(mesh, {"rows"}, T="rows")
    with jax.set_mesh(mesh):
        run_sharded(arguments, mesh, function, B="data", H="model", G="model")
