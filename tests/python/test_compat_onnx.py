"""Every case of ONNX's Attention node, on its output Y, and the export of a drop-in."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from compat_support import kernel_calls
from trueattn.compat.flash_attn import flash_attn_varlen_func
from trueattn.torch import _attention, attention, packed_attention
from trueattn.torch._operators import formula

INPUTS = ("q", "k", "v", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen")
# These choose the type of the reference's softmax, and the contents of another output.
NO_BEARING_ON_Y = ("softmax_precision", "qk_matmul_output_mode")
# The expected outputs were computed in the inputs' own type, with a rounding after every step.
ROUNDINGS = 2


def attention_node(
    q,
    k,
    v,
    attn_mask=None,
    past_key=None,
    past_value=None,
    nonpad_kv_seqlen=None,
    *,
    is_causal=0,
    scale=None,
    softcap=0.0,
    q_num_heads=None,
    kv_num_heads=None,
    left_window_size=-1,
    right_window_size=-1,
):
    is_flat = q.ndim == 3
    q, k, v = (
        x.unflatten(2, (heads, -1)) if is_flat else x.transpose(1, 2)
        for x, heads in ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
    )
    options = {"q_offset": 0, "kv_lengths": nonpad_kv_seqlen}
    if past_key is not None:
        k = torch.cat([past_key.transpose(1, 2), k], 1)
        v = torch.cat([past_value.transpose(1, 2), v], 1)
        options["q_offset"] = past_key.shape[2]
    elif nonpad_kv_seqlen is not None:
        options["q_offset"] = nonpad_kv_seqlen - q.shape[1]
    if attn_mask is not None:
        # A mask that is too short hides the remaining keys.
        k, v = (x[:, : attn_mask.shape[-1]] for x in (k, v))
        options["mask" if attn_mask.dtype == torch.bool else "bias"] = attn_mask
    window = tuple(None if size < 0 else size for size in (left_window_size, right_window_size))
    out = attention(
        q,
        k,
        v,
        causal=bool(is_causal),
        window=window,
        scale=scale,
        softcap=softcap or None,
        **options,
    )
    return out.flatten(2) if is_flat else out.transpose(1, 2)


def as_tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def test_every_attention_case(device):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in collect_testcases("Attention") if "_expanded" not in case.name]
    assert len(cases) >= 64
    for case in cases:
        (node,) = case.model.graph.node
        names = [name for name, given in zip(INPUTS, node.input, strict=False) if given]
        attributes = {
            attribute.name: onnx.helper.get_attribute_value(attribute)
            for attribute in node.attribute
            if attribute.name not in NO_BEARING_ON_Y
        }
        for inputs, outputs in case.data_sets:
            tensors = {n: as_tensor(x).to(device) for n, x in zip(names, inputs, strict=True)}
            with kernel_calls() as calls:
                y = attention_node(**tensors, **attributes)
            assert calls == {"forward": 1}
            torch.testing.assert_close(
                y.cpu(),
                as_tensor(outputs[0]),
                rtol=max(case.rtol, ROUNDINGS * torch.finfo(y.dtype).eps),
                atol=case.atol,
                msg=lambda text, name=case.name: f"{name}: {text}",
            )


class PackedLayer(torch.nn.Module):
    def __init__(self, slopes):
        super().__init__()
        self.slopes = slopes

    def forward(self, q, k, q_starts, kv_starts):
        return flash_attn_varlen_func(
            q, k, k, q_starts, kv_starts, 6, 6, causal=True, alibi_slopes=self.slopes
        )


@pytest.mark.parametrize("slopes", [None, torch.rand(2, 4)], ids=["plain", "slopes"])
def test_an_exported_packed_call_takes_other_boundaries(slopes):
    layer, q, k = PackedLayer(slopes).eval(), torch.randn(9, 4, 8), torch.randn(11, 2, 8)
    example = q, k, torch.tensor([0, 4, 9]).int(), torch.tensor([0, 5, 11])
    model = torch.onnx.export(layer, example, verbose=False).model_proto
    inputs = q, k, torch.tensor([1, 7, 9]).int(), torch.tensor([0, 6, 9])
    feeds = {given.name: x.numpy() for given, x in zip(model.graph.input, inputs, strict=True)}
    (out,) = ReferenceEvaluator(model).run(None, feeds)
    torch.testing.assert_close(torch.tensor(out), layer(*inputs))
    feeds[model.graph.input[2].name] = np.int32([0, 7, 3])
    assert np.isnan(ReferenceEvaluator(model).run(None, feeds)[0]).all()


@pytest.mark.parametrize("q_offset", [None, 1, torch.tensor([2, 0, -1])], ids=str)
def test_the_formula_of_a_pack_gives_what_the_kernels_do(q_offset, monkeypatch):
    q, k = (torch.randn(n, 2, 8, dtype=torch.float64) for n in (12, 14))
    q[0] = q[11] = k[4] = torch.nan
    arguments = q, k, k, torch.tensor([1, 6, 7, 11]), torch.tensor([0, 5, 5, 14])
    options = {"q_lengths": torch.tensor([9, 1, 3]), "kv_lengths": torch.tensor([4, 2, 9])}
    options |= {"window": (2, 1), "q_offset": q_offset, "alibi_slopes": torch.rand(2)}
    expected = packed_attention(*arguments, **options, return_lse=True)
    monkeypatch.setattr(
        _attention, "attend_locally", lambda *x: formula.attention(*x[:2], fuse=True)
    )
    torch.testing.assert_close(packed_attention(*arguments, **options, return_lse=True), expected)
