"""What `linear` has beyond the other layers, which test_torch_layers.py covers with it."""

import pytest
import torch
import torch.nn.functional as theirs
from torch.utils.flop_counter import FlopCounterMode

import trueattn.torch.functional as ours
from layer_calls import random, step

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


@pytest.mark.parametrize(
    "shapes",
    [
        [(3,), (5, 3), (5,)],
        [(4, 3), (3,)],
        [(3,), (3,)],
        [(4, 3), (5, 3), ()],
        [(4, 3), (5, 3), (1, 5)],
        [(4, 3), (5, 3), (4, 1)],
        [(2, 0, 3), (5, 3), (5,)],
        [(4, 0), (5, 0), (5,)],
        [(4, 3), (0, 3), (0,)],
    ],
    ids=str,
)
def test_takes_pytorchs_shapes(shapes, device):
    inputs = random(*shapes, device=device)
    torch.testing.assert_close(step(ours.linear, inputs), step(theirs.linear, inputs))
    with torch.no_grad():
        torch.testing.assert_close(ours.linear(*inputs), theirs.linear(*inputs))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_generated_row_has_the_bits_of_training(dtype, device):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, dtype=dtype, device=device) for shape in [(3, 50, 800), (200, 800), 200]
    )
    whole = ours.linear(x, weight.requires_grad_(), bias)
    with torch.no_grad():
        for part in (2, 49), (slice(None), 7), (0, slice(5, 18)), (slice(1, 3), slice(0, 4)):
            assert torch.equal(ours.linear(x[part], weight, bias), whole[part])
        assert torch.equal(ours.linear(x, weight.T.contiguous().T, bias), whole)


def test_autocast_lowers_all_but_float64(device):
    inputs = random((4, 3), (5, 3), (5,), dtype=torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(step(ours.linear, inputs), step(theirs.linear, inputs))
        assert ours.linear(*[x.double() for x in inputs]).dtype == torch.float64


@pytest.mark.parametrize("dims", [(1, None, None), (None, 0, None), (0, 2, 1), (None, None, 0)])
def test_any_argument_may_be_mapped(dims):
    shapes = [(4, 3), (5, 3), (5,)]
    inputs = random(
        *[s if d is None else (*s[:d], 2, *s[d:]) for s, d in zip(shapes, dims, strict=True)]
    )

    def results(module):
        of_input = torch.func.grad(lambda *inputs: module.linear(*inputs).sin().sum())
        return *step(torch.vmap(module.linear, dims), inputs), torch.vmap(of_input, dims)(*inputs)

    torch.testing.assert_close(results(ours), results(theirs))


def test_exports_for_any_number_of_rows():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return ours.linear(x, self.weight, self.bias)

    model, x = Model(3, 5), torch.randn(9, 3)
    program = torch.export.export(model, (x[:4],), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert torch.equal(program.module()(x), model(x))


def test_the_flop_counter_counts_as_for_pytorch():
    x, weight = random((2, 4, 3), (5, 3))

    def flops(module, x):
        with FlopCounterMode(display=False) as counter:
            module.linear(x, weight).sum().backward()
        return counter.get_total_flops()

    assert flops(ours, x) == flops(theirs, x) > flops(ours, x.detach()) == flops(theirs, x.detach())
