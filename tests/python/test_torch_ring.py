"""Ring attention against one device, the merge, and the zigzag order."""

import contextlib
import functools
import math

import pytest
import torch
import torch.distributed as dist

import problems
from ranks import own_device
from torch_support import assert_same_bits, check, to_torch
from trueattn.torch import attention, from_zigzag, merge_attention, ring_attention, to_zigzag

EVERYTHING = tuple(option for option in problems.OPTIONS if option != "q_positions")
TOKEN_AXES = {
    "q": -3,
    "k": -3,
    "v": -3,
    "q_positions": -1,
    "q_segment_ids": -1,
    "kv_segment_ids": -1,
}


@functools.cache
def group_of(size):
    """The ring that this rank is in, when the ranks form rings of at most `size`."""
    if size >= dist.get_world_size():
        return dist.group.WORLD
    members = {3: [[0, 2, 3], [1]], 2: [[0, 2], [1, 3]]}[size]
    return dist.new_subgroups_by_enumeration(members)[0]


class Sum(torch.autograd.Function):
    """Sums over a group on the way forward, or on the way back."""

    @staticmethod
    def forward(ctx, tensor, group, backward):
        ctx.group = group if backward else None
        return Sum.total(tensor, None if backward else group)

    @staticmethod
    def backward(ctx, gradient):
        return Sum.total(gradient, ctx.group), None, None

    @staticmethod
    def total(tensor, group):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        if group is not None:
            dist.all_reduce(tensor, group=group)
        return tensor


def through_ring(function, group, order, **arguments):
    """Splits a whole problem among the ranks, and joins their results and gradients."""
    ranks, rank = group.size(), group.rank()
    q_len, kv_len = arguments["q"].shape[-3], arguments["k"].shape[-3]

    def arrange(tensor, axis):
        if order == "zigzag":
            return to_zigzag(tensor, ranks, axis=axis)
        return torch.nn.functional.pad(
            tensor, (0, 0) * (-1 - axis) + (0, -tensor.shape[axis] % ranks)
        )

    def join(part, axis):
        parts = [part if other == rank else torch.zeros_like(part) for other in range(ranks)]
        whole = Sum.apply(torch.cat(parts, axis), group, False)
        if order == "zigzag":
            return from_zigzag(whole, ranks, axis=axis, length=q_len)
        return whole.narrow(axis, 0, q_len)

    for name, value in arguments.items():
        if torch.is_tensor(value) and value.requires_grad:
            value = Sum.apply(value, group, True)
        axis = TOKEN_AXES.get(name)
        if name in ("bias", "mask"):
            value = value if value.shape[-1] == 1 else arrange(value, -1)
            axis = None if value.shape[-2] == 1 else -2
        arguments[name] = (
            value if axis is None else arrange(value, axis).tensor_split(ranks, axis)[rank]
        )
    out, lse = function(**{"kv_lengths": kv_len} | arguments, group=group, order=order)
    return join(out, -3), join(lse, -1)


def match_one_device(
    size, order, arguments, trainable=("q", "k", "v", "bias", "sinks"), compiled=False
):
    function = ring_attention
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=False)
    run = functools.partial(through_ring, function, group_of(size), order)
    assert_same_bits(*(check(run, arguments, own_device(), trainable) for _ in range(2)))


@pytest.mark.parametrize("seed", range(12))
def test_random_problem(on_ranks, seed):
    on_ranks(
        match_one_device,
        2 + seed % 3,
        ["contiguous", "zigzag"][seed // 6],
        problems.random_problem(seed, batch=(2,) * (seed % 3), dim=12, v_dim=5),
    )


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize(
    "sizes", [{"q_len": 37, "kv_len": 37}, {"q_len": 2, "kv_len": 3}, {"kv_len": 0}], ids=str
)
def test_every_option_at_lengths_that_the_ranks_do_not_divide(on_ranks, order, sizes):
    on_ranks(match_one_device, 4, order, problems.problem(EVERYTHING, **sizes))


@pytest.mark.parametrize("name", ["q", "v", "bias", "sinks"])
def test_one_argument_trains_alone(on_ranks, name):
    on_ranks(match_one_device, 4, "zigzag", problems.problem(("bias", "causal", "sinks")), [name])


@pytest.mark.parametrize(
    "index", [(slice(None), slice(1)), (..., slice(1))], ids=["keys", "queries"]
)
def test_a_bias_with_one_token_axis(on_ranks, index):
    arguments = problems.problem(("bias", "sinks"))
    on_ranks(match_one_device, 4, "zigzag", arguments | {"bias": arguments["bias"][index]})


def test_compiled(on_ranks):
    arguments = problems.problem(EVERYTHING, dtype="bfloat16")
    on_ranks(match_one_device, 4, "zigzag", arguments, ("q", "k", "v", "bias"), True)


def map_like_a_loop():
    arguments = problems.problem(seed=dist.get_rank(), q_len=6, kv_len=6)
    q, k, v = to_torch(arguments, own_device()).values()

    def loss(k, q):
        return ring_attention(q, k, v[0], causal=True, dropout=0.5, seed=1).square().sum()

    expected = torch.stack([torch.func.grad(loss)(k[0], one) for one in q])
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss), (None, 0))(k[0], q), expected)


