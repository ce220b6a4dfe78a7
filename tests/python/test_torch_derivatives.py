"""Forward mode and second derivatives in PyTorch, by every route, and a trained scale."""

import functools
import importlib.util
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import layer_calls
import problems
from derivative_cases import KINDS, derivative
from function_cases import RandomFunctions, dense_attention
from torch_support import assert_same_bits, to_torch
from trueattn.compat.flash_attn import flash_attn_func
from trueattn.compat.flex_attention import flex_attention
from trueattn.compat.torch_varlen import varlen_attn
from trueattn.torch import attention, packed_attention, patch, scaled_dot_product_attention
from trueattn.torch.functional import silu

# PyTorch scripts its own rules for forward mode.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-8, atol=1e-8)
FLOATS = ("q", "k", "v", "bias", "sinks", "alibi_slopes")


def pytorchs(*arguments, **keywords):
    return torch.nn.functional.scaled_dot_product_attention(*arguments, **keywords)


def math_attention(*arguments, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        return pytorchs(*arguments, **keywords)


def noise(*shape, seed=0, device="cpu"):
    return torch.randn(
        shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    ).to(device)


def check_twice(function, inputs, batches_tangents=True):
    inputs = [x.double().requires_grad_() for x in inputs]
    batched = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(
        function,
        inputs,
        check_forward_ad=True,
        check_batched_forward_grad=batches_tangents,
        **batched,
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **batched)


def test_finite_differences_with_every_option(device):
    options = [x for x in problems.OPTIONS if x not in ("scale", "q_positions")]
    arguments = to_torch(problems.problem(options, dtype="float64", q_len=5, kv_len=7), device)

    def function(scale, *floats):
        return attention(
            **arguments | dict(zip(FLOATS, floats, strict=True)), scale=scale, return_lse=True
        )

    check_twice(
        function, [torch.tensor(0.4, device=device), *[arguments[x].nan_to_num() for x in FLOATS]]
    )


def test_finite_differences_of_packs_that_share_their_keys(device):
    starts = torch.tensor([0, 3, 3, 8], device=device)

    def function(q, k, v, slopes, table, scale):
        def score_mod(score, b, h, i, j):
            return (score * table[b, j]).tanh()

        return packed_attention(
            q,
            k,
            v,
            starts,
            starts,
            causal=True,
            alibi_slopes=slopes,
            score_mod=score_mod,
            scale=scale,
        )

    shapes = [(2, 9, 2, 3), (9, 1, 3), (9, 1, 4), (3, 2), (6, 5), ()]
    check_twice(function, [noise(*x, seed=n, device=device) for n, x in enumerate(shapes)])


@pytest.mark.parametrize("seed", range(12))
def test_random_functions(seed, device):
    case = RandomFunctions(seed, torch, lambda x: x.double())
    x, fixed = to_torch(case.arrays(), device)
    u, w = ({name: noise(*a.shape, seed=n, device=device) for name, a in x.items()} for n in (1, 2))

    def through(attend):
        return lambda x: attend(x["q"], x["k"], x["v"], q_offset=3, **case.bind(x | fixed))

    with torch.device(device):
        for kind in KINDS:
            expected = derivative(
                kind, torch.func, through(functools.partial(dense_attention, torch)), x, u, w
            )
            torch.testing.assert_close(
                derivative(kind, torch.func, through(attention), x, u, w),
                expected,
                rtol=1e-6,
                atol=1e-6,
            )


def model_of(attend):
    """A function of one tensor, through every input, and a loss on that."""
    bias = noise(2, 4, 4, seed=1)

    def function(x):
        return attend(x, x.cos(), x * 2, bias * x[0, 0, 0, 0])

    return function, lambda x: function(x).sin().sum()


def _dual(function, _, x, u):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, u))).tangent


def _dual_gradient(_, loss, x, u):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone().requires_grad_(), u)
        return forward_ad.unpack_dual(torch.autograd.grad(loss(dual), dual)[0]).tangent


