"""The layers on DTensors against one device. Each test has a part that all four ranks run."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import trueattn.torch.functional as ours
from layer_calls import CALLS, CLASSES, ROWS, network, on, random, step
from ranks import meshes


def mesh(dimensions):
    return meshes(dimensions)[0]


def shard(tensor, placements):
    return distribute_tensor(tensor, mesh(len(placements)), placements, src_data_rank=None)


def placed(tensor, placements):
    whole = DTensor.from_local(tensor, mesh(len(placements)), [Replicate()] * len(placements))
    return whole.redistribute(placements=placements)


def match_one_device(dims):
    for name, (_, *shapes) in CALLS.items():
        inputs = random(*shapes)

        def sharded(x, *others, name=name):
            first = [Shard(dim % x.ndim) if x.ndim else Replicate() for dim in dims]
            rest = [Shard(0)] + [Replicate()] * (len(dims) - 1)
            return on(ours, name)(
                placed(x, first), *[placed(y, rest) for y in others]
            ).full_tensor()

        results, expected = step(sharded, inputs), step(on(ours, name), inputs)
        torch.testing.assert_close(results, expected, msg=lambda text, at=name: f"{at}: {text}")


@pytest.mark.parametrize("dims", [(0,), (1,), (-1,), (0, 1)])
def test_every_layer_matches_one_device(on_four_ranks, dims):
    on_four_ranks(match_one_device, dims)


def penalise_the_gradient():
    x, weight, factors = random((8, 4), (4,), (8, 4))

    def second_gradients(place):
        # The factors lie otherwise, so the output's gradient does too.
        y = ours.layer_norm(place(x, [Shard(0)]), (4,), weight) * place(factors, [Shard(1)])
        loss = (y.full_tensor() if isinstance(y, DTensor) else y).square().sum()
        firsts = torch.autograd.grad(loss, (x, weight), create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in firsts), (x, weight, factors))

    torch.testing.assert_close(second_gradients(placed), second_gradients(lambda x, _: x))


def test_second_derivatives(on_four_ranks):
    on_four_ranks(penalise_the_gradient)


def keep_rows_in_place():
    x, weight = random((8, 6, 4), (4,))
    x = shard(x.detach(), [Shard(0), Shard(1)])
    with CommDebugMode() as traffic:
        y = ours.max_pool1d(ours.softmax(ours.gelu(ours.layer_norm(x, (4,), weight)), 2), 2)
    assert (traffic.get_total_counts(), y.placements) == (0, x.placements)
    columns = shard(torch.ones(6, 4), [Replicate(), Shard(0)])
    rows = shard(torch.ones(8, 4), [Shard(0), Replicate()])
    with CommDebugMode() as traffic:
        y = ours.linear(rows, columns)
    assert (traffic.get_total_counts(), y.placements) == (0, (Shard(0), Shard(1)))
    parts = DTensor.from_local(torch.tensor([mesh(1).get_rank() - 1.0]), mesh(1), [Partial()])
    assert ours.relu(parts).full_tensor().tolist() == [2]


def test_independent_rows_do_not_travel_and_sums_are_finished_first(on_four_ranks):
    on_four_ranks(keep_rows_in_place)


def train_a_network(compiled):
    run = torch.compile(network, backend="aot_eager", fullgraph=True) if compiled else network
    x, weight = random((4, 5, 9, 7), (5,))
    running = torch.ones(2, 2, 5, dtype=torch.float64)
    expected = network(x, weight, *running[0], CLASSES[:, 0])
    mean, variance = running[1, 0].clone(), shard(running[1, 1], [Replicate()])
    loss = run(placed(x, [Shard(1)]), weight, mean, variance, shard(CLASSES[:, 0], [Shard(0)]))
    torch.testing.assert_close(
        (loss.to_local(), mean, variance.to_local(), *torch.autograd.grad(loss, (x, weight))),
        (expected, *running[0], *torch.autograd.grad(expected, (x, weight))),
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_network_with_running_statistics(on_four_ranks, compiled):
    on_four_ranks(train_a_network, compiled)


def compile_for_any_length():
    def block(x):
        return ours.softmax(ours.layer_norm(x, (4,)), -1)

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    # PyTorch reuses a static graph on a rank whose shard keeps its size, so every shard changes.
    for length in (7, 18, 23):
        (x,) = random((length, 4))
        results = step(lambda x: compiled(placed(x, [Shard(0)])).full_tensor(), [x])
        torch.testing.assert_close(results, step(block, [x]))


def test_compiled_code_takes_new_lengths_and_uneven_shards(on_four_ranks):
    on_four_ranks(compile_for_any_length)


def refuse_bad_input():
    x, classes = shard(torch.ones(ROWS), [Shard(0)]), CLASSES.clone()
    classes[3, 0] = 5
    with pytest.raises(ValueError, match="target holds 5"):
        ours.cross_entropy(x, shard(classes, [Shard(0)]))
    with pytest.raises(ValueError, match=r"weight has shape \(4\)"):
        ours.layer_norm(x, (3,), torch.ones(4))
    with pytest.raises(ValueError, match="weight is on DeviceMesh"):
        ours.layer_norm(x, (3,), shard(torch.ones(3), [Replicate()] * 2))


def test_bad_input_raises_on_every_rank(on_four_ranks):
    on_four_ranks(refuse_bad_input)
