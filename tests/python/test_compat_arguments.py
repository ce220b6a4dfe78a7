"""Tensors without data, in each argument of the calls that use PyTorch's own operators."""

import functools
import re

import pytest
import torch

from trueattn.compat import flash_attn
from trueattn.compat.torch_xla import flash_attention
from trueattn.torch import from_zigzag, merge_attention, to_zigzag


def flash_call(is_packed, names):
    tokens = (6,) if is_packed else (2, 6)
    stacks = {name: (len(name),) if len(name) > 1 else () for name in names}
    arguments = {name: torch.ones(*tokens, *stack, 2, 4) for name, stack in stacks.items()}
    numbers = {"dropout_p": 0.0, "softmax_scale": 0.5, "causal": True, "softcap": 1.0}
    numbers |= {"window_size": [1, 1], "alibi_slopes": [[1.0] * 2] * 2, "return_attn_probs": True}
    for side in ([""] if "qkv" in names else ["_q", "_k"]) if is_packed else []:
        numbers |= {f"cu_seqlens{side}": [1, 3, 6]}
    form = "varlen_" * is_packed + (f"{names[-1]}packed_" if len(names) < 3 else "")
    function = getattr(flash_attn, f"flash_attn_{form}func")
    if is_packed:  # The longest lengths are never read.
        longest = ["max_seqlen"] if "qkv" in names else ["max_seqlen_q", "max_seqlen_k"]
        function = functools.update_wrapper(
            functools.partial(function, **dict.fromkeys(longest, 3)), function
        )
    return function, arguments | {name: torch.tensor(x) for name, x in numbers.items()}


def merge(**parts):
    return merge_attention(
        *([parts[f"{name}[{at}]"] for at in (0, 1)] for name in ("outs", "lses"))
    )


CALLS = [
    *(
        flash_call(is_packed, names)
        for is_packed in (False, True)
        for names in (["q", "k", "v"], ["q", "kv"], ["qkv"])
    ),
    (
        flash_attn.flash_attn_with_kvcache,
        {name: torch.ones(2, 1, 2, 4) for name in "qkv"}
        | {name: torch.ones(2, 3, 2, 4) for name in ("k_cache", "v_cache")}
        | dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(3, 2))
        | dict.fromkeys(("cache_seqlens", "cache_batch_idx", "cache_leftpad"), torch.arange(2)),
    ),
    (
        flash_attention,
        dict.fromkeys(("q", "k", "v", "ab"), torch.ones(1, 2, 4, 4))
        | dict.fromkeys(("q_segment_ids", "kv_segment_ids"), torch.ones(1, 4))
        | {"causal": torch.tensor(True), "sm_scale": torch.tensor(0.5)},
    ),
    (
        merge,
        dict.fromkeys(("outs[0]", "outs[1]"), torch.ones(3, 2, 4))
        | dict.fromkeys(("lses[0]", "lses[1]"), torch.ones(2, 3)),
    ),
    (lambda x: to_zigzag(x, 2, axis=0), {"x": torch.ones(7)}),
    (lambda x: from_zigzag(x, 2, axis=0), {"x": torch.ones(8)}),
]


def freed_view(tensor):
    both = torch.stack([tensor, tensor])
    view = both[1]
    both.untyped_storage().resize_(0)
    return view


def name_of(value):
    return getattr(value, "__name__", "")


@pytest.mark.parametrize(("function", "arguments"), CALLS, ids=name_of)
def test_a_freed_view_is_refused_by_name(function, arguments):
    function(**arguments)
    for name, tensor in arguments.items():
        with pytest.raises(ValueError, match=f"^{re.escape(name)} has a storage of 0 bytes"):
            function(**arguments | {name: freed_view(tensor)})


@pytest.mark.parametrize(("function", "arguments"), CALLS, ids=name_of)
def test_a_meta_tensor_among_real_ones_is_refused_by_name(function, arguments):
    for name in list(arguments)[1:]:
        with pytest.raises(ValueError, match=f"^{re.escape(name)} is on meta"):
            function(**arguments | {name: arguments[name].to("meta")})
