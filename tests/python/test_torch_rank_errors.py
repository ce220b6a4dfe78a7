"""One rank's mistake, or a disagreement, raises on all ranks, and the next call works."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ranks import meshes, own_device
from trueattn.torch import attention, patch, ring_attention, scaled_dot_product_attention
from trueattn.torch._distributed import process_groups
from trueattn.torch._distributed.dtensor import errors_reach_all_ranks

BATCH, TOKENS = Shard(0), Shard(1)


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


def ones(*shape, **options):
    return torch.ones(shape, device=own_device(), **options)


def moved(value):
    is_tensor = isinstance(value, torch.Tensor) and not value.is_meta
    return value.to(own_device()) if is_tensor else value


def calls(form):
    """The function, and a way to place q, k and v for it; once for each mesh."""
    if form == "shards":
        return [(ring_attention, lambda x: x)]

    def place(mesh, x):
        return DTensor.from_local(x, mesh, placements) if torch.is_tensor(x) else x

    function = ring_attention if form == "ring" else attention
    # With the batch alone split, `attention` has nothing else to communicate.
    placements = [BATCH, BATCH if form == "batch" else TOKENS]
    return [(function, functools.partial(place, mesh)) for mesh in meshes(2)]


def raise_on_every_rank(form, common, change, words, compiled=False):
    for function, place in calls(form):
        if compiled:
            function = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=False)

        def call(options, function=function, place=place):
            arguments = {name: ones(1, 6, 2, 4) for name in "qkv"}
            arguments |= {name: moved(value) for name, value in options.items()}
            return function(**arguments | {name: place(arguments[name]) for name in "qkv"})

        with pytest.raises((ValueError, TypeError), match=words):
            call(common | (change if is_last_rank() else {}))
        assert call(common).shape[-2:] == (2, 4)


DROPOUT = {"dropout": 0.5, "seed": 7}
# The options of all ranks, what the last one changes, and words of the error.
MISTAKES = [
    ({}, {"window": (-1, 0)}, "window"),
    (DROPOUT, {"window": (-1, 0)}, "window"),
    ({}, {"dropout": 1.5}, r"dropout is.* 1\.5"),
    ({}, {"k": torch.ones(1, 6, 2, 3)}, r"\bk\b.*\b3\b"),
    ({}, {"v": torch.ones(1, 6, 2, 4).double()}, r"\bv\b.*float64"),
    ({}, {"mask": torch.ones(5, 5).bool()}, "mask"),
    ({}, {"bias": torch.ones(1, 1).to_sparse()}, "bias .*sparse"),
    ({}, {"sinks": torch.ones(2, device="meta")}, "sinks is on meta"),
    (DROPOUT, {"seed": -1}, "seed is -1"),
    (DROPOUT, {"dropout_origin": (1, 2)}, "dropout_origin is .1, 2."),
]
WRONG_PYTHON_TYPES = [
    ({}, {"v": None}, "v is of type NoneType"),
    (DROPOUT, {"causal": "yes"}, "causal is 'yes'"),
    ({}, {"return_lse": 1}, "return_lse is 1"),
]
DISAGREEMENTS = [
    ({}, {"q": torch.ones(1, 8, 2, 4)}, r"q is float32 of shape \(.*\) on rank \d but float32"),
    ({}, {"q": torch.ones(1, 6, 2, 4, requires_grad=True)}, "need for.* gradient"),
    ({}, {"sinks": torch.ones(2)}, r"sinks is absent on rank \d"),
    ({}, {"causal": True}, r"causal is False on rank \d but True"),
    ({}, DROPOUT, r"dropout is 0.0 on rank \d but 0.5"),
    (DROPOUT, {"seed": 2**64 - 1}, rf"seed is 7 on rank \d but {2**64 - 1}"),
    (DROPOUT, {"seed": torch.tensor(8)}, r"seed is 7 on rank \d but 8"),
    (DROPOUT, {"seed": None}, r"seed is 7 on rank \d but absent"),
    (DROPOUT, {"dropout_origin": (0, 0, 3, 0)}, r"dropout_origin is \[0, 0, 0, 0\] on rank"),
    ({"kv_lengths": 5}, {"kv_lengths": 4}, r"kv_lengths is 5 on rank \d but 4"),
    ({"q_lengths": torch.tensor([5])}, {"q_lengths": torch.tensor([4])}, r"q_lengths is \[5\]"),
    ({"q_offset": torch.tensor(0)}, {"q_offset": torch.tensor(1)}, "q_offsets is 0 on rank"),
    ({"alibi_slopes": torch.ones(2)}, {"alibi_slopes": torch.zeros(2)}, "value of alibi_slopes"),
]
RING_MISTAKES = [
    ({"order": "zigzag"}, {"order": "contiguous"}, r"order is zigzag on rank \d"),
    ({}, {"order": "striped"}, "order is 'striped'"),
    ({}, {"casual": True}, "unexpected keyword argument 'casual'"),
]


def cases(forms, *tables):
    for form in forms:
        for table in tables:
            for common, change, words in table:
                yield pytest.param(form, common, change, words, id=f"{form}-{'-'.join(change)}")


@pytest.mark.parametrize(
    ("form", "common", "change", "words"),
    [
        *cases(["shards", "ring", "batch", "queries"], MISTAKES, DISAGREEMENTS, WRONG_PYTHON_TYPES),
        *cases(["shards", "ring"], RING_MISTAKES),
        *cases(["shards"], [({"order": "zigzag"}, {"q": torch.ones(1, 5, 2, 4)}, "an even")]),
        *cases(["ring"], [({}, {"group": "world"}, "group is given with DTensors")]),
    ],
)
def test_eager(on_ranks, form, common, change, words):
    on_ranks(raise_on_every_rank, form, common, change, words)


@pytest.mark.parametrize(
    ("form", "common", "change", "words"),
    [
        *cases(["shards", "batch"], [(DROPOUT, {"seed": 8}, r"seed is 7 on rank \d but 8")]),
        *cases(["shards", "ring", "batch"], [({}, {"causal": "yes"}, "causal is 'yes'")]),
        *cases(["batch"], [({}, {"window": (-1, 0)}, "window")]),
    ],
)
def test_compiled(on_ranks, form, common, change, words):
    on_ranks(raise_on_every_rank, form, common, change, words, True)


def raise_in_the_drop_in(patched, compiled, change, words):
    torch.compiler.reset()
    x = DTensor.from_local(ones(1, 2, 6, 4), *meshes(2)[:1], [BATCH, BATCH])

    def call(x, options):
        if patched:
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, **options)
        return scaled_dot_product_attention(x, x, x, **options)

    if compiled:
        call = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=False)
    change = {name: moved(value) for name, value in change.items()}
    # PyTorch takes many minutes to find a sharding for its fused CPU kernel.
    with patch() if patched else contextlib.nullcontext(), sdpa_kernel(SDPBackend.MATH):
        with pytest.raises((ValueError, TypeError), match=words):
            call(x, change if is_last_rank() else {})
        assert call(x, {}).shape == x.shape


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("patched", "change", "words"),
    [
        (False, {"dropout_p": 2.0}, "dropout_p is 2.0"),
        (False, {"attn_mask": torch.ones(5, 5).bool()}, "mask has shape"),
        (True, {"attn_mask": torch.ones(6, 6).long()}, "attn_mask has type"),
        (True, {"is_causal": True}, r"causal is False on rank \d but True"),
        (True, {"scale": float("inf")}, r"to PyTorch is absent on rank \d but the scale"),
    ],
)
def test_the_drop_in(on_ranks, patched, compiled, change, words):
    on_ranks(raise_in_the_drop_in, patched, compiled, change, words)


def raise_in_nested_blocks():
    x = DTensor.from_local(ones(1, 6, 2, 4), *meshes(1), [BATCH])
    with pytest.raises(ValueError, match="wrong"), errors_reach_all_ranks(None, x):
        with errors_reach_all_ranks(x):
            if is_last_rank():
                raise ValueError("wrong")
        attention(x, x, x)
    assert attention(x, x, x).shape == x.shape


def test_an_error_is_shared_once(on_ranks):
    on_ranks(raise_in_nested_blocks)


def raise_under_grad():
    def loss(q):
        return ring_attention(q, q, q, causal="yes" if is_last_rank() else True).sum()

    with pytest.raises((ValueError, TypeError), match="causal"):
        torch.func.grad(loss)(ones(1, 6, 2, 4))


def test_an_error_under_grad_reaches_all_ranks(on_ranks):
    on_ranks(raise_under_grad)


def free_one_ranks_storage(form):
    for function, place in calls(form):
        own = ones(2, 1, 6, 2, 4)[1]
        x = place(own)
        if is_last_rank():
            own.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="q has a storage of 0 bytes"):
            function(x, x, x)


@pytest.mark.parametrize("form", ["shards", "ring", "batch"])
def test_a_freed_storage(on_ranks, form):
    on_ranks(free_one_ranks_storage, form)


def mix_compiled_and_eager_ranks():
    x = DTensor.from_local(ones(1, 6, 2, 4), *meshes(1), [BATCH])
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager", dynamic=False)
    seed = torch.tensor(7) if is_last_rank() else 7
    out = (compiled if dist.get_rank() == 0 else attention)(x, x, x, dropout=0.5, seed=seed)
    whole = x.full_tensor()
    torch.testing.assert_close(out.full_tensor(), attention(whole, whole, whole, **DROPOUT))


def test_ranks_may_make_one_call_in_different_ways(on_ranks):
    on_ranks(mix_compiled_and_eager_ranks)


def ask_for_different_gradients():
    tensors = [ones(1, 6, 2, 4) for _ in range(3)]
    tensors[dist.get_rank() % 2].requires_grad_()
    out = ring_attention(*tensors)
    with pytest.raises(ValueError, match=r"\['d_q'\] on rank 0 but \['d_k'\] on rank 1"):
        out.sum().backward()


def test_ranks_must_want_the_same_gradients(on_ranks):
    on_ranks(ask_for_different_gradients)


def refuse_wrong_dtensors():
    def shard(x, *placements):
        return distribute_tensor(x, meshes(len(placements))[0], placements, src_data_rank=None)

    # Each of these two would pass for right on the shards.
    q, k = shard(ones(8, 16, 1, 4), TOKENS), ones(8, 16 // dist.get_world_size(), 1, 4)
    with pytest.raises(ValueError, match="q_offset"):
        attention(q, k, k, causal=True)
    with pytest.raises(ValueError, match="bias"):
        attention(shard(q.full_tensor(), BATCH), k, k, bias=ones(k.shape[1] // 2, 1, 1, 1))

    on_another_mesh = shard(k, BATCH, BATCH)
    with pytest.raises(ValueError, match="k is on DeviceMesh"):
        attention(q, on_another_mesh if is_last_rank() else k, k)
    with pytest.raises(TypeError, match="k is a DTensor"):
        attention(k, q, q)
    with pytest.raises((TypeError, ValueError), match="k is a DTensor"):
        ring_attention(k if is_last_rank() else q, q, q)
    with pytest.raises(ValueError, match="one mesh dimension to shard its tokens"):
        ring_attention(shard(k, BATCH if is_last_rank() else TOKENS), k, k)
    with pytest.raises(ValueError, match=r"placement of k is Replicate on rank 0 but Shard\(0\)"):
        attention(q, shard(k, BATCH if is_last_rank() else Replicate()), k)

    ids = torch.arange(16, device=own_device())
    with pytest.raises(ValueError, match="value of q_positions is a tensor with checksum"):
        attention(q, k, k, q_positions=ids.expand(8, 16) + is_last_rank())


def test_wrong_dtensors(on_ranks):
    on_ranks(refuse_wrong_dtensors)


@pytest.mark.parametrize(
    ("backends", "bound", "expected"),
    [
        ("cuda:nccl", None, "cuda:3"),
        ("cuda:nccl", torch.device("cuda:1"), "cuda:1"),
        ("cpu:gloo,cuda:nccl", None, "cpu"),
    ],
)
def test_ranks_compare_on_the_cpu_or_on_their_own_gpu(monkeypatch, backends, bound, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    group = type("Group", (), {"bound_device_id": bound})
    assert process_groups.device_for_messages(group, torch.device("cuda:3")) == torch.device(
        expected
    )
