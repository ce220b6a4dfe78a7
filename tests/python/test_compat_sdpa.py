"""`scaled_dot_product_attention` against PyTorch's own, and on its OpInfo samples."""

import itertools
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from compat_support import assert_alike, kernel_calls, normal, with_gradients
from trueattn.torch import scaled_dot_product_attention as sdpa


def stock(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def random_call(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def broadcastable(shape):
        kept = shape[rng.choice([0, 0, rng.randint(0, len(shape))]) :]
        return [size if rng.random() < 0.7 else 1 for size in kept]

    leading = [rng.randint(1, 3) for _ in range(rng.choice([0, 1, 2, 2, 3, 5, 7]))]
    q_len, kv_len, dim = rng.randint(1, 40), rng.randint(1, 40), rng.randint(1, 20)
    options = {"scale": rng.choice([None, 0.3]), "enable_gqa": bool(leading) and rng.random() < 0.4}
    if options["enable_gqa"]:
        shapes = [[*leading[:-1], heads] for heads in (6, *rng.choices([1, 2, 3, 6], k=2))]
    else:
        shapes = [broadcastable(leading) for _ in range(3)]
    ends = (q_len, dim), (kv_len, dim), (kv_len, rng.randint(1, 20))
    tensors = [normal(*s, *end, device=device) for s, end in zip(shapes, ends, strict=True)]
    scores = shapes[0] if options["enable_gqa"] else torch.broadcast_shapes(*shapes[:2])
    mask_shape = [*broadcastable(list(scores)), rng.choice([1, q_len]), kv_len]
    match rng.choice(["none", "causal", "boolean", "additive"]):
        case "causal":
            options["is_causal"] = True
        case "boolean":
            tensors.append(torch.rand(mask_shape).to(device) < 0.5)
        case "additive":
            tensors.append(normal(*mask_shape, device=device))
    return tensors, options


@pytest.mark.parametrize("seed", range(120))
def test_random_calls_match_pytorch(seed, device):
    tensors, options = random_call(seed, device)
    leaves = [x for x in tensors if x.requires_grad]
    assert_alike(lambda: sdpa(*tensors, **options), lambda: stock(*tensors, **options), leaves)


def kept_weights(q, k, options):
    """Reads our dropout mask off a call whose values are the identity matrix."""
    identity = torch.eye(k.shape[-2]).to(k).expand(*k.shape[:-1], -1)
    torch.manual_seed(3)
    return sdpa(q, k, identity, **options) != 0, stock(q, k, identity, **options | {"dropout_p": 0})


def test_opinfo_samples(device):
    from torch.testing._internal.common_methods_invocations import op_db

    name = "nn.functional.scaled_dot_product_attention"
    op = next(op for op in op_db if op.name == name)
    samples = list(op.sample_inputs(device, torch.float64, requires_grad=True))
    assert len(samples) >= 25
    kept_shares = []
    for sample in samples:
        (q, k, v), options = (sample.input, *sample.args), sample.kwargs

        def ours(q=q, k=k, v=v, options=options):
            torch.manual_seed(3)
            return sdpa(q, k, v, **options)

        def theirs(q=q, k=k, v=v, options=options):
            if not options["dropout_p"]:
                return stock(q, k, v, **options)
            kept, weights = kept_weights(q, k, options)
            kept_shares.append(kept.sum() / weights.count_nonzero() / (1 - options["dropout_p"]))
            return weights * kept / (1 - options["dropout_p"]) @ v

        assert_alike(
            ours, theirs, [x for x in (q, k, v, options.get("attn_mask")) if x is not None]
        )
    assert 0.9 < torch.stack(kept_shares).mean() < 1.1


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("variant", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize(("q_len", "kv_len"), [(5, 9), (9, 5), (7, 7)])
def test_causal_bias(variant, q_len, kv_len):
    qkv = [normal(2, 3, length, 8) for length in (q_len, kv_len, kv_len)]
    bias = variant(q_len, kv_len)
    assert_alike(lambda: sdpa(*qkv, bias), lambda: stock(*qkv, bias), qkv)


def test_a_mask_and_is_causal_both_apply():
    qkv, mask = [normal(2, length, 4) for length in (5, 7, 7)], torch.rand(5, 7) < 0.6
    assert_alike(lambda: sdpa(*qkv, mask, is_causal=True), lambda: stock(*qkv, mask.tril()), qkv)


def test_dropout_of_one_gives_zeros():
    qkv = [normal(2, 5, 4) for _ in range(3)]
    assert_alike(lambda: sdpa(*qkv, dropout_p=1.0), lambda: stock(*qkv, dropout_p=1.0), qkv)


@pytest.mark.parametrize("mask_type", [torch.bfloat16, torch.float32])
def test_bfloat16(mask_type, device):
    qkv = [normal(2, 3, 33, 16, device=device, dtype=torch.bfloat16) for _ in range(3)]
    leaves = [*qkv, normal(3, 33, 33, device=device, dtype=mask_type)]
    assert_alike(lambda: sdpa(*leaves), lambda: stock(*leaves), leaves, tolerance=2e-2)


def in_memory_order(x, order):
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def test_the_output_has_the_strides_of_pytorchs():
    x = torch.randn(2, 3, 5, 4)
    queries = [in_memory_order(x, order) for order in itertools.permutations(range(4))]
    queries += [
        torch.randn(2, 3, 5, 12)[..., :4],
        torch.randn(2, 5, 3, 3, 4).permute(2, 0, 3, 1, 4)[0],
        torch.randn(5, 2, 3, 12).permute(1, 2, 0, 3)[..., 4:8],
        x[:1].expand(2, -1, -1, -1),
    ]
    for q in queries:
        expected = torch.nn.functional.scaled_dot_product_attention(q, x, x)
        torch.testing.assert_close(sdpa(q, x, x), expected, check_stride=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_output_keeps_the_querys_order_at_any_rank_and_value_size(compiled):
    run = torch.compile(sdpa, backend="aot_eager", fullgraph=True, dynamic=True)
    for order in [(1, 0, 2), (3, 1, 0, 2, 4)]:
        q = in_memory_order(torch.randn(*[2, 3, 4, 5, 6][-len(order) :]), order)
        v = torch.randn(*q.shape[:-1], 7)
        out = (run if compiled else sdpa)(q, q, v)
        assert out.permute(order).is_contiguous()
        torch.testing.assert_close(out, stock(q, q, v))


@pytest.mark.parametrize("empty", ["B", "H", "L", "S", "D", "E", "DE", "LS", "SD", "BHLSDE"])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 2.0, "enable_gqa": True}])
def test_size_0_on_any_axis(empty, options, device):
    sizes = dict(zip("BHLSDE", (2, 3, 4, 5, 6, 7), strict=True)) | dict.fromkeys(empty, 0)
    shapes = ["BHLD", "BHSD", "BHSE"] + ["HLS"] * (not options)
    leaves = [normal(*[sizes[axis] for axis in axes], device=device) for axes in shapes]
    results = with_gradients(sdpa(*leaves, **options), leaves)
    # Each group has one head, and on none PyTorch 2.10 divides by zero.
    expected = stock(*leaves, **options | {"enable_gqa": False})
    torch.testing.assert_close(results, with_gradients(expected, leaves))


def test_with_nothing_to_sum_the_output_has_the_querys_shape_and_autocasts_type():
    q, no_keys, k = torch.ones(1, 3, 4, 5), torch.ones(2, 3, 0, 5), torch.ones(1, 3, 6, 5)
    with torch.autocast("cpu"):
        for key, value in ((no_keys, no_keys), (k, k[..., :0]), (k[:0], k[:0])):
            expected = torch.zeros(1, 3, 4, value.shape[-1], dtype=torch.bfloat16)
            torch.testing.assert_close(sdpa(q, key, value), expected)
            if torch.__version__ >= "2.16":  # In 2.10 an empty key still broadcasts the batch.
                torch.testing.assert_close(stock(q, key, value), expected)


@pytest.mark.parametrize(("dim", "v_dim"), [(1024, 1024), (8192, 3), (3, 8192)])
def test_wide_heads(dim, v_dim, device):
    qkv = [normal(1, 1, 9, size, device=device) for size in (dim, dim, v_dim)]
    assert_alike(lambda: sdpa(*qkv), lambda: stock(*qkv), qkv)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": torch.tensor(0.3)},
        {"scale": torch.tensor(2)},
        {"scale": True},
        {"scale": -1, "dropout_p": False},
        {"dropout_p": torch.tensor(1.0)},
    ],
)
def test_numbers_in_the_forms_that_pytorch_takes(options, device):
    qkv = [normal(2, 5, 4, device=device) for _ in range(3)]
    assert_alike(lambda: sdpa(*qkv, **options), lambda: stock(*qkv, **options), qkv)


