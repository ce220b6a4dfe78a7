"""trueattn.torch.attention under torch.func, torch.compile and torch.export."""

import functools

import numpy as np
import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import problems
import reference
from torch_support import assert_same_bits, check, to_torch
from trueattn.torch import attention

EVERYTHING = tuple(option for option in problems.OPTIONS if option != "q_positions")
compile_whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def squares(trained, others):
    out, lse = attention(**trained, **others, return_lse=True)
    return out.square().sum() + lse.sum()


def split(arguments):
    trained = {name: x for name, x in arguments.items() if name in reference.TRAINABLE}
    return trained, {name: x for name, x in arguments.items() if name not in trained}


def examples(device, mapped, options=EVERYTHING, **sizes):
    """Three problems that differ in `mapped`, the same stacked on a last axis, and those axes."""
    drawn = [
        to_torch(problems.problem(options, seed=n, dtype="float64", **sizes), device)
        for n in range(3)
    ]
    for index, arguments in enumerate(drawn):
        arguments |= {name: arguments[name].nan_to_num() for name in "qkv"}
        arguments["seed"] = torch.tensor(index, device=device)
        arguments["dropout_origin"] = torch.arange(4, device=device) * index
    each = [drawn[0] | {name: arguments[name] for name in mapped} for arguments in drawn]
    stacked = drawn[0] | {name: torch.stack([x[name] for x in each], -1) for name in mapped}
    dims = {name: stacked[name].ndim - 1 if name in mapped else None for name in stacked}
    return each, stacked, dims


def stack(results):
    return {name: torch.stack([result[name] for result in results]) for name in results[0]}


MAPPED = [
    *"qkv",
    "bias",
    "mask",
    "q_offset",
    "q_lengths",
    "kv_lengths",
    "q_segment_ids",
    "kv_segment_ids",
    "alibi_slopes",
    "sinks",
    "seed",
    "dropout_origin",
]


@pytest.mark.parametrize("mapped", [*[[name] for name in MAPPED], MAPPED], ids="+".join)
def test_vmap_of_grad_gives_what_a_loop_gives(device, mapped):
    each, stacked, dims = examples(device, mapped)
    gradients = func.vmap(func.grad(squares), split(dims))(*split(stacked))
    torch.testing.assert_close(gradients, stack([func.grad(squares)(*split(x)) for x in each]))


@pytest.mark.parametrize("mapped", [["q"], ["k", "seed"], ["bias", "mask"], MAPPED], ids="+".join)
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_grad_of_vmap_gives_what_a_loop_gives(device, mapped, batch):
    _, stacked, dims = examples(device, mapped, batch=batch)

    def by_vmap(*arguments):
        return func.vmap(squares, split(dims))(*arguments).sum()

    def by_loop(trained, others):
        given = trained | others
        return sum(squares(*split(given | {x: given[x][..., n] for x in mapped})) for n in range(3))

    torch.testing.assert_close(*(func.grad(f)(*split(stacked)) for f in (by_vmap, by_loop)))


def test_func_grad_matches_autograd(device):
    trained, others = split(to_torch(problems.problem(EVERYTHING, dtype="bfloat16"), device))
    leaves = {name: x.clone().requires_grad_() for name, x in trained.items()}
    squares(leaves, others).backward()
    assert_same_bits(func.grad(squares)(trained, others), {n: x.grad for n, x in leaves.items()})


def test_autograd_sees_through_a_transform(device):
    def through(q, k, **others):
        inner = func.vjp(lambda q: attention(q, k, **others), q.detach())[0]
        return tuple(x[0] for x in func.vmap(lambda one: [x * one for x in inner])(q.new_ones(1)))

    check(through, problems.problem(("bias",)), device, ["k", "bias"])


def test_nested_vmap_of_seeds(device):
    run = functools.partial(attention, **to_torch(problems.problem(), device), dropout=0.5)
    seeds = torch.arange(6, device=device)
    results = func.vmap(func.vmap(lambda seed: run(seed=seed)))(seeds.view(2, 3))
    assert_same_bits(results.flatten(0, 1), torch.stack([run(seed=n) for n in range(6)]))


