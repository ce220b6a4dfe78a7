"""Score and mask functions in PyTorch: their meaning, and beside the framework's other features."""

import functools
import io
import math
import weakref

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Shard

import function_cases
import problems
from function_cases import RandomFunctions, as_functions, dense_attention, neighbourhood
from ranks import meshes, own_device
from test_torch_dtensor import EVERYTHING, sharded
from torch_support import assert_same_bits, check, to_torch
from trueattn import _block_mask
from trueattn.torch import attention, block_mask, packed_attention, ring_attention
from trueattn.torch._functions import tracing


def random_step(seed, function, device="cpu", q_offset=-3):
    functions = RandomFunctions(seed, torch, lambda x: x.double())
    trained, fixed = to_torch(functions.arrays(), device)
    leaves = [x.requires_grad_() for x in trained.values()]
    out = function(*leaves[:3], **functions.bind(trained | fixed), q_offset=q_offset)
    gradients = torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)
    return [x.cpu() for x in (out, *gradients)]


@pytest.mark.parametrize("seed", range(60))
def test_random_functions_mean_what_they_do_on_tensors(seed, device):
    results = random_step(seed, attention, device)
    expected = random_step(seed, functools.partial(dense_attention, torch))
    torch.testing.assert_close(results, expected, rtol=1e-9, atol=1e-9)
    assert_same_bits(random_step(seed, attention, device), results)


@pytest.mark.parametrize("dtype", problems.TOLERANCES)
def test_with_every_other_option(dtype, device):
    check(as_functions(attention), problems.problem(EVERYTHING, dtype=dtype, kv_len=140), device)


def relative(table):
    return lambda score, b, h, i, j: score + table[h, (j - i).clamp(-4, 4) + 4] * (1 + b)


def earlier(b, h, i, j):
    return j <= i + h


def layer(x, table, function=attention):
    return function(x, x, x, score_mod=relative(table), mask_mod=earlier, q_offset=0)


def layer_inputs(*mapped, length=21):
    torch.manual_seed(0)
    x, table = torch.randn(*mapped, 2, length, 3, 8), torch.randn(*mapped, 3, 9)
    return x.double().requires_grad_(), table.double().requires_grad_()


def step(function, inputs):
    out = function(*inputs)
    return [out, *torch.autograd.grad(out.sin().sum(), inputs)]


dense_layer = functools.partial(layer, function=functools.partial(dense_attention, torch))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_whole_and_not_again_for_new_values(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert_same_bits(step(compiled, layer_inputs()), step(layer, layer_inputs()))
    inputs = [(2 * x).detach().requires_grad_() for x in layer_inputs(length=21 + 9 * dynamic)]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(step(compiled, inputs), step(layer, inputs))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_changed_closure_is_seen(compiled):
    x, settings = layer_inputs()[0], {"reach": 2, "gain": 0.5}

    def run(function=attention):
        return function(
            x,
            x,
            x,
            score_mod=lambda score, b, h, i, j: score * settings["gain"],
            mask_mod=lambda b, h, i, j: abs(i - j) <= settings["reach"],
            q_offset=0,
        )

    ours = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    for change in ({}, {"reach": 5}, {"gain": -1.5}, {"reach": 1, "gain": 0.25}):
        settings.update(change)
        torch.testing.assert_close(ours(), run(functools.partial(dense_attention, torch)))


GLOBAL_GAIN = 1.0


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gain = torch.nn.Parameter(torch.randn(21)), 1.0

    @property
    def doubled(self):
        return 2 * self.gain


def test_no_route_to_a_number_leaves_a_kept_trace_stale(monkeypatch):
    x, holder, items = layer_inputs()[0], Holder(), [1.0, {"gain": 1.0}]
    number, table, other, data, array = (
        1,
        torch.randn(21),
        torch.randn(21),
        torch.ones(1),
        np.ones(1),
    )

    def inner(score, gain=1.0):
        return score * gain * number

    functions = [
        lambda s, b, h, i, j: s * GLOBAL_GAIN + table[j] - other[i],
        lambda s, b, h, i, j: s * holder.gain + holder.table[j],
        lambda s, b, h, i, j: s * holder.doubled,
        lambda s, b, h, i, j: sum(s * x for x in (items[0], items[1]["gain"], number)),
        lambda s, b, h, i, j: inner(s) + table[j % table.shape[0]],
        lambda s, b, h, i, j: s * float(data),
        lambda s, b, h, i, j: s if data > 1 else -s,
        lambda s, b, h, i, j: s * data.item(),
        lambda s, b, h, i, j: s + (table * data)[j],
        lambda s, b, h, i, j: s * array[0],
        lambda s, b, h, i, j: s * (holder if number else None).gain,
        lambda s, b, h, i, j: s * (number << 30) / 2**30 + (1 / (s * 0 + items[0])).sign() * j,
    ]

    def check_all():
        for function in functions:
            options = {"score_mod": function, "mask_mod": earlier, "q_offset": 0}
            torch.testing.assert_close(
                attention(x, x, x, **options),
                dense_attention(torch, x, x, x, **options),
                atol=1e-5,
                rtol=0,
            )

    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GLOBAL_GAIN", 0.5),
        lambda: setattr(holder, "gain", 0.25),
        lambda: setattr(holder, "table", torch.nn.Parameter(torch.randn(30))),
        lambda: items[1].update(gain=-2.0),
        lambda: items.insert(0, items.pop(0) * -1),
        lambda: setattr(inner, "__defaults__", (0.5,)),
        lambda: data.add_(1),
        lambda: array.fill(0.5),
    ):
        change()
        check_all()
    number, other = 2, table
    check_all()
    table = torch.randn(25)
    check_all()


