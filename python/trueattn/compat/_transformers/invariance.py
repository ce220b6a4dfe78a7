"""Runs a model's modules in a mode where each PyTorch call is row-invariant or raises.

Modules keep their classes and parameters. Each one enters the mode by itself, because gradient
checkpointing calls a layer again after the model has returned.
"""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from trueattn.compat._transformers.internals import IMPLEMENTATION
from trueattn.compat._transformers.row_functions import REPLACEMENTS, is_invariant, with_own_names
from trueattn.compat._transformers.watch import NAME, may_use_the_interface
from trueattn.torch import _private

Model = TypeVar("Model", bound=PreTrainedModel)

_BESIDE_THE_ROWS = ("torch.distributed.fsdp", "torch.nn.modules.loss", "transformers.loss")


class _Thread(threading.local):
    is_active = False


_thread = _Thread()


def is_active() -> bool:
    return not torch.compiler.is_dynamo_compiling() and _thread.is_active


@contextlib.contextmanager
def _activity(value: bool) -> Iterator[None]:
    before, _thread.is_active = _thread.is_active, value
    try:
        yield
    finally:
        _thread.is_active = before


def suspended() -> contextlib.AbstractContextManager[None]:
    """For code that sees to its own invariance."""
    return _activity(False)


def refusal(cause: str) -> NotImplementedError:
    return NotImplementedError(f"The model cannot be row-invariant: {cause}")


def warn_of_dropout() -> None:
    warnings.warn(
        "Dropout is on, so this pass is not row-invariant. Call eval(), or set it to 0.",
        stacklevel=2,
    )


def _is_beside_the_rows() -> bool:
    """Whether the caller computes a loss, or is FSDP's hook gathering a layer's parameters."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != Module.__module__:
        is_loss = frame.f_code.co_name.endswith("loss_func")  # As for the balance of experts.
        if is_loss or frame.f_globals.get("__name__", "").startswith(_BESIDE_THE_ROWS):
            return True
        frame = frame.f_back
    return False


class _RowInvariance(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _thread.is_active:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in REPLACEMENTS and "out" not in kwargs:
            first = args[0] if args else kwargs.get("input")
            if isinstance(first, Tensor) and first.is_floating_point():
                result = REPLACEMENTS[name](*args, **with_own_names(kwargs))
                if result is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if is_invariant(name, kwargs, result):
            return result
        if func is torch.nn.functional.dropout:
            if kwargs["training"] and kwargs["p"] > 0:
                warn_of_dropout()
        elif not _is_beside_the_rows():
            raise refusal(f"it calls {name}, in a form whose bits may depend on the other rows")
        return result


# A compiler would fuse the steps, and round differently for each shape.
@_private.disable_compiler
def _run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _thread.is_active:
        return forward(*args, **kwargs)
    with _activity(True), _RowInvariance():
        return forward(*args, **kwargs)


def _check(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is of type {type(model).__name__}; expected a PreTrainedModel")
    if not may_use_the_interface(model):
        raise refusal(f"{type(model).__name__} does not use transformers' attention interface")
    for module in model.modules():
        # One name, or one for each type of layer.
        rope_types = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope_types or "longrope" in rope_types:
            raise refusal(f"rope_type {rope_types} sets its frequencies by a call's last position")


def make_row_invariant(model: Model) -> Model:
    """Switches `model`, in place, to row-invariant attention and layers, and returns it.

    A token's logits then have the same bits in `generate` and in training, whether its sequence
    is alone, padded or packed. Parameters and `state_dict` stay as they are.

    Raises:
        NotImplementedError: The model has a step that cannot be invariant. Most show only when
            the model is called, and raise then.
    """
    _check(model)
    if getattr(model.config, IMPLEMENTATION) != NAME:
        model.set_attn_implementation(NAME)
    # The other implementations multiply for all experts in one call.
    model.set_experts_implementation("eager")
    for module in model.modules():
        forward = module.forward
        if type(module).forward is not Module.forward and getattr(forward, "func", 0) is not _run:
            # `generate` reads the signature. Unlike a closure, this can be copied and pickled.
            wrapper = functools.partial(_run, forward)
            module.forward = functools.update_wrapper(wrapper, forward, ("__name__", "__doc__"), ())
    return model
