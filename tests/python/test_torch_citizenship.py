"""What holds for every operator: devices, storage, empty maps, the profiler, the FLOP counter."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import problems
import trueattn.torch.functional as ours
from layer_calls import CALLS, ONE_OF_EACH, on, random
from torch_support import to_torch
from trueattn.torch import attention, patch, scaled_dot_product_attention

EVERYTHING = tuple(option for option in problems.OPTIONS if option != "q_positions")


def operands(name, device="cpu"):
    """A function, and a tensor for each argument that takes one."""
    x, row = torch.randn(4, 8, device=device), torch.ones(8, device=device)
    if name == "attention":
        arguments = to_torch(problems.problem(EVERYTHING), device)
        seeds = {"seed": torch.tensor(1), "dropout_origin": torch.arange(4)}
        return attention, arguments | {name: x.to(device) for name, x in seeds.items()}
    arguments = {
        "gelu": {},
        "softmax": {"dim": 1, "dtype": torch.float64},
        "max_pool1d": {"kernel_size": 2},
        "cross_entropy": {"target": torch.arange(4, device=device), "weight": row},
        "layer_norm": {"normalized_shape": (8,), "weight": row, "bias": row.clone()},
        "batch_norm": {"running_mean": row, "running_var": row.clone(), "training": True},
        "linear": {"weight": torch.ones(8, 8, device=device), "bias": row},
    }[name]
    return getattr(ours, name), {"input": x, **arguments}


def tensors_among(arguments):
    return [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]


FUNCTIONS = ["attention", "gelu", "softmax", "max_pool1d", "cross_entropy", "layer_norm"]
FUNCTIONS += ["batch_norm", "linear"]


def shrink(tensor, keep):
    """Leaves the storage with this share of its bytes."""
    storage = tensor.untyped_storage()
    storage.resize_(int(storage.nbytes() * keep))
    return tensor


def view_with_offset(tensor):
    return torch.stack([tensor, tensor])[1]


@pytest.mark.parametrize("keep", [0, 0.999])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_view_beyond_its_storage_is_refused(name, autocast, keep, device):
    function, arguments = operands(name, device)
    for operand in tensors_among(arguments):
        freed = {operand: shrink(view_with_offset(arguments[operand]), keep)}
        with torch.autocast(device, enabled=autocast), pytest.raises(ValueError) as error:
            function(**arguments | freed)
        assert str(error.value).startswith(f"{operand} has a storage of")


@pytest.mark.parametrize("name", ["attention", "gelu", "layer_norm"])
def test_a_freed_view_is_refused_under_vmap(name):
    function, arguments = operands(name)
    operand = tensors_among(arguments)[0]
    freed = shrink(view_with_offset(arguments[operand][None, None]), 0)
    with pytest.raises(ValueError, match=f"{operand} has a storage of"):
        torch.vmap(torch.vmap(lambda x: function(**arguments | {operand: x})))(freed)


@pytest.mark.parametrize("operand", ["query", "key", "value", "attn_mask"])
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 2, 1, 2, 3)])
@pytest.mark.parametrize("way", ["function", "patch", "vmap"])
def test_the_drop_in_refuses_a_freed_view(way, leading, operand):
    x = torch.ones(*leading, 4, 4, requires_grad=True)
    arguments = {"query": x, "key": x, "value": x, "attn_mask": x > 0}
    whole = arguments[operand][None] if way == "vmap" else arguments[operand]
    freed = shrink(view_with_offset(whole), 0)

    def call(tensor, function=scaled_dot_product_attention):
        return function(**arguments | {operand: tensor})

    with pytest.raises(ValueError, match="has a storage of 0 bytes"), patch():
        if way == "patch":
            call(freed, torch.nn.functional.scaled_dot_product_attention)
        else:
            (torch.vmap(call) if way == "vmap" else call)(freed)


@pytest.mark.parametrize("through_the_operator", [False, True])
def test_operands_without_a_gradient_may_come_from_inference_mode(through_the_operator, device):
    _, arguments = operands("attention", device)
    q = arguments["q"].requires_grad_()
    expected = torch.autograd.grad(attention(**arguments).sum(), q)
    with torch.inference_mode():
        for name in set(tensors_among(arguments)) - {"q", "k", "v"}:
            arguments[name] = arguments[name].clone()

    def loss(q):
        return attention(**arguments | {"q": q}).sum()

    gradient = (
        torch.func.grad(loss)(q) if through_the_operator else torch.autograd.grad(loss(q), q)[0]
    )
    assert torch.equal(gradient, *expected)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "softmax"])
def test_the_backward_pass_checks_what_was_saved_and_the_cotangent(name, device):
    function, arguments = operands(name, device)
    leaf = arguments["q" if name == "attention" else "input"].requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(view_with_offset(x.detach())) or saved[-1], lambda x: x
    ):
        out = function(**arguments)
    d_out = view_with_offset(torch.ones_like(out))
    for tensor in [*saved, d_out]:
        intact = tensor.untyped_storage().clone()
        shrink(tensor, 0)
        with pytest.raises(ValueError, match="has a storage of 0 bytes"):
            torch.autograd.grad(out, leaf, d_out, retain_graph=True)
        tensor.untyped_storage().resize_(intact.nbytes()).copy_(intact)


@pytest.mark.parametrize(
    "name", ["attention", "cross_entropy", "layer_norm", "batch_norm", "linear"]
)
def test_one_meta_tensor_among_real_ones_is_refused(name):
    function, arguments = operands(name)
    for operand in tensors_among(arguments):
        with pytest.raises(ValueError, match="meta"):
            function(**arguments | {operand: arguments[operand].to("meta")})


@pytest.mark.parametrize(
    "name", ["attention", "cross_entropy", "layer_norm", "batch_norm", "linear"]
)
def test_fake_tensors_on_two_devices_are_refused(name):
    function, arguments = operands(name)
    operand = tensors_among(arguments)[1]
    with FakeTensorMode() as mode, pytest.raises(ValueError, match=f"{operand} is on cuda"):
        fakes = {name: mode.from_tensor(arguments[name]) for name in tensors_among(arguments)}
        elsewhere = torch.empty(fakes[operand].shape, dtype=fakes[operand].dtype, device="cuda")
        function(**arguments | fakes | {operand: elsewhere})


@pytest.mark.parametrize("name", CALLS)
def test_meta_tensors_give_the_layers_shapes_in_both_passes(name):
    def step(device):
        inputs = random(*CALLS[name][1:], device=device)
        result = on(ours, name)(*inputs)
        results = (result, *torch.autograd.grad(result, inputs, torch.ones_like(result)))
        return [(x.shape, x.dtype) for x in results]

    assert step("meta") == step("cpu")


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "rms_norm", "batch_norm", "cross_entropy_dense"])
def test_a_layer_maps_over_nothing(name):
    shapes = CALLS[name][1:]
    first, *shared = random((0, *shapes[0]), *shapes[1:])
    dims, one = (0, *[None] * len(shared)), on(ours, name)(*random(*shapes))
    out = torch.vmap(on(ours, name), dims)(first, *shared)
    assert out.shape == (0, *one.shape)
    assert not any(x.any() for x in torch.autograd.grad(out.sum(), (first, *shared)))
    gradient = torch.func.grad(lambda *inputs: on(ours, name)(*inputs).sum())
    assert torch.vmap(gradient, dims)(first, *shared).shape == first.shape


@pytest.mark.parametrize("run", [attention, scaled_dot_product_attention])
def test_attention_maps_over_nothing(run):
    q, k = torch.ones(0, 3, 3, 4), torch.ones(3, 3, 4)
    dropout = {"dropout" if run is attention else "dropout_p": 0.5}
    gradients = torch.func.grad(lambda q, k: run(q, k, k, **dropout).sum(), (0, 1))
    results = torch.vmap(gradients, (0, None), randomness="different")(q, k)
    assert [x.shape for x in results] == [q.shape] * 2


class Copies(TorchDispatchMode):
    """Notes the operators that take a CPU tensor, and give one on another device."""

    def __init__(self):
        self.operators = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        is_from_cpu = any(isinstance(x, torch.Tensor) and x.is_cpu for x in arguments)
        if is_from_cpu and isinstance(result, torch.Tensor) and not result.is_cpu:
            self.operators.add(operator)
        return result


def numbers_on_the_cpu():
    numbers = {"q_offset": 2, "kv_lengths": 3, "mask": True, "bias": 0.5, "sinks": 1.0, "seed": 7}
    return {name: torch.tensor(x) for name, x in numbers.items()} | {
        "dropout": 0.5,
        "dropout_origin": torch.arange(4),
    }


def test_numbers_on_the_cpu_travel_as_kernel_arguments():
    q, numbers = torch.ones(5, 2, 4, device="meta"), numbers_on_the_cpu()
    with Copies() as copies:
        attention(q, q, q, **numbers)
    assert copies.operators == {torch.ops.aten.add.Tensor}


@pytest.mark.gpu
def test_numbers_on_the_cpu_are_captured_in_a_cuda_graph():
    q, numbers = torch.randn(5, 2, 4), numbers_on_the_cpu()
    expected, q = attention(q, q, q, **numbers), q.cuda()
    attention(q, q, q, **numbers)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(q, q, q, **numbers)
    graph.replay()
    torch.testing.assert_close(out.cpu(), expected)


def test_the_profiler_shows_each_call_once(device):
    x = torch.randn(2, 6, 3, 4, device=device, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = ours.softmax(ours.gelu(ours.layer_norm(attention(x, x, x), (4,))), 1)
        ours.cross_entropy(ours.max_pool2d(y, 2), x[..., :1, :2].detach()).backward()
    counts = {row.key: row.count for row in profile.key_averages() if "trueattn::" in row.key}
    names = ["attention", "norm", "activation", "softmax", "pool", "cross_entropy"]
    assert counts == {f"trueattn::{name}{end}": 1 for name in names for end in ("", "_backward")}


def test_the_flop_counter_counts_as_for_pytorchs_fused_kernels(device):
    q, k, v = (
        torch.randn(2, heads, length, 8, device=device, requires_grad=True)
        for heads, length in ((4, 3), (2, 5), (2, 5))
    )

    def flops(run):
        with FlopCounterMode(display=False) as counter:
            out = run(q, k, v, is_causal=True, enable_gqa=True)
            forward = counter.get_total_flops()
            out.sum().backward()
        return forward, counter.get_total_flops() - forward

    product = 2 * (2 * 4 * 3 * 5 * 8)
    assert flops(scaled_dot_product_attention) == (2 * product, 5 * product)
    with patch():
        assert flops(torch.nn.functional.scaled_dot_product_attention) == (2 * product, 5 * product)


def test_a_flop_counter_that_is_imported_late_counts():
    script = """
import sys, torch
from trueattn.torch import attention
assert "torch.utils.flop_counter" not in sys.modules
q, v = torch.zeros(3, 1, 4), torch.arange(6.0).view(3, 1, 2)
assert attention(q, q, v)[0, 0].tolist() == [2, 3]
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    attention(q, q, v)
assert counter.get_total_flops() == 2 * 3 * 3 * (4 + 2)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
