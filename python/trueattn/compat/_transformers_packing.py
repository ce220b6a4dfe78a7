"""transformers' `cu_seq_lens_q` and `cu_seq_lens_k`, in the layers whose tokens they count."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from trueattn.compat import _packing
from trueattn.compat._transformers_layers import Role, role_of
from trueattn.compat._transformers_mask import CompactMask, move
from trueattn.torch._private import assert_on_device

_NAMES = ("cu_seq_lens_q", "cu_seq_lens_k")


def _check_total(name: str, starts: Tensor, total: int | Tensor, module: Module) -> None:
    """A model that adds or drops tokens, as prompt tuning does, would be cut at wrong places."""
    advice = 'Leave it out and pack by position_ids, as for attn_implementation="eager"'
    is_right = (starts[0] == 0) & (starts[-1] == total)
    if not starts.is_cpu or torch.compiler.is_compiling():
        assert_on_device(is_right, f"{name} does not count the layer's tokens. {advice}")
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
    given: list[Any] = [keywords.get(name) for name in _NAMES]
    q_starts, kv_starts = given
    if (q_starts is None and kv_starts is None) or role_of(module) == Role.OTHER.value:
        return {}
    if role_of(module) == Role.UNKNOWN.value:
        raise ValueError(
            f"cu_seq_lens_q is ambiguous: it may count other tokens than {type(module).__name__} "
            "attends over, such as an encoder's. Leave it out and give one sample in each row, as "
            'for attn_implementation="eager"'
        )
    _packing.check_boundaries(_NAMES, q_starts, kv_starts)
    batch, q_len = q.shape[:2]
    _check_total(_NAMES[0], q_starts, batch * q_len, module)
    if type(module).__name__ == "DeepseekV4Attention" and module.compressor is not None:
        _check_total(_NAMES[1], kv_starts, batch * q_len, module)
        return _before_compressed_keys(move(q_starts, q.device), batch, q_len, kv_len)
    _check_total(_NAMES[1], kv_starts, _keys_in_use(mask, batch, q_len, kv_len), module)

    q_ids, kv_ids, positions = _packing.unpack(
        move(q_starts, q.device), move(kv_starts, q.device), batch * q_len, batch * kv_len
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
