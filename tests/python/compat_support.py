"""What the tests of the PyTorch drop-ins share."""

import collections
import contextlib

import pytest
import torch

from trueattn import _native
from trueattn.torch import _shortcut


@contextlib.contextmanager
def kernel_calls():
    """Counts the calls that reach the library, so that a silent fallback fails."""
    calls = collections.Counter()

    def counting(name):
        original = getattr(_native, f"attention_{name}")

        def counted(*args):
            calls[name] += 1
            return original(*args)

        return counted

    def counting_answers(shortcut, name):
        def counted(*args):
            result = shortcut(*args)
            if result is not None:
                calls[name] += 1
            return result

        return counted

    with pytest.MonkeyPatch.context() as patch:
        for name, shortcut in (("forward", "attend"), ("backward", "differentiate")):
            patch.setattr(_shortcut, shortcut, counting_answers(getattr(_shortcut, shortcut), name))
            patch.setattr(_native, f"attention_{name}", counting(name))
        yield calls


def normal(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(device, dtype).requires_grad_()


def with_gradients(out, leaves):
    """The output, then its gradients for a fixed cotangent."""
    generator = torch.Generator().manual_seed(1)
    d_out = torch.randn(out.shape, generator=generator).to(out)
    return [out, *torch.autograd.grad(out, leaves, d_out, materialize_grads=True)]


def assert_alike(ours, theirs, leaves, tolerance=1e-10):
    """Two calls give the same output and gradients, and ours reaches the kernels once."""
    with kernel_calls() as calls:
        results = with_gradients(ours(), leaves)
    assert calls == {"forward": 1, "backward": 1}
    expected = with_gradients(theirs(), leaves)
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)


def softmax_or_zeros(scores, visible):
    is_empty = ~visible.any(-1, keepdim=True)
    return scores.masked_fill(~visible & ~is_empty, -torch.inf).softmax(-1) * ~is_empty
