"""The twin of `varlen_attn`, and PyTorch's own under `patch()`, against flash-attn's formula."""

import inspect

import pytest
import torch
from torch.nn.attention import varlen as pytorchs

from compat_support import assert_alike, kernel_calls, normal, with_gradients
from flash_support import DIM, HEADS, boundaries, formula, paged
from trueattn.compat import torch_varlen
from trueattn.torch import patch

pytestmark = pytest.mark.filterwarnings("error:trueattn")
Q_LENGTHS, KV_LENGTHS = [3, 0, 1, 20], [7, 4, 0, 31]
PARAMETERS = inspect.signature(pytorchs.varlen_attn).parameters
CAUSAL = {"is_causal": True} if "is_causal" in PARAMETERS else {"window_size": (-1, 0)}


@pytest.fixture(params=["twin", "patch"])
def module(request):
    torch.compiler.reset()
    if request.param == "twin":
        yield torch_varlen
    else:
        with patch(strict=True):
            yield pytorchs


def problem(device="cpu", heads=HEADS):
    q = normal(sum(Q_LENGTHS), HEADS, DIM, device=device)
    k, v = (normal(sum(KV_LENGTHS), heads, DIM, device=device) for _ in range(2))
    return q, k, v, boundaries(Q_LENGTHS, device), boundaries(KV_LENGTHS, device), 20, 31


def expected(q, k, v, *_, used=KV_LENGTHS, scale=None, window_size=(-1, -1), is_causal=False):
    ks, vs = ([y[:n] for y, n in zip(x.split(KV_LENGTHS), used, strict=True)] for x in (k, v))
    options = {"softmax_scale": scale, "causal": is_causal, "window_size": window_size}
    outs, lses = formula(q.split(Q_LENGTHS), ks, vs, None, softcap=0, **options)
    return torch.cat(outs), torch.cat(lses, 1)


def test_the_twin_has_pytorchs_parameters():
    ours = inspect.signature(torch_varlen.varlen_attn).parameters
    for at, (name, parameter) in enumerate(PARAMETERS.items()):
        assert ours[name].default == parameter.default
        assert parameter.kind == parameter.KEYWORD_ONLY or list(ours)[at] == name


@pytest.mark.parametrize("options", [{}, CAUSAL], ids=["full", "causal"])
def test_outputs_and_gradients(module, options, device):
    arguments = problem(device)
    out, lse = expected(*arguments, **options)
    assert_alike(lambda: module.varlen_attn(*arguments, **options), lambda: out, arguments[:3])
    _, got = module.varlen_attn(*arguments, **options, return_aux=module.AuxRequest(lse=True))
    torch.testing.assert_close(got, lse.to(got.dtype))


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_cache_and_an_output_buffer(module, is_paged, device):
    q, k, v, q_starts, kv_starts, *longest = arguments = problem(device, heads=2)
    used, options = [5, 4, 0, 22], {"scale": 0.3, "window_size": (4, 1)}
    out, lse = expected(*arguments, used=used, **options)
    options |= {"enable_gqa": True, "seqused_k": torch.tensor(used, device=device).int()}
    if is_paged:
        k, v, options["block_table"] = paged(*(x.detach().split(KV_LENGTHS) for x in (k, v)), 4)
    arguments = q, k, v, q_starts, None if is_paged else kv_starts, *longest
    if not hasattr(module, "varlen_attn_out"):
        module.varlen_attn(*problem(device))
        pytest.skip("this PyTorch's varlen_attn reads no cache")
    with torch.no_grad():
        torch.testing.assert_close(module.varlen_attn(*arguments, **options, num_splits=1), out)
        buffer, aux = torch.empty_like(out), module.AuxRequest(lse=True)
        same, got = module.varlen_attn_out(buffer, *arguments, **options, return_aux=aux)
    assert same is buffer
    torch.testing.assert_close([buffer, got], [out, lse.to(got.dtype)])


@pytest.mark.parametrize(
    "how", ["compiled", "compiled inference", "vmap grad", "autocast", "export"]
)
def test_beside_pytorchs_features(module, how):
    q, k, v, *packing = problem()

    def attend(q):
        return module.varlen_attn(q, k, v, *packing, **CAUSAL)

    class Layer(torch.nn.Module):
        def forward(self, q):
            return attend(q)

    out, d_q = with_gradients(expected(q, k, v, **CAUSAL)[0], [q])
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    with kernel_calls() as calls:
        if how == "compiled":
            torch.testing.assert_close(with_gradients(compiled(q), [q]), [out, d_q])
        elif how == "compiled inference":
            with torch.inference_mode():
                torch.testing.assert_close(compiled(q), out)
        elif how == "vmap grad":
            gradient = torch.func.grad(lambda q: attend(q).square().sum())
            (wanted,) = torch.autograd.grad(expected(q, k, v, **CAUSAL)[0].square().sum(), q)
            torch.testing.assert_close(torch.vmap(gradient)(q[None])[0], wanted)
        elif how == "autocast":
            k, v = k.float(), v.float()
            with torch.autocast("cpu"):
                torch.testing.assert_close(attend(q.float()), out.float())
        else:
            k, v = k.detach(), v.detach()
            program = torch.export.export(Layer(), (q.detach(),))
            assert "trueattn.attention" in program.graph_module.code
            torch.testing.assert_close(program.module()(q), out)
    assert calls["forward"] == 1


def test_the_patch_ends():
    """PyTorch has no kernel for the CPU."""
    arguments = problem()
    with patch():
        pytorchs.varlen_attn(*arguments)
    with pytest.raises(NotImplementedError, match="aten::_flash_attention_forward"):
        pytorchs.varlen_attn(*arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cu_seq_k": None}, TypeError, "cu_seq_k is of type NoneType"),
        ({"cu_seq_q": boundaries([4, 3])}, ValueError, "cu_seq_q is tensor"),
        ({"key": torch.ones(6, 1, 4)}, ValueError, "enable_gqa=True"),
        ({"seqused_k": torch.tensor([4, 3])}, ValueError, "seqused_k is negative, or more"),
        ({"seqused_k": torch.tensor([4])}, ValueError, r"seqused_k has shape \(1,\)"),
        ({"return_aux": True}, TypeError, "return_aux is True"),
        (
            dict.fromkeys(("key", "value"), torch.ones(2, 4, 2, 4))
            | {"block_table": torch.tensor([[0], [1]])},
            ValueError,
            "seqused_k is None",
        ),
    ],
)
def test_refusals_name_the_argument(changes, error, message):
    arguments = dict.fromkeys(("query", "key", "value"), torch.ones(6, 2, 4))
    arguments |= dict.fromkeys(("cu_seq_q", "cu_seq_k"), boundaries([4, 2]))
    with pytest.raises(error, match=message):
        torch_varlen.varlen_attn(**arguments | changes, max_q=4, max_k=4)
