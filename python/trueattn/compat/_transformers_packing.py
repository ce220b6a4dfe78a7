"""`cu_seq_lens_q` and `cu_seq_lens_k`: which layers they describe, and what they mean there.

transformers hands a call's keywords to every attention layer, a vision tower's too. The boundaries
count the call's tokens, and a layer's shapes cannot tell whether it attends over those: an image
may have as many patches. So each layer's role is read from the structure of its model.
"""

import enum
import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from trueattn.compat import _packing
from trueattn.compat._transformers_mask import CompactMask, move

_NAMES = ("cu_seq_lens_q", "cu_seq_lens_k")
_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values", "grid_thw")
_CROSS_ATTENTION = re.compile(r"cross|encoder_att|encdec", re.IGNORECASE)
_ROLE = "_trueattn_attends_over"


class _Role(enum.StrEnum):
    """What a layer attends over. Layers hold the plain string, which unpickles without trueattn."""

    TOKENS = "tokens"
    OTHER = "other"
    UNKNOWN = "unknown"


class _Layer(NamedTuple):
    """A module that may call the attention interface, within its innermost model."""

    stack: PreTrainedModel
    path: str
    module: Any


def _layers(parent: Module, stack: PreTrainedModel, path: str = "") -> Iterator[_Layer]:
    for name, module in parent.named_children():
        if isinstance(module, PreTrainedModel):
            yield from _layers(module, module)
            continue
        # A layer needs a config to look its attention function up.
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            yield _Layer(stack, f"{path}.{name}", module)
        yield from _layers(module, stack, f"{path}.{name}")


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


def assign_roles(model: PreTrainedModel) -> None:
    """Parts are built first, so the outermost model has the last word."""
    layers = list(_layers(model, model))
    for layer in layers:
        setattr(layer.module, _ROLE, _Role.OTHER.value)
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
            setattr(layer.module, _ROLE, _Role.UNKNOWN.value)
        elif not _is_cross_attention(layer, in_decoder):
            setattr(layer.module, _ROLE, _Role.TOKENS.value)


def _role_of(module: Module) -> str:
    """A layer outside any model has its boundaries straight from the caller.

    So it seems, too, in a model that is older than our import, hence the look at the config.
    """
    is_for_text = not hasattr(module, "config") or hasattr(module.config, "vocab_size")
    return getattr(module, _ROLE, (_Role.TOKENS if is_for_text else _Role.UNKNOWN).value)


def _check_total(name: str, starts: Tensor, total: int | Tensor, module: Module) -> None:
    """A model that adds or drops tokens, as prompt tuning does, would be cut at wrong places."""
    advice = 'Leave it out and pack by position_ids, as for attn_implementation="eager"'
    is_right = (starts[0] == 0) & (starts[-1] == total)
    if not starts.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(is_right, f"{name} does not count the layer's tokens. {advice}")
    elif not is_right:
        raise ValueError(
            f"{name} runs from {int(starts[0])} to {int(starts[-1])}; expected 0 to {int(total)}, "
            f"the tokens of {type(module).__name__}. {advice}"
        )


def _keys_in_use(mask: Tensor | None, batch: int, q_len: int, kv_len: int) -> int | Tensor:
    """A static cache has room beyond the newest token."""
    if batch == 1 and isinstance(mask, CompactMask) and mask.causal and mask.q_offset is not None:
        return mask.q_offset + q_len
    return batch * kv_len


def _before_compressed_keys(starts: Tensor, batch: int, q_len: int, kv_len: int) -> dict[str, Any]:
    """DeepSeek-V4 appends summaries to the tokens' keys, and separates those itself."""
    ids = _packing.sequence_of_each_token(starts, batch * q_len, -1).view(batch, 1, q_len, 1)
    return {"mask": torch.nn.functional.pad(ids == ids.mT, (0, kv_len - q_len), value=True)}


def explicit_packing(
    module: Module, keywords: dict[str, Any], mask: Tensor | None, q: Tensor, kv_len: int
) -> dict[str, Any]:
    """Options for `attention`. The boundaries count the tokens of the batch, row after row."""
    q_starts, kv_starts = given = [keywords.get(name) for name in _NAMES]
    if (q_starts is None and kv_starts is None) or _role_of(module) == _Role.OTHER.value:
        return {}
    if _role_of(module) == _Role.UNKNOWN.value:
        raise ValueError(
            f"cu_seq_lens_q is ambiguous: it may count other tokens than {type(module).__name__} "
            "attends over, such as an encoder's. Leave it out and give one sample in each row, as "
            'for attn_implementation="eager"'
        )
    _packing.check_boundaries(_NAMES, *given)
    assert q_starts is not None and kv_starts is not None
    batch, q_len = q.shape[:2]
    _check_total(_NAMES[0], q_starts, batch * q_len, module)
    if type(module).__name__ == "DeepseekV4Attention" and module.compressor is not None:
        _check_total(_NAMES[1], kv_starts, batch * q_len, module)
        return _before_compressed_keys(move(q_starts, q.device), batch, q_len, kv_len)
    _check_total(_NAMES[1], kv_starts, _keys_in_use(mask, batch, q_len, kv_len), module)

    q_ids, kv_ids, positions = _packing.unpack(
        *(move(starts, q.device) for starts in (q_starts, kv_starts)), batch * q_len, batch * kv_len
    )
    q_ids, kv_ids = q_ids.view(batch, q_len), kv_ids.view(batch, kv_len)
    if isinstance(mask, CompactMask) and mask.segment_ids is not None:
        # The mask may separate more. Neither id ever falls, so the sum steps wherever one does.
        q_ids, kv_ids = (ids + mask.segment_ids for ids in (q_ids, kv_ids))
    if positions is not None:
        first_keys = kv_len * torch.arange(batch, device=q.device)
        positions = positions.view(batch, q_len) - first_keys[:, None]
    return {
        "q_segment_ids": q_ids,
        "kv_segment_ids": kv_ids,
        "q_positions": positions,
        "q_offset": None,
    }
