"""The torch_xla drop-in against that library's formula in float64."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate

from compat_support import assert_alike, normal, softmax_or_zeros
from ranks import meshes, own_device
from trueattn.compat.torch_xla import flash_attention


def formula(q, k, v, causal=False, q_segment_ids=None, kv_segment_ids=None, sm_scale=1.0, ab=None):
    scores = (q @ k.mT + (0 if ab is None else ab)) * sm_scale
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
    visible = visible.tril() if causal else visible
    if q_segment_ids is not None:
        visible = visible & (
            q_segment_ids[..., None, :, None] == kv_segment_ids[..., None, None, :]
        )
    return softmax_or_zeros(scores, visible) @ v


@pytest.mark.parametrize("batch", [(3,), (2, 2)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("ids", [None, torch.int32, torch.uint8, torch.float32])
@pytest.mark.parametrize("scale", [{}, {"sm_scale": 0.3}])
def test_matches_the_formula(batch, causal, ids, scale, device):
    torch.manual_seed(0)
    qkv = [normal(*batch, 2, length, 8, device=device) for length in (19, 37, 37)]
    options = {"causal": causal, "ab": normal(*batch, 2, 19, 37, device=device), **scale}
    if ids:
        for name, length in (("q_segment_ids", 19), ("kv_segment_ids", 37)):
            options[name] = (torch.randint(4, (*batch, length)) / 2).to(device, ids)
    assert_alike(
        lambda: flash_attention(*qkv, **options),
        lambda: formula(*qkv, **options),
        [*qkv, options["ab"]],
    )


def test_4992_keys_with_a_bias_and_segments(device):
    torch.manual_seed(0)
    qkv = [normal(2, 1, length, 8, device=device) for length in (40, 4992, 4992)]
    ids = [torch.randint(2, (2, length)).sort().values.to(device) for length in (40, 4992)]
    arguments, ab = (*qkv, False, *ids, 0.5), normal(2, 1, 40, 4992, device=device)
    assert_alike(
        lambda: flash_attention(*arguments, ab=ab), lambda: formula(*arguments, ab), [*qkv, ab]
    )


def test_a_bfloat16_bias_is_scaled_in_float32():
    torch.manual_seed(0)
    qkv = [torch.randn(1, 1, 32, 8).bfloat16() for _ in range(3)]
    # In bfloat16 the product of these and 0.3 would be off by up to 0.25.
    ab = (300 + 2 * torch.randn(1, 1, 32, 32)).bfloat16()
    expected = formula(*(x.double() for x in qkv), sm_scale=0.3, ab=ab.double())
    out = flash_attention(*qkv, sm_scale=0.3, ab=ab)
    assert (out - expected).norm() < 4e-3 * expected.norm()


@pytest.mark.parametrize("flag", [1, 0, None])
def test_causal_may_be_an_integer_or_none(flag):
    x = normal(1, 2, 5, 4)
    torch.testing.assert_close(flash_attention(x, x, x, flag), formula(x, x, x, flag))


def test_a_mesh_and_a_partition_spec_need_each_other():
    x = torch.ones(1, 1, 2, 4)
    with pytest.raises(ValueError, match="mesh is given without partition_spec"):
        flash_attention(x, x, x, mesh=object())
    with pytest.raises(TypeError, match=r"mesh is None.*DeviceMesh"):
        flash_attention(x, x, x, partition_spec=("data", None, None, None))


def on_each_mesh(spec, as_dtensors):
    for mesh in meshes(2):
        partitioned_call(mesh, spec, as_dtensors)


def partitioned_call(mesh, spec, as_dtensors):
    torch.manual_seed(0)
    shapes = [*((4, 2, length, 8) for length in (9, 13, 13)), (1, 2, 9, 13)]
    leaves = [normal(*shape, device=own_device()) for shape in shapes]
    ids = [torch.randint(2, (4, length)).to(own_device()) for length in (9, 13)]

    def ours():
        tensors = leaves
        if as_dtensors:
            tensors = [DTensor.from_local(x, mesh, [Replicate()] * 2) for x in leaves]
        options = {"ab": tensors[3], "partition_spec": spec, "mesh": None if as_dtensors else mesh}
        out = flash_attention(*tensors[:3], True, *ids, 0.5, **options)
        if not as_dtensors:
            return out
        assert out.to_local().numel() * mesh.size() == out.numel()
        return out.full_tensor()

    assert_alike(ours, lambda: formula(*leaves[:3], True, *ids, 0.5, leaves[3]), leaves)
    for wrong, error in [
        ((None, None, ("data", "model"), None), NotImplementedError),
        (("data", "data", None, None), ValueError),
        (("absent", None, None, None), ValueError),
        (("data",), ValueError),
    ]:
        with pytest.raises(error, match="partition_spec"):
            flash_attention(*leaves[:3], partition_spec=wrong, mesh=mesh)
    for name, wrong in {"sm_scale": "large", "partition_spec": ("absent",)}.items():
        mistake = {name: wrong} if mesh.get_rank() == 1 else {}
        with pytest.raises((TypeError, ValueError), match=name):
            flash_attention(*leaves[:3], **{"partition_spec": spec, "mesh": mesh} | mistake)
    if as_dtensors:
        q, k, v = (DTensor.from_local(x, mesh, [Replicate()] * 2) for x in leaves[:3])
        for name, wrong in {"q": None, "mesh": "absent", "causal": "no"}.items():
            mistake = {name: wrong} if mesh.get_rank() == 1 else {}
            with pytest.raises((TypeError, ValueError), match=f"{name} is"):
                flash_attention(**{"q": q, "k": k, "v": v, "partition_spec": spec} | mistake)


@pytest.mark.parametrize("as_dtensors", [False, True])
@pytest.mark.parametrize("spec", [("data", "model", None, None), ((0, "model"), None, None, None)])
def test_partition_spec_on_several_ranks(on_ranks, spec, as_dtensors):
    on_ranks(on_each_mesh, spec, as_dtensors)