def test_a_repeated_call_traces_nothing_and_keeps_no_tensor(monkeypatch):
    x, table = layer_inputs()
    layer(x, table)
    monkeypatch.setattr(tracing, "_trace", None)
    table = 2 * table.detach()
    torch.testing.assert_close(layer(x.detach(), table), dense_layer(x, table))
    alive = weakref.ref(table)
    del table
    assert alive() is None


@pytest.mark.parametrize("name", ["log", "log2", "erf"])
def test_the_vectorised_functions_are_accurate(name):
    magnitudes = torch.cat([torch.logspace(-37, 38, 999), torch.linspace(0, 5, 9999)])
    x = torch.cat([magnitudes, -magnitudes[::7], torch.tensor([math.nan, math.inf])])
    # With one key, the LSE is the logit. An infinite score would not reach the function.
    x = x if name == "log2" else x[:-1]
    one = torch.ones(1, 1, 1)

    def score_mod(score, b, h, i, j):
        return getattr(torch, name)(x[i] if name == "log2" else score).clamp(-1e3, 1e3)

    _, lse = attention(x.view(-1, 1, 1), one, one, score_mod=score_mod, q_offset=0, return_lse=True)
    exact = getattr(x.double(), name)().clamp(-1e3, 1e3)
    torch.testing.assert_close(
        lse[0].double(), exact, rtol=1e-6 if name == "erf" else 4e-7, atol=0, equal_nan=True
    )


def with_every_operator(x, table, function=attention):
    n, gain = x.shape[1], 1 / x.shape[1]

    def score_mod(score, b, h, i, j):
        row, total = table[h], i + 1
        total *= 2
        total //= n - 18
        total %= n
        total |= b
        score += (row[:4] * table[h, -4:]).sum() / row.shape[0] + 2 ** (gain * total).to(
            score.dtype
        )
        score /= (
            1 + 1 / (n - j) + n // (j + 1) % 2 + n % (i + 1) * gain + (1 << b) + (n & h ^ j >> 1)
        )
        return score.where(score > gain, -score) + torch.ones((), device=h.device)

    def mask_mod(b, h, i, j):
        return (j == n - 1) | ((n - 5 > j) & (i != n - 2) & ~(j >= n - 8)) | (n - 3 == i)

    return function(x, x, x, score_mod=score_mod, mask_mod=mask_mod, q_offset=0)


def test_compiled_functions_compute_with_symbolic_lengths():
    compiled = torch.compile(with_every_operator, fullgraph=True, backend="eager", dynamic=True)
    for length in (21, 33):
        inputs = layer_inputs(length=length)
        assert_same_bits(step(compiled, inputs), step(with_every_operator, inputs))


@pytest.mark.parametrize("dims", [(0, 0), (0, None), (None, 0)])
def test_gradients_for_each_sample(dims):
    inputs = [x if dim == 0 else x[0] for x, dim in zip(layer_inputs(3), dims, strict=True)]

    def gradients(function):
        return torch.vmap(torch.func.grad(lambda *x: function(*x).sin().sum(), (0, 1)), dims)

    torch.testing.assert_close(gradients(layer)(*inputs), gradients(dense_layer)(*inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(reentrant):
    inputs = layer_inputs()
    out = torch.utils.checkpoint.checkpoint(layer, *inputs, use_reentrant=reentrant)
    out.sin().sum().backward()
    assert_same_bits([out, *[x.grad for x in inputs]], step(layer, inputs))


def test_under_a_compiled_checkpoint():
    def run(*inputs):
        return torch.utils.checkpoint.checkpoint(layer, *inputs, use_reentrant=False)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_same_bits(step(compiled, layer_inputs()), step(layer, layer_inputs()))


def test_an_exported_program_keeps_its_functions():
    class Layer(torch.nn.Module):
        def forward(self, x, table):
            return layer(x, table)

    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), layer_inputs()), file)
    inputs = [(x + 1).detach().requires_grad_() for x in layer_inputs()]
    assert_same_bits(step(torch.export.load(file).module(), inputs), step(layer, inputs))