def test_vmap_of_grad(on_ranks):
    on_ranks(map_like_a_loop)


def train_slopes_and_scale():
    arguments = to_torch(
        problems.problem(("causal", "alibi_slopes"), dtype="float64"), own_device()
    )
    arguments["scale"] = torch.tensor(0.3, dtype=torch.float64, device=own_device())
    leaves = [arguments[name].requires_grad_() for name in ("alibi_slopes", "scale")]
    ring = functools.partial(through_ring, ring_attention, group_of(4), "zigzag")
    outs = (function(**arguments, return_lse=True)[0] for function in (ring, attention))
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), leaves) for x in outs))


def test_slopes_and_scale_train(on_ranks):
    on_ranks(train_slopes_and_scale)


def refuse_tangents():
    x = torch.ones(1, 6, 2, 4, device=own_device(), requires_grad=True)
    with pytest.raises(NotImplementedError, match="ring_attention has no forward mode"):
        torch.func.jvp(lambda q: ring_attention(q, x, x), (x,), (x,))
    (d_x,) = torch.autograd.grad(ring_attention(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        d_x.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_other_derivatives_are_refused(on_ranks):
    on_ranks(refuse_tangents)


def run_with_another_gpu_current():
    """As in a program that never calls `set_device`, all ranks have GPU 0 as their current one."""
    x = torch.ones(1, 6, 2, 4, device=own_device(), requires_grad=True)
    with torch.cuda.device(0) if x.is_cuda else contextlib.nullcontext():
        out = ring_attention(x, x, x, causal=True)
        out.sum().backward()
        with pytest.raises(ValueError, match="causal is True on rank 0 but False on rank 1"):
            ring_attention(x, x, x, causal=dist.get_rank() == 0)
        with pytest.raises((TypeError, ValueError), match="scale is 'large'"):
            ring_attention(x, x, x, scale="large" if dist.get_rank() == 0 else 1.0)
    torch.testing.assert_close(out, x)


@pytest.mark.gpu
def test_the_current_gpu_need_not_be_that_of_q(on_gpu_ranks):
    on_gpu_ranks(run_with_another_gpu_current)


def test_a_ring_needs_a_group():
    with pytest.raises(ValueError, match="init_process_group"):
        ring_attention(**to_torch(problems.problem()))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("options", [("sinks",), ()])
def test_merged_parts_equal_the_whole(device, dtype, options):
    def by_parts(q, k, v, q_offset, sinks=None, **others):
        parts = [
            attention(
                q, k[:, a:b], v[:, a:b], q_offset=q_offset - a, sinks=None if a else sinks, **others
            )
            for a, b in [(0, 5), (5, 5), (5, 19)]
        ]
        return merge_attention(*zip(*parts, strict=True))

    # The first rows see no key at all, and the next only some parts.
    check(by_parts, problems.problem(("causal", *options), dtype=dtype) | {"q_offset": -2}, device)


def test_the_merge_rounds_once():
    outs = [torch.full((1, 1, 1), value, dtype=torch.bfloat16) for value in (1024, 1, -1024)]
    out, lse = merge_attention(outs, [torch.zeros(1, 1)] * 3)
    assert_same_bits(out, torch.full((1, 1, 1), 1 / 3, dtype=torch.bfloat16))
    assert lse.item() == pytest.approx(math.log(3))


def test_zigzag_order():
    tokens = torch.arange(1, 8).expand(2, 7)
    reordered = to_zigzag(tokens, 2, axis=-1)
    assert reordered[0].tolist() == [1, 2, 7, 0, 3, 4, 5, 6]
    assert torch.equal(from_zigzag(reordered, 2, axis=1, length=7), tokens)
    with pytest.raises(TypeError, match="x is of type list"):
        to_zigzag([1, 2], 2, axis=0)
