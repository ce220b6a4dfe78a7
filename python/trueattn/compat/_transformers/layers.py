"""What the structure of a transformers model says about each of its attention layers.

transformers hands a call's keywords to every layer, a vision tower's too. `cu_seq_lens` count the
call's tokens, and a layer's shapes cannot tell whether it attends over those: an image may have as
many patches. So the layers are labelled when their model is built.
"""

import enum
import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from trueattn.compat._transformers.internals import has_fused_attention

_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values", "grid_thw")
_CROSS_ATTENTION = re.compile(r"cross|encoder_att|encdec", re.IGNORECASE)
_ROLE = "_trueattn_attends_over"
_EAGER_ONLY = "_trueattn_eager_only"


class Role(enum.StrEnum):
    """What a layer attends over. Layers hold the plain string, which unpickles without trueattn."""

    TOKENS = "tokens"
    OTHER = "other"
    # The tokens of a second text model, such as a Q-Former, which may also be called by itself.
    ASIDE = "aside"
    UNKNOWN = "unknown"


class _Layer(NamedTuple):
    """A module that may call the attention interface, within its innermost model."""

    stack: PreTrainedModel
    path: str
    module: Any


def _config_types(config: PreTrainedConfig) -> set[type]:
    parts = [part for part in vars(config).values() if isinstance(part, PreTrainedConfig)]
    return {type(config)}.union(*map(_config_types, parts))


def _submodels(parent: Module) -> Iterator[PreTrainedModel]:
    for module in parent.children():
        yield from [module] if isinstance(module, PreTrainedModel) else _submodels(module)


def _layers(
    parent: Module, stack: PreTrainedModel, own_configs: set[type], path: str = ""
) -> Iterator[_Layer]:
    """A model with a config of its own, such as a teacher, is no part of the one that holds it."""
    for name, module in parent.named_children():
        if isinstance(module, PreTrainedModel):
            if type(module.config) in own_configs:
                yield from _layers(module, module, own_configs)
            continue
        # A layer needs a config to look its attention function up.
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            yield _Layer(stack, f"{path}.{name}", module)
        yield from _layers(module, stack, own_configs, f"{path}.{name}")


def _reads_tokens(stack: PreTrainedModel) -> bool:
    inputs = inspect.signature(stack.forward).parameters
    if "input_ids" in inputs:
        return True
    has_vocabulary = hasattr(stack.config, "vocab_size")
    return has_vocabulary and stack.main_input_name == "input_ids" and not inputs.keys() & _MEDIA


def _text_config(model: PreTrainedModel) -> PreTrainedConfig | None:
    try:
        return model.config.get_text_config()
    except (AttributeError, ValueError):
        return None


def _is_cross_attention(layer: _Layer, in_decoder: bool) -> bool:
    return bool(
        getattr(layer.module, "is_cross_attention", False)
        or _CROSS_ATTENTION.search(layer.path + type(layer.module).__name__)
        or (in_decoder and not getattr(layer.module, "is_causal", True))
    )


def _is_eager_only(model: PreTrainedModel) -> bool:
    is_builtin = type(model).__module__.startswith("transformers.models.")
    return is_builtin and not has_fused_attention(model)


def label_layers(model: PreTrainedModel) -> None:
    """The outermost model that can be called has the last word."""
    for part in _submodels(model):
        label_layers(part)
    if type(model).forward is Module.forward:
        return
    layers = list(_layers(model, model, _config_types(model.config)))
    for layer in layers:
        is_text_alone = layer.stack is not model and role_of(layer.module) != Role.OTHER.value
        setattr(layer.module, _ROLE, (Role.ASIDE if is_text_alone else Role.OTHER).value)
        setattr(layer.module, _EAGER_ONLY, _is_eager_only(layer.stack))
    stacks = {stack for stack in {layer.stack for layer in layers} if _reads_tokens(stack)}
    layers = [layer for layer in layers if layer.stack in stacks]

    # Beside the text there may be a Q-Former, a depth decoder, or a tower that is no model.
    is_seq2seq = getattr(model.config, "is_encoder_decoder", False) and len(stacks) > 1
    text_type = type(_text_config(model))
    text = [layer for layer in layers if type(layer.module.config) is text_type]
    if is_seq2seq or not text:
        text = [layer for layer in layers if type(layer.module.config) is type(layer.stack.config)]
    is_ambiguous = not is_seq2seq and len({type(layer.module.config) for layer in text}) > 1

    decoders = {layer.stack for layer in text if getattr(layer.module, "is_causal", False)}
    for layer in text:
        in_decoder = layer.stack in decoders
        if is_ambiguous or (is_seq2seq and in_decoder):
            setattr(layer.module, _ROLE, Role.UNKNOWN.value)
        else:
            role = Role.OTHER if _is_cross_attention(layer, in_decoder) else Role.TOKENS
            setattr(layer.module, _ROLE, role.value)


def role_of(module: Module) -> str:
    """A layer outside any model has its boundaries straight from the caller.

    So it seems, too, in a model that is older than our import, hence the look at the config.
    """
    is_for_text = not hasattr(module, "config") or hasattr(module.config, "vocab_size")
    return getattr(module, _ROLE, (Role.TOKENS if is_for_text else Role.UNKNOWN).value)


def heeds_is_causal(module: Module) -> bool:
    """Eager attention never reads `is_causal`, so it can be wrong where nothing else runs.

    BridgeTower sets it in layers that attend both ways.
    """
    return not getattr(module, _EAGER_ONLY, False)
