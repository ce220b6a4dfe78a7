"""Eager calls that record no gradient, read and run in one step by the binding."""

import functools

import torch

from trueattn import _native
from trueattn.torch import _private, _runtime

_MEMBERS = (
    # The types of tensor that it takes.
    (torch.Tensor, torch.nn.Parameter),
    # It declines if any of these holds, or any of the next for a tensor.
    (*_runtime.WATCHERS, _private.has_function_mode, _private.is_profiling, _private.autocasts),
    _runtime.DISGUISES,
    torch.is_grad_enabled,
    torch.empty_like,
    _runtime.context,
)

# Each gives the result, or None if it declines. No compiler may see them.

# Of (inputs, the arguments of `read_scalars`, heads_first). With `heads_first`, q, k, v and the
# output are (..., heads, tokens, size).
attend = functools.partial(_native.attention_shortcut, _MEMBERS)
# Of the tuple (input, weight, bias).
linear = functools.partial(_native.linear_shortcut, _MEMBERS)