def test_a_missing_seed_obeys_vmaps_randomness(device):
    q, k, v = to_torch(problems.problem(), device).values()

    def twice(randomness):
        return func.vmap(lambda q: attention(q, k, v, dropout=0.5), randomness=randomness)(
            torch.stack([q, q])
        )

    assert torch.equal(*twice("same"))
    assert not torch.equal(*twice("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        twice("error")


def test_vmap_does_not_lend_its_axis_to_a_wrong_shape():
    q, k, v = to_torch(problems.problem(batch=())).values()
    with pytest.raises(ValueError, match="bias"):
        func.vmap(lambda q: attention(q, k, v, bias=torch.zeros(2, 4, 19, 19)))(torch.stack([q, q]))


class LargestStorage(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        results = operator(*arguments, **keywords or {})
        for result in results if isinstance(results, (list, tuple)) else [results]:
            self.size = max(self.size, result.untyped_storage().nbytes())
        return results


def test_vmap_never_expands_a_shared_bias(device):
    q, bias = torch.ones(8, 1, 128, 1, 4, device=device), torch.zeros(128, 128, device=device)

    def total(bias, q):
        return attention(q, q, q, bias=bias).sum()

    with LargestStorage() as largest:
        func.grad(lambda bias: func.vmap(total, (None, 0))(bias, q).sum())(bias)
        func.vmap(func.grad(total, 1), (None, 0))(bias, q)
    assert largest.size == bias.nbytes


def test_jacobians(device):
    q, k, v = to_torch(problems.problem(q_len=3, kv_len=3, heads=2, dim=2), device).values()
    by_loop = torch.autograd.functional.jacobian(attention, (q, k, v))
    torch.testing.assert_close(func.jacrev(attention, (0, 1, 2))(q, k, v), by_loop)


def forward_mode(loss, q, slopes):
    return func.jvp(lambda q: loss(q, slopes), (q,), (q,))[1]


def forward_mode_outside_vmap(loss, q, slopes):
    return forward_mode(func.vmap(loss, (0, None)), q, slopes)


def dual_tensors(loss, q, slopes):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(q, forward_ad.make_dual(slopes, slopes))).tangent


def second_order(loss, q, slopes):
    return func.grad(lambda q: func.grad(loss)(q, slopes).sum())(q)


def forward_over_reverse(loss, q, slopes):
    return forward_mode(func.grad(loss), q, slopes)


def by_slopes(loss, q, slopes):
    return func.grad(loss, 1)(q, slopes)


def linear_loss(q, slopes):
    return attention(q, q, q, alibi_slopes=slopes).sum() + q.square().sum()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "derivative",
    [
        forward_mode,
        forward_mode_outside_vmap,
        dual_tensors,
        second_order,
        forward_over_reverse,
        by_slopes,
    ],
)
def test_derivatives_of_a_linear_loss(derivative, compiled):
    def formula(q, slopes):
        x, distance = q.transpose(-2, -3), (torch.arange(5)[:, None] - torch.arange(5)).abs()
        scores = x @ x.mT / 2 - slopes[:, None, None] * distance
        return (scores.softmax(-1) @ x).sum() + q.square().sum()

    run = compile_whole(derivative) if compiled else derivative
    point = torch.randn(2, 5, 2, 4).double(), torch.rand(2).double()
    torch.testing.assert_close(run(linear_loss, *point), derivative(formula, *point))


def test_the_second_derivative_of_compiled_code_is_refused_by_pytorch():
    q = torch.ones(2, 5, 2, 4, requires_grad=True)
    loss = compile_whole(linear_loss)(q, torch.ones(2))
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        torch.autograd.grad(loss, q, create_graph=True)[0].sum().backward()


def test_inductor_handles_every_option_at_any_length(device):
    compiled = compile_whole(attention, backend="inductor", dynamic=True)
    sizes = {"dtype": "bfloat16", "batch": (3,), "dim": 16, "v_dim": 24}
    for seed, (q_len, kv_len) in enumerate([(19, 33), (70, 41), (21, 130)]):
        arguments = problems.problem(EVERYTHING, seed=seed, q_len=q_len, kv_len=kv_len, **sizes)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            check(compiled, arguments | {"seed": 2**64 - 1 - 2**62 * seed}, device)


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_new_offsets_seeds_and_origins_compile_nothing(device, kind):
    arguments = to_torch(problems.problem(("causal",), q_len=1, kv_len=40), device)

    def run(offset, seed, origin):
        return attention(
            **arguments | {"q_offset": offset},
            dropout=0.5,
            seed=seed,
            dropout_origin=(0, 0, origin, 0),
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = compile_whole(run, backend=counter, dynamic=kind is int)
    for values in [(7, 11, 13), (30, 2**63 - 1, 5), (0, 0, 0), (-4, 1, 2**33)]:
        assert_same_bits(compiled(*map(kind, values)), run(*values))
    assert counter.frame_count == 1


def test_compiled_dropout_draws_a_seed_for_each_call(device):
    q, k, v = to_torch(problems.problem(), device).values()
    twice = compile_whole(lambda: [attention(q, k, v, dropout=0.5) for _ in range(2)])
    assert len({out.sum().item() for out in twice() + twice()}) == 4


def test_compiled_vmap_of_grad(device):
    _, stacked, dims = examples(device, ["q", "seed"])
    run = func.vmap(func.grad(squares), split(dims))
    torch.testing.assert_close(compile_whole(run)(*split(stacked)), run(*split(stacked)))


def test_compiled_autocast_and_checkpoint(device):
    def run(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            layer = functools.partial(attention, dropout=0.5)
            return torch.utils.checkpoint.checkpoint(layer, q, k, v, use_reentrant=False)

    # With v and the output's gradient both the identity, v's gradient is the output transposed.
    # The weights are all 1/16, so it does not matter where a kernel rounds them.
    eye = torch.eye(16, device=device).view(16, 1, 16)
    v = eye.clone().requires_grad_()
    out = compile_whole(run)(0 * eye, eye, v)
    out.backward(eye.bfloat16())
    assert out.unique().tolist() == [0, 1 / 8]
    assert_same_bits(v.grad[:, 0].T.bfloat16(), out[:, 0])


def test_numpy_scalars_compile():
    q, k, v = to_torch(problems.problem()).values()

    def computed():
        return attention(q, k, v, scale=1 / np.sqrt(q.shape[-1] + 1))

    assert_same_bits(compile_whole(computed)(), attention(q, k, v, scale=1 / 3))
    given = {"causal": np.True_, "q_offset": np.int64(2), "window": (np.int32(3), None)}
    given |= {"dropout": np.float32(0.5), "seed": np.int64(7)}
    compiled = torch.compile(attention, backend="aot_eager")
    assert_same_bits(compiled(q, k, v, **given), attention(q, k, v, **given))


def test_a_compiled_call_names_bad_input():
    q, k, v = to_torch(problems.problem()).values()
    wrapped = torch._dynamo.exc.TorchRuntimeError  # By older releases.
    with pytest.raises((ValueError, wrapped), match=r"bias has shape \(3, 3\)"):
        compile_whole(attention)(q, k, v, bias=torch.zeros(3, 3))


class Decoder(torch.nn.Module):
    def forward(self, q, k, v):
        offset = k.shape[1] - q.shape[1]
        return attention(q, k, v, causal=True, q_offset=offset, return_lse=True)


def test_an_exported_program_takes_new_lengths_and_trains(device):
    example = to_torch(problems.problem(q_len=5, kv_len=9), device)
    queries, keys = torch.export.Dim("queries", max=999), torch.export.Dim("keys", max=999)
    shapes = ({1: queries}, {1: keys}, {1: keys})
    module = torch.export.export(
        Decoder(), tuple(example[n] for n in "qkv"), dynamic_shapes=shapes
    ).module()
    check(lambda q, k, v, **_: module(q, k, v), problems.problem(("causal",), kv_len=40), device)


class SizedOptions(torch.nn.Module):
    def forward(self, q, k, v):
        offset, scale = k.shape[1] - q.shape[1], q.shape[-1] ** -0.25
        dropout = {"dropout": 0.5, "seed": 1, "dropout_origin": (0, 0, offset, 0)}
        return attention(q, k, v, q_offset=offset, window=(q.shape[1], 0), scale=scale, **dropout)


def test_exported_options_may_follow_dynamic_sizes():
    example, other = (
        tuple(to_torch(problems.problem(q_len=q_len, kv_len=kv_len))[name] for name in "qkv")
        for q_len, kv_len in [(5, 9), (7, 30)]
    )
    sizes = {1: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.AUTO}
    program = torch.export.export(SizedOptions(), example, dynamic_shapes=(sizes,) * 3)
    assert_same_bits(program.module()(*other), SizedOptions()(*other))


def test_a_gradient_without_memory_counts_as_zeros(device):
    """The derivative of `sgn` is such a tensor."""
    q = torch.ones(5, 2, 4, device=device, requires_grad=True)
    for result in attention(q, q, q, return_lse=True):
        assert not torch.autograd.grad(result.sgn().sum(), q, retain_graph=True)[0].any()


def test_inference_mode_wins_over_enable_grad():
    q = torch.ones(5, 2, 4, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        assert not attention(q, q, q).requires_grad


def test_a_nested_tensor_is_refused():
    q = torch.nested.nested_tensor([torch.ones(n, 2, 4) for n in (3, 5)], layout=torch.jagged)
    with pytest.raises(TypeError, match="q is a nested tensor"):
        attention(q, q, q)
