"""Warns once about a model that was loaded for trueattn and does not call it."""

import itertools
import sys
import warnings
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel

import trueattn
from trueattn.compat._transformers.internals import IMPLEMENTATION
from trueattn.compat._transformers.mask import expect_reading

NAME = "trueattn"
_WATCH = "_trueattn_watch"
_interface_calls = 0
_serials = itertools.count()
_warned: set[tuple[str, str]] = set()


def note_call() -> None:
    """Counts also the calls on meta and fake tensors, which never reach a kernel."""
    global _interface_calls
    if not torch.compiler.is_compiling():
        _interface_calls += 1


def _calls() -> int:
    """The library's own counts show the calls of compiled layers."""
    return _interface_calls + trueattn.call_counts().total()


def may_use_the_interface(model: Module) -> bool:
    """False if no class in the model comes from a file that knows the attention interface."""
    classes = {base for cls in set(map(type, model.modules())) for base in cls.__mro__}
    files = {cls.__module__ for cls in classes} - {PreTrainedModel.__module__}
    return any("ALL_ATTENTION_FUNCTIONS" in dir(sys.modules.get(name)) for name in files)


def _warn(name: str) -> None:
    warnings.warn(
        f"trueattn is not running in {name}: no layer called transformers' attention interface. "
        "The model keeps its own attention, if it has any.",
        stacklevel=2,
    )


# The compiler runs this while it traces, and leaves it out of the graph.
@torch.compiler.assume_constant_result
def _warn_once(name_and_serial: tuple[str, str]) -> None:
    if name_and_serial not in _warned:
        _warned.add(name_and_serial)
        _warn(name_and_serial[0])


class _Watch:
    """Hooks that judge a model by its first forward pass, and then remove themselves."""

    def __init__(self, model: PreTrainedModel, parts: list[PreTrainedModel]) -> None:
        # The compiler would make an integer symbolic, and `_warn_once` needs constants.
        self.name_and_serial = (type(model).__name__, str(next(_serials)))
        self.may_call = may_use_the_interface(model)
        self.has_started, self.calls_before = False, _calls()
        # `generate` runs an encoder before the whole, and may run nothing but parts. One part's
        # silence counts only if all must be silent.
        self.hooks = [part.register_forward_pre_hook(self._before) for part in parts]
        for part in [model] if self.may_call else parts:
            self.hooks.append(part.register_forward_hook(self._after))

    def _before(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and not self.has_started:
            self.has_started, self.calls_before = True, _calls()

    def _after(self, model: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():
            # Counting would put guards on the counters, so here the source decides.
            if not self.may_call:
                _warn_once(self.name_and_serial)
            return
        is_asking = _asks_for_trueattn(model)
        # A part whose config was never told leaves the verdict to the whole.
        if is_asking or _WATCH in vars(model):
            self.end()
        if is_asking and _calls() == self.calls_before:
            _warn_once(self.name_and_serial)

    def end(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self.hooks.clear()


def _parts(model: Module) -> list[PreTrainedModel]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _asks_for_trueattn(model: Module) -> bool:
    return any(getattr(part.config, IMPLEMENTATION) == NAME for part in _parts(model))


def _owns_config(model: PreTrainedModel) -> bool:
    """False for a model that borrows the config of another, whose masks must stay compact."""
    packages = {type(x).__module__.rpartition(".")[0] for x in (model, model.config)}
    return len(packages) == 1


def watch(model: PreTrainedModel, requested: object = None) -> None:
    """Replaces the watches of the model's parts: a model is judged as a whole."""
    parts = _parts(model)
    for part in parts:
        if earlier := vars(part).pop(_WATCH, None):
            earlier.end()
    if _asks_for_trueattn(model):
        vars(model)[_WATCH] = new = _Watch(model, parts)
        if not new.may_call:
            expect_reading(type(x.config) for x in parts if _owns_config(x))
    elif requested == NAME:
        # transformers has declined to switch.
        _warn(type(model).__name__)