def _penalty(loss, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(x), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


def _through_a_jvp(function, _, x, u):
    x, u = x.clone().requires_grad_(), u.clone().requires_grad_()
    return torch.autograd.grad(jvp(function, (x,), (u,))[1].square().sum(), (x, u))


def _compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


ROUTES = {
    "jvp": lambda f, _, x, u: jvp(f, (x,), (u,)),
    "jvp without grad mode": torch.no_grad()(lambda f, _, x, u: jvp(f, (x,), (u,))),
    "jacfwd": lambda f, _, x, u: jacfwd(f)(x),
    "hessian": lambda _, loss, x, u: hessian(loss)(x),
    "jacfwd twice": lambda _, loss, x, u: jacfwd(jacfwd(loss))(x),
    "jacrev twice": lambda _, loss, x, u: jacrev(jacrev(loss))(x),
    "jacrev of jacfwd": lambda _, loss, x, u: jacrev(jacfwd(loss))(x),
    "jvp of vmap": lambda f, _, x, u: jvp(vmap(f), (torch.stack([x, u]),), (torch.stack([u, x]),)),
    "vmap of hvp": lambda _, loss, x, u: vmap(lambda y: jvp(grad(loss), (y,), (u,)))(
        torch.stack([x, u])
    ),
    "linearize": lambda f, _, x, u: torch.func.linearize(f, x)[1](u),
    "dual tensors": _dual,
    "a dual tensor's gradient": _dual_gradient,
    "backward through a jvp": _through_a_jvp,
    "penalty": lambda _, loss, x, u: _penalty(loss, x),
    "penalty of a checkpoint": lambda _, loss, x, u: _penalty(
        functools.partial(checkpoint, loss, use_reentrant=False), x
    ),
    "functional.jvp": lambda f, _, x, u: functional.jvp(f, x, u),
    "functional.hvp": lambda _, loss, x, u: functional.hvp(loss, x, u),
    "batched gradients": lambda f, _, x, u: functional.jacobian(f, x, vectorize=True),
    "batched hessian": lambda _, loss, x, u: functional.hessian(loss, x, vectorize=True),
    "batched hessian in forward mode": lambda _, loss, x, u: functional.hessian(
        loss, x, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
}
COMPILED = ("jvp", "hessian")


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_matches_math_attention(route):
    x, u = noise(1, 2, 4, 3), noise(1, 2, 4, 3, seed=2)
    expected = ROUTES[route](*model_of(math_attention), x, u)
    assert_close(ROUTES[route](*model_of(scaled_dot_product_attention), x, u), expected)
    with patch(strict=True):
        assert_close(ROUTES[route](*model_of(pytorchs), x, u), expected)


@pytest.mark.parametrize("route", COMPILED)
def test_compiled_routes(route):
    x, u = noise(1, 2, 4, 3), noise(1, 2, 4, 3, seed=2)
    expected = ROUTES[route](*model_of(math_attention), x, u)
    with patch(strict=True):
        assert_close(
            _compiled(functools.partial(ROUTES[route], *model_of(pytorchs)))(x, u), expected
        )


def _backward_through(second):
    def third(loss, x, u):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(second(loss, x, u).square().sum(), x)

    return third


def _along(function, u):
    return lambda x: jvp(function, (x,), (u,))[1]


THIRD = {
    "create_graph": _backward_through(
        lambda loss, x, u: functional.vhp(loss, x, u, create_graph=True)[1]
    ),
    "through hvp": _backward_through(
        lambda loss, x, u: functional.hvp(loss, x, u, create_graph=True)[1]
    ),
    "through two jvps": _backward_through(lambda loss, x, u: _along(_along(loss, u), u)(x)),
    "through a jvp of grad": _backward_through(lambda loss, x, u: _along(grad(loss), u)(x)),
    "three jvps": lambda loss, x, u: _along(_along(_along(loss, u), u), u)(x),
    "two jvps of grad": lambda loss, x, u: _along(_along(grad(loss), u), u)(x),
}


@pytest.mark.parametrize("route", THIRD)
def test_a_third_derivative_raises_or_under_patch_is_true(route):
    x, u = noise(1, 2, 4, 3), noise(1, 2, 4, 3, seed=2)
    with pytest.raises(NotImplementedError, match="third derivative"):
        THIRD[route](model_of(scaled_dot_product_attention)[1], x, u)
    with pytest.raises(NotImplementedError, match="third derivative"), patch(strict=True):
        THIRD[route](model_of(pytorchs)[1], x, u)
    expected = THIRD[route](model_of(math_attention)[1], x, u)
    with pytest.warns(UserWarning, match="third derivative"), patch(), sdpa_kernel(SDPBackend.MATH):
        assert_close(THIRD[route](model_of(pytorchs)[1], x, u), expected)


def test_paged_keys_have_no_tangent():
    q, pages, table = noise(1, 2, 1, 4), noise(3, 2, 1, 4), torch.tensor([[2, 0]])
    whole = pages[table].flatten(1, 2)
    assert_same_bits(
        jvp(lambda q: attention(q, pages, pages, page_table=table), (q,), (q,)),
        jvp(lambda q: attention(q, whole, whole), (q,), (q,)),
    )
    with pytest.raises(NotImplementedError, match="k is paged"):
        jvp(lambda k: attention(q, k, pages, page_table=table), (pages,), (pages,))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_tangent_survives_rows_that_one_key_dominates(dtype, device):
    _, k, v, *moved = (noise(1, 70, 2, 32, seed=n, device=device) for n in range(6))
    primals, tangents = (
        [x.to(dtype) for x in (k * 8, k * 8, v)],
        [x.to(dtype) for x in (moved[0] * 8, moved[1] * 8, moved[2])],
    )
    got = jvp(attention, tuple(primals), tuple(tangents))[1]
    exact = jvp(attention, tuple(x.double() for x in primals), tuple(x.double() for x in tangents))[
        1
    ]
    assert (got - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("value", [0.3, -0.2, 0.0])
def test_a_tensor_scale_rounds_nothing_and_trains_beside_padding(value, device):
    arguments = to_torch(problems.problem(["q_lengths", "softcap"], dtype="bfloat16"), device)
    scale = torch.tensor(value, requires_grad=True)
    out = attention(**arguments, scale=scale)
    wide = {name: arguments[name].double().nan_to_num() for name in "qkv"}
    exact_scale = scale.detach().double().requires_grad_()
    exact = attention(**arguments | wide | {"q": wide["q"] * exact_scale}, scale=1.0)
    torch.testing.assert_close(out, attention(**arguments, scale=value))
    gradients = [
        torch.autograd.grad(y.square().sum(), x)[0].item()
        for y, x in ((out, scale), (exact, exact_scale))
    ]
    assert gradients[0] == pytest.approx(gradients[1], rel=0.03)


def test_a_tensor_scale_serves_decoding(device):
    q, k = (noise(2, n, 2, 64, seed=n, device=device).float() for n in (1, 2100))
    expected = attention(q, k, k, scale=-0.3)
    torch.testing.assert_close(attention(q, k, k, scale=torch.tensor(-0.3)), expected)


def test_a_row_of_nan_has_a_tangent_of_nan(device):
    q, k = noise(1, 5, 1, 4, device=device), noise(1, 5, 1, 4, seed=1, device=device)
    q[0, 3] = torch.nan
    out, t_out = jvp(lambda q: attention(q, k, k), (q,), (k,))
    assert out[0, 3].isnan().all() and torch.equal(t_out.isnan(), out.isnan())


@pytest.mark.parametrize("kind", KINDS)
def test_where_guards_the_branch_that_it_does_not_take(kind, device):
    def function(root):
        def score_mod(s, b, h, i, j):
            return torch.where(s > 0, root(s) * s, s)

        return lambda x: attention(x["q"], x["k"], x["k"], score_mod=score_mod)

    x, u, w = (
        {name: noise(1, 6, 2, 4, seed=n + at, device=device) for at, name in enumerate("qk")}
        for n in (0, 2, 4)
    )
    roots = (torch.sqrt, lambda s: s.abs().sqrt())
    assert_close(*(derivative(kind, torch.func, function(root), x, u, w) for root in roots))


def test_a_tiny_scale_trains_in_float16():
    q, scale = noise(1, 9, 2, 8).half(), torch.tensor(1e-7)

    def derivatives(q):
        def function(scale):
            return attention(q, q, q, scale=scale).double()

        t_out = jvp(function, (scale,), (torch.ones(()),))[1]
        return t_out, grad(lambda scale: (function(scale) * q).sum())(scale)

    torch.testing.assert_close(derivatives(q), derivatives(q.double()), rtol=0.01, atol=0.01)


def test_a_tiny_scale_keeps_the_gradient_of_the_keys():
    x, scale = noise(1, 9, 2, 8).float(), torch.tensor(1e-27, requires_grad=True)

    def d_k(scale):
        k = x.clone().requires_grad_()
        return torch.autograd.grad((attention(x, k, x, scale=scale) * x).sum(), k)[0] * 1e27

    assert d_k(1e-27).norm() > 1
    torch.testing.assert_close(d_k(scale), d_k(1e-27))


DROP_INS = {
    "flash": lambda x, scale: flash_attn_func(x, x, x, softmax_scale=scale),
    "flex": lambda x, scale: flex_attention(*[x.transpose(1, 2)] * 3, scale=scale).transpose(1, 2),
    "varlen": lambda x, scale: varlen_attn(
        *[x[0]] * 3, *[torch.tensor([0, 5])] * 2, 5, 5, scale=scale
    )[None],
    "sdpa": lambda x, scale: scaled_dot_product_attention(
        *[x.transpose(1, 2)] * 3, scale=scale
    ).transpose(1, 2),
}


@pytest.mark.parametrize("name", DROP_INS)
def test_no_drop_in_drops_the_derivative_of_its_scale(name):
    x, scale = noise(1, 5, 2, 4), noise()
    function = functools.partial(DROP_INS[name], x)
    expected = jvp(lambda scale: attention(x, x, x, scale=scale), (scale,), (scale,))[1]
    assert_close(_dual(function, None, scale, scale), expected)
    if name != "sdpa":  # As PyTorch's does, it refuses a scale that requires a gradient.
        assert_close(jacrev(function)(scale) * scale, expected)


def test_other_numbers_of_a_drop_in_have_no_derivative():
    x = noise(1, 5, 2, 4)
    with pytest.raises(NotImplementedError, match="softcap has no derivative"):
        flash_attn_func(x, x, x, softcap=torch.ones((), requires_grad=True))


def test_dual_tensors_in_a_graph_that_runs_eagerly():
    def function(x):
        return attention(silu(x), x, x)

    x, run = noise(1, 5, 2, 4), functools.partial(_dual, function, None)
    assert_close(torch.compile(run, backend="eager", fullgraph=True)(x, x), run(x, x))


def test_a_tensor_scale_is_mapped_and_compiled():
    q, scales = noise(1, 5, 2, 4), torch.tensor([0.5, 2.0], dtype=torch.float64)

    def function(scale):
        return attention(q, q, q, scale=scale)

    expected = torch.stack([function(scale) for scale in scales.tolist()])
    assert_close(vmap(function)(scales), expected)
    assert_close(_compiled(function)(scales[1]), expected[1])
    with pytest.raises(ValueError, match=r"scale has shape \(2,\)"):
        function(scales)
    with pytest.raises(TypeError, match=r"scale has type torch\.int64"):
        function(torch.tensor(2))


@pytest.mark.parametrize("name", layer_calls.CALLS)
def test_the_layers(name, device):
    inputs = layer_calls.random(*layer_calls.CALLS[name][1:], device=device)
    ours = layer_calls.on(layer_calls.ours, name)
    # The tangents of PyTorch's own max pooling cannot be batched that way.
    check_twice(ours, [x.detach() for x in inputs], batches_tangents="max_pool" not in name)
    x, u, w = (
        {at: noise(*a.shape, seed=n + at, device=device) for at, a in enumerate(inputs)}
        for n in (0, 3, 6)
    )
    results = [derivative(kind, torch.func, lambda x: ours(*x.values()), x, u, w) for kind in KINDS]
    assert_close(results[2:4], results[3:])
    # The second derivative in forward mode, by a difference of the first.
    ahead, behind = ({at: x[at] + step * w[at] for at in x} for step in (1e-6, -1e-6))
    first = [
        derivative(KINDS[0], torch.func, lambda x: ours(*x.values()), at, u, w)
        for at in (ahead, behind)
    ]
    torch.testing.assert_close(results[1], (first[0] - first[1]) / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("route", ["jvp", "hessian", "jacrev twice", "penalty"])
def test_16_bit_layers_beside_attention(route):
    def model(layers, attend):
        def function(x):
            x = layers.gelu(layers.rms_norm(x, (3,)))
            return attend(x, x, layers.softmax(x, -1))

        return function, lambda x: function(x).square().sum()

    x, u = noise(1, 2, 4, 3).bfloat16(), noise(1, 2, 4, 3, seed=2).bfloat16()
    expected = ROUTES[route](*model(torch.nn.functional, math_attention), x.double(), u.double())
    ours = functools.partial(ROUTES[route], *model(layer_calls.ours, scaled_dot_product_attention))
    for run in (ours, _compiled(ours)) if route in COMPILED else (ours,):
        torch.testing.assert_close(run(x, u), expected, rtol=0.1, atol=0.1, check_dtype=False)


class Potential(torch.nn.Module):
    """The energy of some atoms. Their distances enter as the bias."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(4, 16)
        self.radial = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.SiLU(), torch.nn.Linear(8, 2))
            for _ in range(2)
        )
        self.qkv = torch.nn.ModuleList(torch.nn.Linear(16, 48) for _ in range(2))
        self.energy = torch.nn.Linear(16, 1)

    def forward(self, attend, kinds, places, is_atom):
        x = self.embed(kinds)
        distances = (
            (places[:, :, None] - places[:, None]).square().sum(-1, keepdim=True) + 0.1
        ).sqrt()
        for radial, qkv in zip(self.radial, self.qkv, strict=True):
            bias = radial(distances).movedim(-1, 1).masked_fill(~is_atom[:, None, None], -torch.inf)
            heads = qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            x = x + attend(*heads, bias).transpose(1, 2).flatten(2).tanh()
        return (self.energy(x)[..., 0] * is_atom).sum()


def test_the_force_loss_of_a_transformer_whose_bias_depends_on_its_input(device):
    torch.manual_seed(0)
    model, kinds = Potential().to(device), torch.randint(4, (3, 70), device=device)
    places, forces = torch.randn(2, 3, 70, 3, device=device)
    is_atom = (torch.arange(70) < torch.tensor([[70], [33], [5]])).to(device)

    def gradients(attend):
        at = places.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(model(attend, kinds, at, is_atom), at, create_graph=True)
        loss = (slopes + forces).square().sum()
        return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    ours = gradients(scaled_dot_product_attention)
    torch.testing.assert_close(ours, gradients(math_attention), rtol=1e-4, atol=1e-5)
    assert_same_bits(ours, gradients(scaled_dot_product_attention))


def test_the_meanflow_example_learns_as_with_math_attention():
    spec = importlib.util.spec_from_file_location(
        "meanflow", Path(__file__).parents[2] / "examples/meanflow.py"
    )
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    _, losses = example.train(attention, 30)
    assert losses == pytest.approx(example.train(example.math_attention, 30)[1], rel=1e-3)
    assert sum(losses[-5:]) / 5 < 0.8 * losses[0]
