"""Attention on DTensors against one device. Each test has a part that all four ranks run."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import problems
from torch_support import assert_same_bits, check, differentiate, to_torch
from trueattn.torch import attention, from_zigzag, ring_attention, to_zigzag

BATCH, TOKENS, HEADS = Shard(0), Shard(1), Shard(2)
EVERYTHING = tuple(option for option in problems.OPTIONS if option != "q_positions")


@functools.cache
def mesh(dimensions):
    return init_device_mesh("cpu", (4,) if dimensions == 1 else (2, 2))


def shard(tensor, placements):
    return distribute_tensor(tensor, mesh(len(placements)), placements, src_data_rank=None)


def sharded(function, placements):
    """`function` on whole tensors, of which it shards q, k and v. The others stay plain."""

    def place(tensor):
        whole = DTensor.from_local(tensor, mesh(len(placements)), [Replicate()] * len(placements))
        return whole.redistribute(placements=placements)

    def run(q, k, v, **options):
        return tuple(x.full_tensor() for x in function(place(q), place(k), place(v), **options))

    return run


def compiled_attention(dynamic=False):
    return torch.compile(attention, fullgraph=True, backend="aot_eager", dynamic=dynamic)


def match_one_device(placements, options, sizes):
    check(sharded(attention, placements), problems.problem(options, **sizes))


@pytest.mark.parametrize(
    ("placements", "sizes"),
    [
        ([BATCH], {"batch": (6,)}),
        ([BATCH], {"batch": (1,)}),
        ([TOKENS], {}),
        ([TOKENS], {"q_len": 1, "kv_len": 40}),
        ([TOKENS, TOKENS], {"q_len": 5}),
        ([HEADS], {"heads": 8, "kv_heads": 4}),
        ([HEADS], {"heads": 8, "kv_heads": 2}),
        ([HEADS], {"heads": 7, "kv_heads": 7}),
        ([HEADS], {"heads": 12, "kv_heads": 3}),
        ([HEADS], {"heads": 2, "kv_heads": 2}),
        ([Shard(3)], {}),
        ([BATCH, TOKENS], {"batch": (3,)}),
        ([HEADS, TOKENS], {"kv_heads": 1}),
        ([Replicate(), HEADS], {}),
        ([Shard(1), Shard(0)], {"batch": (3, 5)}),
    ],
    ids=str,
)
def test_any_sharding_with_every_option(on_four_ranks, placements, sizes):
    on_four_ranks(match_one_device, placements, EVERYTHING, sizes)


@pytest.mark.parametrize("options", [("causal",), ("q_positions", "window", "dropout")])
def test_sharded_queries_keep_their_positions(on_four_ranks, options):
    on_four_ranks(match_one_device, [TOKENS], options, {"q_len": 30, "kv_len": 30})


def see_all_keys_from_the_largest_offset():
    q, k, v = to_torch(problems.problem()).values()
    for offset in (2**63 - 1, torch.tensor(2**63 - 1)):
        out, _ = sharded(attention, [TOKENS])(
            q, k, v, causal=True, q_offset=offset, return_lse=True
        )
        torch.testing.assert_close(out, attention(q, k, v))


def test_the_largest_offset_does_not_wrap_around(on_four_ranks):
    on_four_ranks(see_all_keys_from_the_largest_offset)


def match_in_a_ring(placements, sizes, bias_index, compiled=False):
    arguments = problems.problem(EVERYTHING, **sizes)
    function = ring_attention
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    check(sharded(function, placements), arguments | {"bias": arguments["bias"][bias_index]})


@pytest.mark.parametrize(
    ("placements", "sizes", "bias_index"),
    [
        ([TOKENS], {"q_len": 20, "kv_len": 24}, ...),
        ([TOKENS], {"q_len": 13, "kv_len": 13}, ...),
        ([TOKENS], {"q_len": 1, "kv_len": 9}, ...),
        ([TOKENS], {"q_len": 9, "kv_len": 1}, ...),
        ([TOKENS], {}, (0, 0)),
        ([TOKENS], {}, (..., slice(1))),
        ([HEADS, TOKENS], {"kv_heads": 1}, ...),
        ([Shard(2), Shard(1)], {"batch": (2, 3)}, ...),
    ],
    ids=str,
)
def test_a_ring_takes_any_length(on_four_ranks, placements, sizes, bias_index):
    on_four_ranks(match_in_a_ring, placements, sizes, bias_index)


def test_a_compiled_ring(on_four_ranks):
    on_four_ranks(match_in_a_ring, [BATCH, TOKENS], {}, ..., True)


def match_in_zigzag_order():
    def run(q, k, v, **options):
        dealt = [to_zigzag(x, 4, axis=1) for x in (q, k, v)]
        out, lse = sharded(ring_attention, [TOKENS])(
            *dealt, order="zigzag", kv_lengths=19, **options
        )
        return from_zigzag(out, 4, axis=1, length=19), from_zigzag(lse, 4, axis=2, length=19)

    check(run, problems.problem(("causal", "sinks", "dropout")))


def test_a_ring_in_zigzag_order(on_four_ranks):
    on_four_ranks(match_in_zigzag_order)


def match_when_compiled(placements, dynamic):
    options = ("causal", "q_lengths", "dropout") if dynamic else EVERYTHING
    for q_len in (19, 26) if dynamic else (19,):
        run = sharded(compiled_attention(dynamic), placements)
        check(run, problems.problem(options, q_len=q_len, kv_len=q_len))


@pytest.mark.parametrize(
    ("placements", "dynamic"), [([BATCH, HEADS], False), ([TOKENS], True)], ids=str
)
def test_compiled(on_four_ranks, placements, dynamic):
    on_four_ranks(match_when_compiled, placements, dynamic)


def keep_bits_and_gather_nothing(placements, sizes, bias_placements):
    arguments = problems.problem(
        ("bias", "causal", "dropout"), dtype="bfloat16", batch=(4,), **sizes
    )
    tensors, (d_out, d_lse) = to_torch(arguments), to_torch(problems.cotangents(arguments))
    expected = differentiate(attention, tensors, d_out, d_lse)
    tensors |= {name: shard(tensors[name], placements) for name in "qkv"}
    tensors["bias"] = shard(tensors["bias"], bias_placements)
    rows = [Shard(1) if placement == HEADS else placement for placement in placements]
    with CommDebugMode() as collectives:
        results = differentiate(attention, tensors, shard(d_out, placements), shard(d_lse, rows))
    assert collectives.get_comm_counts() == {torch.ops.c10d_functional.all_reduce: 1}
    assert results["out"].placements == results["k"].placements == tuple(placements)
    whole = {name: result.full_tensor() for name, result in results.items()}
    error = (whole.pop("bias").float() - expected["bias"].float()).norm()
    assert error <= problems.TOLERANCES["bfloat16"] * expected.pop("bias").float().norm()
    assert_same_bits(whole, expected)


def test_batch_and_heads_keep_the_bits_and_sum_only_the_bias(on_four_ranks):
    on_four_ranks(
        keep_bits_and_gather_nothing, [BATCH, HEADS], {"q_len": 70}, [Replicate(), Shard(0)]
    )


def test_4992_keys_with_a_bias_under_data_parallelism(on_four_ranks):
    on_four_ranks(
        keep_bits_and_gather_nothing, [BATCH], {"q_len": 40, "kv_len": 4992}, [Replicate()]
    )


def share_the_first_ranks_seed(compiled):
    tensors = to_torch(problems.problem())
    torch.manual_seed(0)
    expected = attention(**tensors, dropout=0.5)
    function = compiled_attention() if compiled else attention
    torch.manual_seed(dist.get_rank())
    out = function(
        **{name: shard(x, [Replicate(), HEADS]) for name, x in tensors.items()}, dropout=0.5
    )
    assert_same_bits(out.full_tensor(), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_ranks_share_a_drawn_seed(on_four_ranks, compiled):
    on_four_ranks(share_the_first_ranks_seed, compiled)


def sum_partial_inputs():
    q, k, v = to_torch(problems.problem()).values()
    own = q if dist.get_rank() == 1 else torch.zeros_like(q)
    out = attention(DTensor.from_local(own, mesh(1), [Partial()]), k, v)
    assert_same_bits(out.full_tensor(), attention(q, k, v))


def test_partial_inputs_are_summed(on_four_ranks):
    on_four_ranks(sum_partial_inputs)


def raise_on_every_rank():
    # Each of these would pass for right on the shards.
    q, k = shard(torch.ones(8, 16, 1, 4), [TOKENS]), torch.ones(8, 4, 1, 4)
    with pytest.raises(ValueError, match="q_offset"):
        attention(q, k, k, causal=True)
    with pytest.raises(ValueError, match="bias"):
        attention(shard(torch.ones(8, 16, 1, 4), [BATCH]), k, k, bias=torch.ones(2, 1, 1, 1))
    with pytest.raises(ValueError, match="k is on DeviceMesh"):
        attention(q, shard(k, [BATCH, BATCH]), k)
    with pytest.raises(TypeError, match="k is a DTensor"):
        attention(k, q, q)

    with pytest.raises(ValueError, match="one mesh dimension to shard its tokens"):
        ring_attention(shard(k, [BATCH]), k, k)

    own = torch.ones(1, 6 if dist.get_rank() == 3 else 5, 1, 4)
    q = DTensor.from_local(own, mesh(2), [BATCH, TOKENS])
    with pytest.raises(ValueError, match=r"q is float32 of shape \(2, 10, 1, 4\).* on rank 1 but"):
        attention(q, q, q)


def test_errors_reach_every_rank(on_four_ranks):
    on_four_ranks(raise_on_every_rank)