def test_packed_sequences_count_from_their_own_start():
    starts = [0, 5, 5, 150]

    def packed(x, table):
        bounds = torch.tensor(starts)
        functions = {"score_mod": relative(table), "mask_mod": earlier}
        return packed_attention(x[0], x[0], x[0], bounds, bounds, **functions)

    def one_by_one(x, table):
        return torch.cat([dense_layer(x[:1, :5], table), dense_layer(x[:1, 5:], 3 * table)], 1)[0]

    inputs = layer_inputs(length=150)
    torch.testing.assert_close(step(packed, inputs), step(one_by_one, inputs))


def match_one_device(function, placements):
    arguments = problems.problem(EVERYTHING, batch=(3,), q_len=24, kv_len=24)
    for mesh in meshes(len(placements)):
        check(as_functions(sharded(function, mesh, placements)), arguments, own_device())


@pytest.mark.parametrize(
    ("function", "axes"),
    [(attention, [0]), (attention, [1]), (attention, [2, 0]), (ring_attention, [1]),
     (ring_attention, [2, 1])],
)  # fmt: skip
def test_indices_are_global_under_sharding(on_ranks, function, axes):
    on_ranks(match_one_device, function, [Shard(axis) for axis in axes])


def test_lookups_beside_rows_that_see_nothing():
    x, table = torch.randn(1, 300, 1, 8), torch.randint(-3, 3, (300, 300), dtype=torch.int32)
    # The rows of a band see no key of its tile, and other lookups fall outside the table.
    out = attention(x, x, x, window=(20, 0), score_mod=lambda s, b, h, i, j: s + table[i, 2 * j])
    expected = attention(
        x[:, :150], x[:, :150], x[:, :150], window=(20, 0), bias=1.0 * table[:150, ::2]
    )
    torch.testing.assert_close(out[:, :150], expected)
    assert out[:, 150:].isnan().all()


def test_an_index_out_of_range_spoils_only_rows_that_see_it():
    x, table = layer_inputs()[0], torch.zeros(10)
    out = attention(x, x, x, causal=True, score_mod=lambda score, b, h, i, j: score + table[j])
    assert out[:, 10:].isnan().all()
    torch.testing.assert_close(out[:, :10], attention(x, x, x, causal=True)[:, :10])


SMALL, POINTS = torch.arange(-10, 11).to(torch.int8) * 12, torch.randn(21, 2).double()


@pytest.mark.parametrize(
    "term",
    [
        lambda i, j: (i / 4).to(int) + (j % 3).to(bool) + (j / 2).to(dtype=int) + j.to(float) / 8,
        lambda i, j: (j / 4).type_as(SMALL[i]) + (j / 8).to("cpu", torch.int32),
        lambda i, j: 1.0 * (SMALL[j] < 200) + SMALL[j] % 200 / 9 + (SMALL[j].to(torch.uint8) > -99),
        lambda i, j: (i - j).masked_fill(j > 9, 2.5) + torch.where(j > i, SMALL[j], -1) / 50,
    ],
)
def test_casts_and_narrow_integers_follow_pytorch(term):
    x = layer_inputs()[0]
    options = {"score_mod": lambda s, b, h, i, j: s + term(i, j), "mask_mod": earlier}
    expected = dense_attention(torch, x, x, x, **options, q_offset=0)
    torch.testing.assert_close(attention(x, x, x, **options), expected, rtol=0, atol=1e-5)


def test_whole_tensors_may_go_through_anything():
    x, table = layer_inputs()

    def score_mod(score, b, h, i, j):
        row = table[h]
        return score + Reversed.apply(table.exp())[h, j % 9] + row[:3].sum() * torch.tanh(score)

    def formula(score, b, h, i, j):
        return score + Reversed.apply(table.exp())[h, j % 9] + table[:, :3].sum(1)[h] * score.tanh()

    results = step(
        lambda x, _: attention(x, x, x, score_mod=score_mod, mask_mod=earlier), (x, table)
    )
    options = {"score_mod": formula, "mask_mod": earlier, "q_offset": 0}
    expected = step(lambda x, _: dense_attention(torch, x, x, x, **options), (x, table))
    torch.testing.assert_close(results, expected)


