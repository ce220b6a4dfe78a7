"""Tensor subclasses, function modes and other patches, beside the drop-in and `patch()`."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from compat_support import kernel_calls, normal
from ranks import meshes
from trueattn.torch import attention, patch
from trueattn.torch import scaled_dot_product_attention as ours

pytestmark = pytest.mark.filterwarnings("error:trueattn")


def by_name(*args, **kwargs):
    return functional.scaled_dot_product_attention(*args, **kwargs)


@pytest.fixture(params=["imported_early", "by_name", "ours"])
def sdpa(request):
    """Each way to reach trueattn, with what it needs."""
    torch.compiler.reset()
    with contextlib.nullcontext() if request.param == "ours" else patch(strict=True):
        yield globals()[request.param]


def maybe_compiled(function, compiled):
    return torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function


def ramp():
    """Two queries that weigh the values 1 to 4 alike."""
    return torch.zeros(1, 1, 2, 1), torch.zeros(1, 1, 4, 1), torch.arange(1.0, 5).view(1, 1, 4, 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_causal_bias(sdpa, compiled):
    q, k, v = ramp()
    run = maybe_compiled(lambda bias: sdpa(q, k, v, attn_mask=bias), compiled)
    for bias, expected in ((causal_upper_left, [1, 1.5]), (causal_lower_right, [2, 2.5])):
        with kernel_calls() as calls:
            assert run(bias(2, 4)).flatten().tolist() == pytest.approx(expected)
        assert calls == {"forward": 1}


def test_a_causal_bias_imported_inside_the_block_is_never_made_dense():
    script = """
import sys, torch, trueattn.torch
with trueattn.torch.patch(strict=True):
    torch.nn.functional.scaled_dot_product_attention(*[torch.ones(2, 2)] * 3)
    assert "torch._dynamo" not in sys.modules
    from torch.nn.attention.bias import CausalBias, causal_lower_right
    CausalBias._materialize = None
    q, k = torch.zeros(1, 1, 2, 1), torch.arange(1.0, 5).view(1, 1, 4, 1)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, k, causal_lower_right(2, 4))
