"""trueattn.torch.attention in eager mode."""

import concurrent.futures
import functools
import math
import re

import numpy as np
import pytest
import torch
from torch.utils import checkpoint

import problems
import reference
from torch_support import assert_same_bits, check, differentiate, to_numpy, to_torch
from trueattn.torch import attention

MANY = ("bias", "mask", "causal", "kv_lengths", "softcap", "alibi_slopes", "sinks", "dropout")


def small(device, *options, **sizes):
    return to_torch(problems.problem(options, **sizes), device)


@pytest.mark.parametrize("seed", range(40))
def test_random_problem(device, seed):
    check(attention, problems.random_problem(seed), device)


@pytest.mark.parametrize("name", reference.TRAINABLE)
def test_one_argument_trains_alone(device, name):
    check(attention, problems.problem(MANY, dtype="bfloat16"), device, [name])


@pytest.mark.parametrize(
    "sizes", [{"batch": (0,)}, {"q_len": 0}, {"kv_len": 0}, {"batch": (2, 1, 3, 2)}]
)
def test_extreme_shapes(device, sizes):
    check(attention, problems.problem(("bias", "causal", "sinks", "dropout"), **sizes), device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_gives_the_bits_of_training(device, mode):
    arguments = small(device, *MANY, dtype="float16")
    arguments["q"].requires_grad_()
    trained = attention(**arguments, return_lse=True)
    with mode():
        out, both = attention(**arguments), attention(**arguments, return_lse=True)
    assert not out.requires_grad
    assert_same_bits((out, both), (trained[0], trained))


def test_only_the_lse_is_used(device):
    arguments = problems.problem(("sinks",))
    d_out, d_lse = problems.cotangents(arguments)
    tensors = to_torch(arguments, device)
    _, lse = attention(**tensors | {"k": tensors["k"].requires_grad_()}, return_lse=True)
    lse.backward(to_torch(d_lse, device))
    problems.assert_matches_reference(
        {"k": to_numpy(tensors["k"].grad)}, arguments, 0 * d_out, d_lse
    )


def test_gradients_keep_their_inputs_layouts(device):
    def reordered(q, k, v, bias, **options):
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
        bias = bias.permute(1, 2, 0).contiguous().permute(2, 0, 1)
        for tensor in (q, bias):
            tensor.register_hook(functools.partial(compare, tensor.stride()))
        return attention(q, torch.cat([k, k], -1)[..., 8:], v, bias=bias, **options)

    def compare(strides, gradient):
        seen.append(gradient.stride() == strides)

    seen = []
    check(reordered, problems.problem(("bias",)), device)
    assert seen == [True, True]


def test_a_lazily_negated_view_is_resolved(device):
    def negated(v, **others):
        view = torch.complex(v, -v).conj().imag
        assert view.is_neg()
        return attention(v=view, **others)

    check(negated, problems.problem(), device)


def test_numbers_and_tensors_are_interchangeable(device):
    arguments = small(device, kv_len=30) | {"causal": True, "dropout": 0.5}
    numbers = {"q_offset": 4, "kv_lengths": 17, "q_lengths": 11, "seed": 2**40 + 3}
    expected = attention(**arguments | numbers, dropout_origin=(1, 2, 3, 4))
    for convert in (np.int64, torch.tensor, functools.partial(torch.tensor, device=device)):
        converted = {name: convert(number) for name, number in numbers.items()}
        for origin in (
            [1, convert(2), 3, convert(4)],
            torch.tensor([1, 2, 3, 4], dtype=torch.int32),
        ):
            assert_same_bits(attention(**arguments | converted, dropout_origin=origin), expected)


def test_the_generator_supplies_a_missing_seed(device):
    run = functools.partial(attention, **small(device))
    torch.manual_seed(3)
    first, second = run(dropout=0.5), run(dropout=0.5)
    torch.manual_seed(3)
    run(), run(dropout=0.5, seed=1)  # These draw nothing.
    assert_same_bits(run(dropout=0.5), first)
    assert not torch.equal(first, second)


def keep_attention(_, operator, *arguments, **keywords):
    policy = checkpoint.CheckpointPolicy
    ours = operator is torch.ops.trueattn.attention.default
    return policy.MUST_SAVE if ours else policy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    "settings",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": functools.partial(
                checkpoint.create_selective_checkpoint_contexts, keep_attention
            ),
        },
    ],
)
def test_checkpointing_repeats_the_dropout(device, settings):
    def gradients(run):
        torch.manual_seed(0)
        leaves = [x.requires_grad_() for x in small(device, dtype="bfloat16").values()]
        run(functools.partial(attention, dropout=0.5), *leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    plain = gradients(lambda function, *leaves: function(*leaves))
    assert_same_bits(gradients(functools.partial(checkpoint.checkpoint, **settings)), plain)


@pytest.mark.parametrize("bias_type", [torch.float32, torch.float16, torch.bfloat16])
def test_autocast_lowers_q_k_and_v_but_rounds_no_bias(device, bias_type):
    arguments = small(device, "bias")
    bias = (100 + arguments.pop("bias")).to(bias_type).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        out = attention(**arguments, bias=bias)
        assert attention(**small(device, dtype="float64")).dtype == torch.float64
    lowered = {name: tensor.bfloat16() for name, tensor in arguments.items()}
    assert_same_bits(
        out, attention(**lowered, bias=bias if bias_type == out.dtype else bias.float())
    )
    out.sum().backward()
    assert bias.grad.dtype == bias_type


def test_threads_change_no_bit():
    arguments = problems.problem(MANY, q_len=150, kv_len=300)
    step = functools.partial(
        differentiate, attention, to_torch(arguments), *to_torch(problems.cotangents(arguments))
    )
    expected, before = step(), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_same_bits(step(), expected)
    finally:
        torch.set_num_threads(before)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert_same_bits(
            [job.result() for job in [pool.submit(step) for _ in range(3)]], [expected] * 3
        )


def test_an_input_changed_in_place_is_noticed():
    arguments = small("cpu", "mask")
    out = attention(**arguments | {"q": arguments["q"].requires_grad_()})
    arguments["mask"].logical_not_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_meta_tensors_give_shapes_and_errors():
    arguments = small("meta", *MANY, dtype="bfloat16", v_dim=5)
    out, lse = attention(**arguments, return_lse=True)
    assert (out.shape, out.dtype, out.is_meta) == ((2, 19, 4, 5), torch.bfloat16, True)
    assert (lse.shape, lse.dtype) == ((2, 4, 19), torch.float32)
    with pytest.raises(ValueError, match="bias"):
        attention(**arguments | {"bias": arguments["bias"][..., :3]})


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": np.zeros((2, 19, 4, 8))}, TypeError, "q is of type ndarray"),
        ({"k": None}, TypeError, "k is of type NoneType"),
        ({"v": torch.zeros(8)}, ValueError, "v has shape (8,)"),
        ({"q": torch.zeros(1, 1, 1, 1, 2, 19, 4, 8)}, ValueError, "4 batch axes"),
        ({"q": torch.zeros(2, 19, 4, 8, dtype=torch.complex64)}, TypeError, "q "),
        ({"k": torch.zeros(2, 19, 2, 8).double()}, TypeError, "float64"),
        ({"bias": 1.0}, TypeError, "bias is of type float"),
        ({"bias": torch.zeros(19, 7)}, ValueError, "bias"),
        ({"bias": torch.zeros(19, 19).to(torch.float8_e4m3fn)}, TypeError, "bias"),
        ({"bias": torch.zeros(19, 19).to_sparse()}, TypeError, "bias"),
        ({"bias": torch.zeros(19, 19, device="meta")}, ValueError, "bias"),
        ({"mask": torch.zeros(19, 19)}, TypeError, "mask"),
        ({"kv_lengths": [3, 4]}, TypeError, "kv_lengths is of type list"),
        ({"causal": "yes"}, TypeError, "causal is 'yes'"),
        ({"return_lse": None}, TypeError, "return_lse is None"),
        ({"window": 5}, TypeError, "window is 5"),
        ({"window": (1.5, 0)}, TypeError, "window[0] is 1.5"),
        ({"window": (0, -1)}, ValueError, "window"),
        ({"q_offset": 0.5}, TypeError, "q_offset"),
        ({"q_offset": True}, TypeError, "q_offset"),
        ({"q_offset": 2**63}, ValueError, "q_offset is 9223372036854775808"),
        ({"scale": torch.ones(1)}, ValueError, "scale has shape"),
        ({"scale": torch.ones((), device="meta")}, ValueError, "scale is on meta"),
        ({"scale": 10**400}, ValueError, "scale"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"dropout": math.nan}, ValueError, "dropout"),
        ({"dropout": 1}, ValueError, "dropout"),
        ({"dropout": 0.1, "seed": -1}, ValueError, "seed is -1"),
        ({"dropout": 0.1, "seed": 2**64}, ValueError, "seed"),
        ({"dropout": 0.1, "seed": torch.ones(())}, TypeError, "seed has type torch.float32"),
        ({"dropout": 0.1, "seed": torch.ones(2).long()}, ValueError, "seed has shape (2,)"),
        ({"dropout": 0.1, "dropout_origin": (0, 0)}, ValueError, "dropout_origin"),
        ({"dropout": 0.1, "q": torch.zeros(2, 19, 0, 8)}, ValueError, "q has"),
    ],
)
def test_bad_input_is_named(change, error, words):
    with pytest.raises(error, match=re.escape(words)):
        attention(**small("cpu") | change)


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="bias"):
        attention(**small("cuda"), bias=torch.zeros(19, 19))


@pytest.mark.gpu
def test_the_current_stream_is_used_and_never_awaited():
    arguments = small("cuda", *MANY)
    expected = attention(**arguments)
    stream, q = torch.cuda.Stream(), torch.zeros_like(arguments["q"])
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # On any other stream, the call would overtake the copy.
            out = attention(**arguments | {"q": q.copy_(arguments["q"])})
            attention(**arguments | {"seed": None})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_same_bits(out, expected)


@pytest.mark.gpu
def test_a_gpu_other_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(attention, problems.problem(MANY), "cuda:1")
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_a_cuda_graph_draws_a_new_mask_at_each_replay():
    arguments = problems.problem(("bias", "causal"), dtype="bfloat16") | {"dropout": 0.5}
    cotangents = to_torch(problems.cotangents(arguments), "cuda")
    step = functools.partial(differentiate, attention, to_torch(arguments, "cuda"), *cotangents)
    torch.manual_seed(0)
    expected = [step(), step()]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    torch.manual_seed(0)
    for eager in expected:
        graph.replay()
        assert_same_bits(results, eager)