def test_a_tensor_scale_is_an_input_of_compiled_code():
    qkv = [normal(2, 5, 4) for _ in range(3)]
    compiled = torch.compile(sdpa, backend="aot_eager", fullgraph=True)
    for scale in torch.tensor([0.25, 2.0]):
        torch.testing.assert_close(compiled(*qkv, scale=scale), stock(*qkv, scale=scale))


@pytest.mark.parametrize("way", ["compile", "autocast", "vmap"])
@pytest.mark.parametrize(
    ("dtype", "size", "scale"), [(torch.bfloat16, 4, 0.3), (torch.float16, 100, 1000.0)]
)
def test_a_scale_that_is_not_known_yet_gives_what_its_number_gives(way, dtype, size, scale, device):
    torch.manual_seed(0)
    torch.compiler.reset()
    qkv = [(torch.randn(1, 2, 16, 64, device=device) * x).to(dtype) for x in (size, 4, 1)]
    expected = sdpa(*qkv, scale=scale)
    scale = torch.tensor(scale, device=device)
    if way == "vmap":
        out = torch.vmap(lambda scale: sdpa(*qkv, scale=scale))(scale[None])[0]
    else:
        compiled = torch.compile(sdpa, backend="aot_eager", fullgraph=True)
        with torch.autocast(device, dtype, enabled=way == "autocast"):
            out = compiled(*[x.float() if way == "autocast" else x for x in qkv], scale=scale)
    torch.testing.assert_close(out, expected, rtol=1e-2, atol=1e-4)