assert out.flatten().tolist() == [2, 2.5]
assert CausalBias._dispatch.__module__ == "torch.nn.attention.bias"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Halves(torch.Tensor):
    """Stands for twice what it holds, as a quantised tensor stands for more than its codes."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is functional.scaled_dot_product_attention:
            with torch._C.DisableTorchFunctionSubclass():
                args = [x * 2 if isinstance(x, Halves) else x for x in args]
            return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs or {})


@pytest.mark.parametrize("compiled", [False, True])
def test_a_subclass_that_knows_pytorchs_function_is_asked(sdpa, compiled):
    q, k, v = ramp()
    run = maybe_compiled(lambda v: sdpa(q, k, v), compiled)
    with kernel_calls() as calls:
        assert run(v.as_subclass(Halves)).flatten().tolist() == [5, 5]
    assert calls == {"forward": 1}


class Tagged(torch.Tensor):
    pass


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


@pytest.mark.parametrize("kind", [Tagged, Logged])
def test_a_subclass_that_hands_the_call_on_keeps_its_type(sdpa, kind):
    q, k, v = ramp()
    with kernel_calls() as calls:
        out = sdpa(q, k, v.as_subclass(kind), causal_lower_right(2, 4))
    assert (type(out), out.flatten().tolist(), calls) == (kind, [2, 2.5], {"forward": 1})


class Causal(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        if func is functional.scaled_dot_product_attention:
            return func(*args, is_causal=True)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def causal_by_name():
    original = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = lambda *qkv: original(*qkv, is_causal=True)
    yield
    functional.scaled_dot_product_attention = original


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", [Causal, causal_by_name])
def test_a_mode_or_another_patch_acts_first_in_either_order(other, order):
    outer, inner = [patch(strict=True), other()][::order]
    with outer, inner, kernel_calls() as calls:
        out = by_name(*ramp())
    assert (out.flatten().tolist(), calls) == ([1, 1.5], {"forward": 1})
    assert functional.scaled_dot_product_attention is imported_early


def test_a_mode_sees_our_own_calls_as_operators():
    x = torch.ones(3, 2, 4)
    with Causal() as mode:
        attention(x, x, x)
    assert torch.ops.trueattn.attention.default in mode.seen


def test_a_subclass_with_its_own_operators():
    parts = [torch.randn(1, 2, 3, 4) for _ in range(2)]
    expected, x = [imported_early(part, part, part) for part in parts], TwoTensor(*parts)
    with pytest.warns(UserWarning, match="query is a TwoTensor"), patch():
        by_pytorch = by_name(x, x, x)
    for out in (by_pytorch, ours(x, x, x)):
        torch.testing.assert_close([out.a, out.b], expected)
    with pytest.raises(NotImplementedError, match="TwoTensor"), patch(strict=True):
        by_name(x, x, x)


def test_a_symbolic_trace_records_our_function():
    traced = torch.fx.symbolic_trace(lambda q, k, v: ours(q, k, v, is_causal=True))
    with kernel_calls() as calls:
        assert traced(*ramp()).flatten().tolist() == [1, 1.5]
    assert calls == {"forward": 1}


def attend_on_dtensors():
    torch.manual_seed(0)
    mesh, qkv = meshes(1)[0], [normal(4, 4, 9, 8) for _ in range(3)]

    def run(*qkv):
        return imported_early(*qkv, is_causal=True)

    expected = run(*qkv)
    for dim, compiled in ((0, False), (1, True), (2, False)):
        parts = [distribute_tensor(x, mesh, [Shard(dim)]) for x in qkv]
        with patch(strict=True), kernel_calls() as calls:
            out = maybe_compiled(run, compiled)(*parts)
        assert (out.placements, calls) == ((Shard(dim),), {"forward": 1})
        torch.testing.assert_close(out.full_tensor(), expected)
    out = maybe_compiled(ours, True)(*parts, is_causal=True)
    torch.testing.assert_close(out.full_tensor(), expected)


def test_dtensors(on_four_ranks):
    on_four_ranks(attend_on_dtensors)


def go_beyond_us_on_dtensors():
    mesh = meshes(1)[0]
    wide = distribute_tensor(torch.ones(4, 1, 2, 8193), mesh, [Shard(0)])
    with pytest.warns(UserWarning, match="head size"), patch(), sdpa_kernel(SDPBackend.MATH):
        out = imported_early(wide, wide, wide)
    torch.testing.assert_close(out.full_tensor(), wide.full_tensor())
    torch.manual_seed(0)
    x = distribute_tensor(normal(4, 1, 2, 5, 8).detach(), mesh, [Shard(0)])
    mapped = torch.func.vmap(lambda q: imported_early(q, q, q))
    with sdpa_kernel(SDPBackend.MATH):
        with pytest.warns(UserWarning, match="under torch.func"), patch():
            out = mapped(x)
        torch.testing.assert_close(out.full_tensor(), mapped(x.full_tensor()))


def test_what_we_cannot_serve_on_dtensors(on_four_ranks):
    on_four_ranks(go_beyond_us_on_dtensors)


def attend_in_context_parallel(order, causal):
    from torch.distributed.tensor.experimental import _attention as parallel

    torch.manual_seed(0)
    mesh, qkv = meshes(1)[0], [normal(2, 3, 16, 8) for _ in range(3)]
    d_out = torch.randn(2, 3, 16, 8, dtype=torch.float64)
    out = imported_early(*qkv, is_causal=causal)
    expected = [out, *torch.autograd.grad(out, qkv, d_out)]

    buffers = [x.detach().clone() for x in (*qkv, d_out)]
    sharded = parallel.context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4)
    outer, inner = [patch(strict=True), sharded][::order]
    with outer, inner:
        *qkv, d_out = [x.clone().requires_grad_() for x in buffers]
        out = by_name(*qkv, is_causal=causal)
        results = [out, *torch.autograd.grad(out, qkv, d_out)]
        with pytest.raises(NotImplementedError, match="ring_attention"):
            by_name(*qkv, torch.ones(1, 1, 4, 16, dtype=torch.bool))
    results = parallel.context_parallel_unshard(mesh, results, [2] * 4)
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize(("order", "causal"), [(1, True), (-1, True), (1, False)])
def test_pytorchs_context_parallel_runs_as_a_ring(on_four_ranks, order, causal):
    on_four_ranks(attend_in_context_parallel, order, causal)