def test_a_row_can_be_unpacked():
    def score_mod(score, b, h, i, j):
        across, down = POINTS[i] - POINTS[j]
        return score + across * down + sum(POINTS[j]) / len(POINTS[j])

    x = layer_inputs()[0]
    bias = (POINTS[:, None] - POINTS).prod(-1) + POINTS.mean(-1)
    torch.testing.assert_close(
        attention(x, x, x, score_mod=score_mod), attention(x, x, x, bias=bias)
    )


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def without_gradients(score, *_):
    with torch.no_grad():
        gate = score.sigmoid()
    return score * gate


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("score_mod", "message"),
    [(lambda s, *_: Reversed.apply(s), "autograd.Function"), (without_gradients, "no_grad")],
)
def test_a_derivative_of_the_user_s_own_is_not_dropped(score_mod, message, compiled):
    x = layer_inputs()[0]
    run = torch.compile(attention, fullgraph=True, backend="eager") if compiled else attention
    with pytest.raises(RuntimeError, match=message):
        run(x, x, x, score_mod=score_mod)


@pytest.mark.parametrize(
    ("functions", "error", "message"),
    [
        ({"score_mod": 3}, TypeError, "score_mod is of type int"),
        ({"score_mod": lambda s, b, h, i, j: s.lgamma()}, NotImplementedError, "lgamma"),
        ({"score_mod": lambda s, b, h, i, j: torch.atan(s)}, NotImplementedError, "atan"),
        ({"score_mod": lambda s, b, h, i, j: s if i > j else 0}, TypeError, "torch.where"),
        ({"score_mod": lambda s, b, h, i, j: math.exp(s)}, TypeError, "Python value"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(3, 3)}, TypeError, r"shape \(3, 3\)"),
        ({"score_mod": lambda s, b, h, i, j: sum([s] * 1100)}, ValueError, "over 1024"),
        ({"score_mod": lambda s, b, h, i, j: s * (h in {0, 1})}, TypeError, "Python value"),
        ({"score_mod": lambda s, *_: s.type("torch.LongTensor")}, NotImplementedError, "a cast"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "expected torch.bool"),
    ],
)
def test_refusals(functions, error, message):
    x = layer_inputs()[0]
    with pytest.raises(error, match=message):
        attention(x, x, x, **functions)


def test_a_block_mask_has_the_tiles_classes(monkeypatch, device):
    monkeypatch.setattr(_block_mask, "_ROWS_AT_ONCE", 8000)
    blocks = block_mask(neighbourhood, 2, 3, 600, 530, device=device)
    expected = function_cases.tile_classes(neighbourhood(*np.ogrid[:2, :3, :600, :530]))
    assert set(expected.flat) == {0, 1, 2}
    np.testing.assert_array_equal(blocks.kinds.cpu(), expected)


@pytest.mark.parametrize("sizes", [(3, 2, 300, 300), (1, 1, 200, 140), (3, 2, 0, 300)])
def test_a_block_mask_changes_no_result_even_beyond_its_sizes(sizes):
    x = torch.randn(3, 300, 2, 8)
    run = functools.partial(attention, x, x, x, q_offset=-20)
    assert_same_bits(run(mask_mod=block_mask(neighbourhood, *sizes)), run(mask_mod=neighbourhood))


def test_a_block_mask_is_made_and_used_in_a_compiled_step():
    x, ids = torch.randn(1, 300, 2, 8), torch.arange(300) // 140

    def run():
        blocks = block_mask(lambda b, h, i, j: ids[i] == ids[j], None, 2, 300, 300)
        return attention(x, x, x, mask_mod=blocks), blocks.kinds

    out, kinds = torch.compile(run, fullgraph=True, backend="aot_eager")()
    assert kinds.tolist() == [[[[2, 1, 0], [1, 1, 1], [0, 1, 1]]]]
    torch.testing.assert_close(out, attention(x, x, x, q_segment_ids=ids, kv_segment_ids=ids))


def test_a_block_mask_for_each_sample():
    def kinds(ids):
        return block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 300, 300).kinds

    ids = torch.arange(300) // torch.tensor([[128], [200]])
    assert torch.equal(torch.vmap(kinds)(ids), torch.stack([*map(kinds, ids)]))


def test_a_block_mask_needs_the_sizes_that_its_function_depends_on():
    with pytest.raises(ValueError, match="heads is None"):
        block_mask(earlier, None, None, 10, 10)
    with pytest.raises(ValueError, match="q_len is -1"):
        block_mask(earlier, None, 2, -1, 10)