def test_a_boolean_mask_may_change_before_the_backward_pass(device):
    x = normal(2, 3, 5, 4, device=device)

    def run(attend):
        mask, out = torch.zeros(5, 5, dtype=torch.bool, device=device), 0
        for key in range(3):
            mask[:, key] = True
            out = out + attend(x, x, x, mask) + attend(x, x, x, mask[0].expand(2, 3, 5, 5))
        return out

    torch.testing.assert_close(with_gradients(run(sdpa), [x]), with_gradients(run(stock), [x]))


def test_the_copy_of_a_mask_does_not_expand_it():
    x, saved = normal(2, 3, 5, 4), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        sdpa(x, x, x, torch.ones(5, dtype=torch.bool).expand(2, 3, 5, 5))
    assert [x.untyped_storage().nbytes() for x in saved if x.dtype == torch.bool] == [5]


def test_a_mask_may_have_more_leading_axes_of_size_1():
    qkv, mask = [normal(2, 5, 4) for _ in range(3)], normal(1, 2, 5, 5)
    assert_alike(lambda: sdpa(*qkv, mask), lambda: stock(*qkv, mask[0]), [*qkv, mask])


def test_compiles_as_one_graph_with_dynamic_lengths():
    compiled = torch.compile(sdpa, backend="aot_eager", fullgraph=True, dynamic=True)
    options = {"is_causal": True, "enable_gqa": True}
    for length in (9, 14):
        qkv = [normal(2, heads, length, 8) for heads in (6, 3, 3)]
        assert_alike(lambda x=qkv: compiled(*x, **options), lambda x=qkv: stock(*x, **options), qkv)


NO_VALUES = {"value": torch.ones(2, 4, 5, 0)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": torch.ones(2, 2, 5, 8)}, ValueError, "key has 2 heads.*enable_gqa"),
        ({"value": torch.ones(2, 3, 5, 8), "enable_gqa": True}, ValueError, "value has 3 heads"),
        ({"key": torch.ones(3, 4, 5, 8)}, ValueError, "leading dimensions"),
        ({"query": torch.ones(8)}, ValueError, r"query has shape \(8,\)"),
        ({"value": None}, TypeError, "value is of type NoneType"),
        ({"attn_mask": [True]}, TypeError, "attn_mask is of type list"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, TypeError, "attn_mask has type"),
        ({"attn_mask": causal_upper_left(5, 5), "is_causal": True}, ValueError, "is_causal"),
        ({"attn_mask": causal_lower_right(4, 5)}, ValueError, "CausalBias of size"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"scale": torch.ones(2)}, TypeError, r"scale is a tensor of shape \(2,\)"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "requires_grad=True"),
        ({"value": torch.ones(2, 4, 5, 0).double()}, TypeError, "value has type torch.float64"),
        ({"scale": torch.ones((), device="meta")}, ValueError, "scale is on meta"),
        ({"dropout_p": torch.ones((), device="meta")}, ValueError, "dropout_p is on meta"),
        ({"value": torch.ones(2, 4, 9, 0)}, ValueError, "value has length 9"),
        ({"value": torch.ones(3, 4, 5, 0)}, ValueError, "leading dimensions"),
        ({"value": torch.ones(2, 3, 5, 0)}, ValueError, "value has 3 heads"),
        (NO_VALUES | {"key": torch.ones(2, 4, 5, 7)}, ValueError, "key has head size 7"),
        (NO_VALUES | {"attn_mask": torch.ones(3, 5, 5)}, ValueError, "attn_mask has shape"),
        (NO_VALUES | {"attn_mask": torch.ones(5).long()}, TypeError, "attn_mask has type"),
        (NO_VALUES | {"attn_mask": torch.ones(5, device="meta")}, ValueError, "attn_mask is on"),
        ({"query": torch.ones(2, 0, 5, 7)}, ValueError, "key has head size 8"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    arguments = dict.fromkeys(("query", "key", "value"), torch.ones(2, 4, 5, 8))
    with kernel_calls() as calls, pytest.raises(error, match=message):
        sdpa(**arguments | changes)
    assert not calls
