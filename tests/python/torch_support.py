"""Moves the shared NumPy problems to PyTorch and back."""

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import problems
import reference


def to_torch(value, device="cpu"):
    """Converts the arrays in a value, a tuple or a dict."""
    if isinstance(value, dict):
        return {name: to_torch(item, device) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(to_torch(item, device) for item in value)
    if not isinstance(value, (np.ndarray, np.generic)):
        return value
    if value.dtype.name == "bfloat16":
        return torch.tensor(value.astype(np.float32), device=device).bfloat16()
    return torch.tensor(value, device=device)


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.detach().cpu().double().numpy().astype(problems.numpy_type(name))


def differentiate(attention, arguments, d_out, d_lse, trainable=reference.TRAINABLE):
    """The output, the LSE and the gradients, by name."""
    leaves = {n: arguments[n].detach().requires_grad_() for n in trainable if n in arguments}
    out, lse = attention(**arguments | leaves, return_lse=True)
    gradients = torch.autograd.grad((out, lse), list(leaves.values()), (d_out, d_lse))
    return {"out": out, "lse": lse, **dict(zip(leaves, gradients, strict=True))}


def check(attention, arguments, device="cpu", trainable=reference.TRAINABLE):
    """Holds a function with `attention`'s keywords against the reference, on a NumPy problem."""
    cotangents = problems.cotangents(arguments)
    results = differentiate(
        attention, to_torch(arguments, device), *to_torch(cotangents, device), trainable
    )
    arrays = {name: to_numpy(result) for name, result in results.items()}
    problems.assert_matches_reference(arrays, arguments, *cotangents)
    return results


def assert_same_bits(results, expected):
    """Of tensors, or of their lists or dicts. 0.0 and -0.0 differ."""
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    signs = (tree_map_only(torch.Tensor, torch.signbit, x) for x in (results, expected))
    torch.testing.assert_close(*signs)
