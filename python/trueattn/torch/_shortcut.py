"""The usual eager calls, read and run in one step by the binding."""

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
    torch.float32,
    _runtime.context,
    # The same for the CPU, in parts.
    torch.get_num_threads,
    _runtime.allocator(-1),
)

# Each gives the result, or None if it declines. No compiler may see them.

# Of (inputs, the arguments of `read_scalars`, heads_first). With `heads_first`, q, k, v and the
# output are (..., heads, tokens, size). If a gradient is needed, the result is the scalars and
# then the fields of `Outputs`.
attend = functools.partial(_native.attention_shortcut, _MEMBERS)
# Of (saved tensors, scalars, cotangents, the inputs that want a gradient or None for each).
differentiate = functools.partial(_native.attention_backward_shortcut, _MEMBERS)
# Of the tuple (input, weight, bias).
linear = functools.partial(_native.linear_shortcut, _MEMBERS)
