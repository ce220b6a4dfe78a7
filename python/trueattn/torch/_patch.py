"""Sends unchanged PyTorch code to trueattn."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch

from trueattn.torch._sdpa import scaled_dot_product_attention

_NAME = "scaled_dot_product_attention"
# The autograd keys serve ordinary calls, and the others those under `torch.inference_mode`.
_DISPATCH_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")

_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()


def _install(undo: contextlib.ExitStack) -> None:
    # The Python name serves compiled code and `torch.func`, which do not reach ATen's kernels.
    undo.callback(setattr, torch.nn.functional, _NAME, getattr(torch.nn.functional, _NAME))
    setattr(torch.nn.functional, _NAME, scaled_dot_product_attention)

    # The operator serves modules that imported the function before the patch.
    library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in _DISPATCH_KEYS:
            library.impl(_NAME, scaled_dot_product_attention, key)

    # The inference fast path of `nn.Transformer` and `nn.MultiheadAttention` calls neither.
    undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Within this context, PyTorch's `scaled_dot_product_attention` is trueattn's.

    That covers diffusers, `nn.Transformer`, and `nn.MultiheadAttention` with `need_weights=False`.
    The patch holds for all threads until the last such context ends. With activation
    checkpointing, keep the backward pass inside it, since that runs the forward code again.
    """
    global _users, _undo
    with _lock:
        if _users == 0:
            with contextlib.ExitStack() as undo:
                _install(undo)
                _undo = undo.pop_all()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _undo.close()
