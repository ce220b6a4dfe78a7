"""How `patch` takes over PyTorch's attention.

It replaces the operator's kernels and leaves the Python function alone. So tensor subclasses,
function modes and other patches see the function that they know, and act first. What they hand on
arrives here, however it was spelled or imported.
"""

import collections
import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

from trueattn.torch import _private, _sdpa
from trueattn.torch._distributed import dtensor
from trueattn.torch._imports import when_imported
from trueattn.torch._operators.third_order import Notify, notifying
from trueattn.torch._patch.support import Reason, why_not
from trueattn.torch._runtime import exports_to_onnx, is_dtensor
from trueattn.torch._sdpa import Call

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
# The first is the operator's one real kernel. The others come before it: autocast would round a
# float32 mask, and vmap would call PyTorch's implementation directly.
_DISPATCH_KEYS = (
    "CompositeImplicitAutograd",
    "AutocastCPU",
    "AutocastCUDA",
    "FuncTorchDynamicLayerFrontMode",
)


class Observer(Protocol):
    def note_call(self, query: Tensor) -> None: ...
    def note_fallback(self, reason: Reason) -> None: ...
    def fallback_notifier(self) -> Notify: ...


class _Thread(threading.local):
    # A call that was left to PyTorch passes the other kernels of ours on its way down.
    is_in_pytorch = False


_thread = _Thread()
_observer: Observer | None = None
# Another thread may be inside a kernel, waiting for the interpreter's lock, when the patch ends.
# PyTorch would free the kernel under it.
_recent_kernels: collections.deque[Any] = collections.deque(maxlen=4096)


def install(observer: Observer, undo: contextlib.ExitStack) -> None:
    global _observer
    _observer = observer
    replace_kernels(undo, _OPERATOR, _DISPATCH_KEYS, _serve_operator)
    undo.enter_context(_private.export_kernel(_OPERATOR, _serve_operator))
    undo.enter_context(_private.compile_cache_suffix("+trueattn"))
    for detour in _DETOURS:
        detour.install(undo)

    # The inference fast path of `nn.Transformer` and `nn.MultiheadAttention` has its own operator.
    undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)


def replace_kernels(
    undo: contextlib.ExitStack, operator: Any, keys: Sequence[str], serve: Callable[..., Any]
) -> None:
    """Until `undo`, each of these kernels is `serve(the kernel that it was, *arguments)`."""
    library = undo.enter_context(_private.scoped_library(operator.namespace))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in keys:
            library.impl(operator, _kernel_before(operator, key, serve), key, with_keyset=True)
            _recent_kernels.append(_registered_kernel(operator, key))


def _registered_kernel(operator: Any, key: str) -> Any:
    # An alias cannot be looked up, but the meta device has no kernel other than the composite one.
    return torch.library.get_kernel(operator, key.replace("CompositeImplicitAutograd", "Meta"))


def _kernel_before(operator: Any, key: str, serve: Callable[..., Any]) -> Callable[..., Any]:
    previous = _registered_kernel(operator, key)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return serve(functools.partial(previous.call_boxed, keys), *args, **kwargs)

    return _private.hide_from_compiler(kernel)


def _serve_operator(pytorchs: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return _serve(Call(*args, **kwargs), lambda: pytorchs(*args, **kwargs))


def _serve(call: Call, by_pytorch: Callable[[], Tensor], ends_align: bool = False) -> Tensor:
    def by_trueattn() -> Tensor:
        return _sdpa.attend(call, ends_align=ends_align)

    return route(call, by_trueattn, by_pytorch)  # type: ignore[no-any-return]


def route(call: Call, by_trueattn: Callable[[], Any], by_pytorch: Callable[[], Any]) -> Any:
    """Chooses who computes a call, and tells the observer."""
    assert _observer is not None
    if _thread.is_in_pytorch:
        return by_pytorch()
    agreed = None
    is_traced = type(call.query) is not Tensor or _private.is_jit_tracing()
    if is_traced and exports_to_onnx():  # ONNX's runtime will compute it, whoever traces it.
        _observer.note_call(call.query)
    elif reason := why_not(call):
        if is_dtensor(call.query):
            agreed = dtensor.agree_on_fallback(call.query, reason.kind)
        _observer.note_fallback(reason)
    else:
        _observer.note_call(call.query)
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return by_trueattn()
        with notifying(_observer.fallback_notifier()):
            return by_trueattn()
    _thread.is_in_pytorch = True
    try:
        out = by_pytorch()
    finally:
        _thread.is_in_pytorch = False
    if agreed is None or not torch.compiler.is_compiling():
        return out
    return out * agreed if isinstance(out, Tensor) else (out[0] * agreed, *out[1:])


class OnImport:
    """Calls `change(module, undo)` in each patch, as soon as the module is loaded."""

    def __init__(
        self, module: str, change: Callable[[ModuleType, contextlib.ExitStack], None]
    ) -> None:
        self._module, self._change = module, change
        self._undo: contextlib.ExitStack | None = None
        self._awaits_import = False

    def install(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo.enter_context(contextlib.ExitStack())
        undo.callback(setattr, self, "_undo", None)
        if self._module in sys.modules or not self._awaits_import:
            self._awaits_import = True
            when_imported(self._module, self._on_import)

    def _on_import(self, module: ModuleType) -> None:
        if self._undo is not None:
            self._change(module, self._undo)


def _detour(place: tuple[str, str | None, str], wrap: Callable[[Any], Any]) -> OnImport:
    """Wraps a function by which one of PyTorch's own subclasses would get around the operator."""
    module_name, class_name, name = place
    wrap = functools.cache(wrap)  # Compiled code is guarded on the wrapper's identity.

    def replace(module: ModuleType, undo: contextlib.ExitStack) -> None:
        owner = module if class_name is None else getattr(module, class_name, None)
        original = getattr(owner, "__dict__", {}).get(name)
        if original is not None:
            undo.callback(setattr, owner, name, original)
            setattr(owner, name, wrap(original))

    return OnImport(module_name, replace)


def _wrap_jagged(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return functools.partial(_serve_operator, original)


def _wrap_causal_bias(original: Any) -> Any:
    """PyTorch computes a lower right bias by its own GPU kernels, or else as a dense mask."""
    attend_lower_right = torch.compiler.allow_in_graph(_attend_lower_right)
    pytorchs = original.__func__

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        query, key, value, bias, dropout_p, is_causal, scale, enable_gqa = Call(*args, **kwargs)
        if (
            bias.variant.name != "LOWER_RIGHT"
            or is_causal
            or (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2])
            or any(_sdpa.intercepts_functions(type(x)) for x in (query, key, value))
        ):
            return pytorchs(*args, **kwargs)
        return attend_lower_right(query, key, value, dropout_p, scale, enable_gqa)

    return staticmethod(dispatch)


def _attend_lower_right(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: Any, scale: Any, enable_gqa: bool
) -> Tensor:
    def by_pytorch() -> Tensor:
        q_len, kv_len = query.shape[-2], key.shape[-2]
        mask = torch.ones(q_len, kv_len, dtype=torch.bool, device=query.device).tril(kv_len - q_len)
        return _private.pytorch_attention(
            query, key, value, mask, dropout_p, scale=scale, enable_gqa=enable_gqa
        )

    call = Call(query, key, value, None, dropout_p, True, scale, enable_gqa)
    return _serve(call, by_pytorch, ends_align=True)


_DETOURS = (
    _detour(_private.CAUSAL_BIAS_ATTENTION, _wrap_causal_bias),
    _detour(_private.JAGGED_ATTENTION, _wrap_jagged),
)
