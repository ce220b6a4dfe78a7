"""Prepares each transformers model for trueattn, when it is built or switched.

The attention interface shows a single layer and a single call. What needs the whole model has no
hook in transformers, so three methods of `PreTrainedModel` are wrapped. No result under another
`attn_implementation` changes.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from trueattn.compat._transformers.internals import IMPLEMENTATION
from trueattn.compat._transformers.layers import label_layers
from trueattn.compat._transformers.watch import NAME, watch


def _extend_tables(model: PreTrainedModel, *_: Any, **__: Any) -> None:
    """Older models look a layer's class up by the implementation's name. Ours gets eager's."""
    for file in {cls.__module__ for cls in type(model).__mro__} & sys.modules.keys():
        for name, table in vars(sys.modules[file]).items():
            if name.endswith("_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(NAME, table["eager"])


class _AsIfEager:
    """The config of MiniMax-M3's indexer, which shows trueattn as eager attention.

    For any name but "eager" and "sdpa" the indexer builds no mask, and the padding is lost.
    """

    def __init__(self, config: Any) -> None:
        vars(self)["config"] = config

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.config,)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.config, name)
        return "eager" if name == IMPLEMENTATION and value == NAME else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.config, name, value)


def _prepare(
    model: PreTrainedModel, attn_implementation: object = None, *_: Any, **__: Any
) -> None:
    label_layers(model)
    module: Any
    for module in model.modules():
        if type(module).__name__ == "MiniMaxM3VLIndexer" and type(module.config) is not _AsIfEager:
            module.config = _AsIfEager(module.config)
    watch(model, attn_implementation)


def _follow(method_name: str, action: Callable[..., None]) -> None:
    """After each call of the method, `action` gets the same arguments."""
    method = getattr(PreTrainedModel, method_name)

    @functools.wraps(method)
    def followed(model: PreTrainedModel, *args: Any, **keywords: Any) -> Any:
        result = method(model, *args, **keywords)
        action(model, *args, **keywords)
        return result

    setattr(PreTrainedModel, method_name, followed)


def install() -> None:
    _follow("get_correct_attn_implementation", _extend_tables)
    _follow("post_init", _prepare)
    _follow("set_attn_implementation", _prepare)
