"""Attention on DTensors against one device. Each test has a part that all ranks run."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import layouts
import problems
import reference
from ranks import meshes, own_device
from torch_support import assert_same_bits, check, differentiate, to_torch
from trueattn.torch import (
    _private,
    attention,
    attention_weights,
    from_zigzag,
    packed_attention,
    ring_attention,
    to_zigzag,
)

BATCH, TOKENS, HEADS = Shard(0), Shard(1), Shard(2)
EVERYTHING = tuple(option for option in problems.OPTIONS if option != "q_positions")


def shard(tensor, mesh, placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def sharded(function, mesh, placements):
    """`function` on whole tensors, of which it shards q, k and v. The others stay plain."""

    def place(tensor):
        whole = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        return whole.redistribute(placements=placements)

    def run(q, k, v, **options):
        return tuple(x.full_tensor() for x in function(place(q), place(k), place(v), **options))

    return run


def check_sharded(function, placements, arguments):
    for mesh in meshes(len(placements)):
        check(sharded(function, mesh, placements), arguments, own_device())


def own_problem():
    return to_torch(problems.problem(), own_device())


def compiled_attention(dynamic=False):
    return torch.compile(attention, fullgraph=True, backend="aot_eager", dynamic=dynamic)


def match_one_device(placements, options, sizes):
    check_sharded(attention, placements, problems.problem(options, **sizes))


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
def test_any_sharding_with_every_option(on_ranks, placements, sizes):
    on_ranks(match_one_device, placements, EVERYTHING, sizes)


@pytest.mark.parametrize("options", [("causal",), ("q_positions", "window", "dropout")])
def test_sharded_queries_keep_their_positions(on_ranks, options):
    on_ranks(match_one_device, [TOKENS], options, {"q_len": 30, "kv_len": 30})


def match_when_packed(placements, page_size):
    arguments = layouts.problem(EVERYTHING, batch=(2, 3), kv_len=24)
    convert = functools.partial(to_torch, device=own_device())
    trainable = ("q", "bias", "sinks") if page_size else reference.TRAINABLE
    for mesh in meshes(len(placements)):
        function = layouts.packed(
            sharded(packed_attention, mesh, placements), arguments, torch, convert, page_size
        )
        check(function, arguments, own_device(), trainable)


@pytest.mark.parametrize("page_size", [None, 6])
@pytest.mark.parametrize("placements", [[BATCH, HEADS], [TOKENS]], ids=str)
def test_packed_sequences(on_ranks, placements, page_size):
    on_ranks(match_when_packed, placements, page_size)


def penalise_the_gradient(placements):
    arguments = to_torch(problems.problem(EVERYTHING, dtype="float64"), own_device())
    arguments["scale"] = torch.tensor(0.3, dtype=torch.float64, device=own_device())
    names = (*reference.TRAINABLE, "alibi_slopes", "scale")
    arguments |= {name: arguments[name].double().requires_grad_() for name in names}
    leaves = [arguments[name] for name in names]

    def second_gradients(function):
        out, _ = function(**arguments, return_lse=True)
        firsts = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return firsts, torch.autograd.grad(sum(x.square().sum() for x in firsts), leaves)

    for mesh in meshes(len(placements)):
        ours = second_gradients(sharded(attention, mesh, placements))
        torch.testing.assert_close(ours, second_gradients(attention))


@pytest.mark.parametrize("placements", [[BATCH, HEADS], [TOKENS]], ids=str)
def test_second_derivatives(on_ranks, placements):
    on_ranks(penalise_the_gradient, placements)


def refuse_what_would_lose_derivatives():
    x = shard(torch.ones(1, 4, 4, 4, device=own_device()), meshes(1)[0], [HEADS])
    calls = [(lambda q: attention(q, q, q), x), (lambda q: attention(q, x, x), x)]
    for name, shape in (("bias", (4, 4)), ("scale", ())):
        option = torch.ones(shape, device=own_device())
        calls.append((lambda value, name=name: attention(x, x, x, **{name: value}), option))
    for function, value in calls:
        with pytest.raises(NotImplementedError, match="on DTensors is under"):
            torch.func.grad(function)(value)
    with pytest.raises(NotImplementedError, match="q is a DTensor"):
        torch.func.grad(lambda q: attention_weights(q, q).sum())(x)
    for function, value in calls[2:]:
        with (
            forward_ad.dual_level(),
            pytest.raises(NotImplementedError, match="on DTensors is under"),
        ):
            function(forward_ad.make_dual(value, value))
    out = attention(x.requires_grad_(), x, x).sum()
    with (
        mock.patch.object(_private, "redistributes_twice", lambda: False),
        pytest.raises(NotImplementedError, match="lose a gradient's graph"),
    ):
        torch.autograd.grad(out, x, create_graph=True)


def test_missing_derivatives_raise(on_ranks):
    on_ranks(refuse_what_would_lose_derivatives)


def see_all_keys_from_the_largest_offset():
    q, k, v = own_problem().values()
    for offset in (2**63 - 1, torch.tensor(2**63 - 1)):
        out, _ = sharded(attention, *meshes(1), [TOKENS])(
            q, k, v, causal=True, q_offset=offset, return_lse=True
        )
        torch.testing.assert_close(out, attention(q, k, v))


def test_the_largest_offset_does_not_wrap_around(on_ranks):
    on_ranks(see_all_keys_from_the_largest_offset)


def match_in_a_ring(placements, sizes, bias_index, compiled=False):
    arguments = problems.problem(EVERYTHING, **sizes)
    function = ring_attention
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=False)
    check_sharded(function, placements, arguments | {"bias": arguments["bias"][bias_index]})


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
def test_a_ring_takes_any_length(on_ranks, placements, sizes, bias_index):
    on_ranks(match_in_a_ring, placements, sizes, bias_index)


def test_a_compiled_ring(on_ranks):
    on_ranks(match_in_a_ring, [BATCH, TOKENS], {}, ..., True)


def match_in_zigzag_order():
    def run(q, k, v, **options):
        ranks = dist.get_world_size()
        dealt = [to_zigzag(x, ranks, axis=1) for x in (q, k, v)]
        out, lse = sharded(ring_attention, *meshes(1), [TOKENS])(
            *dealt, order="zigzag", kv_lengths=19, **options
        )
        return from_zigzag(out, ranks, axis=1, length=19), from_zigzag(
            lse, ranks, axis=2, length=19
        )

    check(run, problems.problem(("causal", "sinks", "dropout")), own_device())


def test_a_ring_in_zigzag_order(on_ranks):
    on_ranks(match_in_zigzag_order)


def match_when_compiled(placements, dynamic):
    options = ("causal", "q_lengths", "dropout") if dynamic else EVERYTHING
    for q_len in (19, 26) if dynamic else (19,):
        arguments = problems.problem(options, q_len=q_len, kv_len=q_len)
        check_sharded(compiled_attention(dynamic), placements, arguments)


@pytest.mark.parametrize(
    ("placements", "dynamic"), [([BATCH, HEADS], False), ([TOKENS], True)], ids=str
)
def test_compiled(on_ranks, placements, dynamic):
    on_ranks(match_when_compiled, placements, dynamic)


def keep_bits_and_gather_nothing(placements, sizes, bias_placements):
    arguments = problems.problem(
        ("bias", "causal", "dropout"), dtype="bfloat16", batch=(4,), **sizes
    )
    whole, (d_out, d_lse) = to_torch((arguments, problems.cotangents(arguments)), own_device())
    expected = differentiate(attention, whole, d_out, d_lse)
    expected_bias = expected.pop("bias").float()
    rows = [Shard(1) if placement == HEADS else placement for placement in placements]
    for mesh in meshes(len(placements)):
        tensors = whole | {name: shard(whole[name], mesh, placements) for name in "qkv"}
        tensors["bias"] = shard(whole["bias"], mesh, bias_placements)
        cotangents = shard(d_out, mesh, placements), shard(d_lse, mesh, rows)
        with CommDebugMode() as collectives:
            results = differentiate(attention, tensors, *cotangents)
        sums = {torch.ops.c10d_functional.all_reduce: 1}
        # DTensor may skip a sum over one rank.
        assert collectives.get_comm_counts() in ([sums] if mesh.size(0) > 1 else [sums, {}])
        assert results["out"].placements == results["k"].placements == tuple(placements)
        joined = {name: result.full_tensor() for name, result in results.items()}
        error = (joined.pop("bias").float() - expected_bias).norm()
        assert error <= problems.TOLERANCES["bfloat16"] * expected_bias.norm()
        assert_same_bits(joined, expected)


def test_batch_and_heads_keep_the_bits_and_sum_only_the_bias(on_ranks):
    on_ranks(keep_bits_and_gather_nothing, [BATCH, HEADS], {"q_len": 70}, [Replicate(), Shard(0)])


def test_4992_keys_with_a_bias_under_data_parallelism(on_ranks):
    on_ranks(keep_bits_and_gather_nothing, [BATCH], {"q_len": 40, "kv_len": 4992}, [Replicate()])


def share_the_first_ranks_seed(compiled):
    tensors = own_problem()
    torch.manual_seed(0)
    expected = attention(**tensors, dropout=0.5)
    function = compiled_attention() if compiled else attention
    for mesh in meshes(2):
        placed = {name: shard(x, mesh, [Replicate(), HEADS]) for name, x in tensors.items()}
        torch.manual_seed(dist.get_rank())
        assert_same_bits(function(**placed, dropout=0.5).full_tensor(), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_ranks_share_a_drawn_seed(on_ranks, compiled):
    on_ranks(share_the_first_ranks_seed, compiled)


def sum_partial_inputs():
    q, k, v = own_problem().values()
    own = q if dist.get_rank() == 1 else torch.zeros_like(q)
    out = attention(DTensor.from_local(own, *meshes(1), [Partial()]), k, v)
    assert_same_bits(out.full_tensor(), attention(q, k, v))


def test_partial_inputs_are_summed(on_ranks):
    on_ranks(sum_partial_inputs)


def compile_for_shards_and_then_for_dtensors():
    """The second call's whole sizes are symbolic, since they changed, and its shards' are not."""
    torch.compiler.reset()
    function = torch.compile(ring_attention, fullgraph=True, backend="aot_eager")
    x = torch.ones(1, 6, 2, 4, device=own_device(), requires_grad=True)
    function(x, x, x, causal=True)
    for q_len in (19, 26, 30):
        check_sharded(function, [TOKENS], problems.problem(("causal",), q_len=q_len, kv_len=q_len))


def test_one_compiled_function_takes_shards_and_dtensors(on_ranks):
    on_ranks(compile_for_shards_and_then_for_dtensors)
