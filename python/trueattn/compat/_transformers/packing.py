"""transformers' `cu_seq_lens_q` and `cu_seq_lens_k`, in the layers whose tokens they count."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from trueattn.compat import _packing
from trueattn.compat._transformers.layers import Role, role_of
from trueattn.compat._transformers.mask import CompactMask, move, sees
from trueattn.torch._assertions import check, is_free_to_read

_NAMES = ("cu_seq_lens_q", "cu_seq_lens_k")


def _check_counts(name: str, starts: Tensor, total: int | Tensor, module: Module) -> None:
    """A model that adds or drops tokens, as prompt tuning does, would be cut at wrong places."""
    advice = 'Leave it out and pack by position_ids, as for attn_implementation="eager"'
    is_right = (starts[0] == 0) & (starts[-1] == total)
    fault = "does not count the layer's tokens"
    if is_free_to_read(is_right) and not is_right:
        fault = (
            f"runs from {int(starts[0])} to {int(starts[-1])}; expected 0 to {int(total)}, "
            f"the tokens of {type(module).__name__}"
        )
    check(is_right, f"{name} {fault}. {advice}")
    check((starts.diff() >= 0).all(), f"{name} falls; expected numbers that never do")


def _check_chunks(module: Any, mask: Tensor | None, ids: Tensor, kv_len: int) -> None:
    """Llama 4 counts its chunks from the row's start, unless it packs by position ids."""
    size = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    if not size or kv_len <= size or not isinstance(mask, CompactMask) or mask.causal:
        return
    message = (
        f"cu_seq_lens_q starts sequences within the chunks of {size} tokens that the model lays "
        "over the row. Pass position_ids too, with use_cache=False and no attention_mask, as for "
        'attn_implementation="eager"'
    )
    is_square = mask.shape[2] == mask.shape[3] == ids.shape[1]
    if not is_square or not (
        mask.steps or (mask.visible is not None and mask.visible.shape[2] > 1)
    ):
        raise ValueError(message)
    places = torch.arange(ids.shape[1], device=ids.device)
    goes_on = ids.diff(prepend=ids[:, :1] - 1) == 0
    in_sequence = places - places.where(~goes_on, 0).cummax(1).values
    is_real, sees_previous = (
        sees(mask, places[None, back:], places[None, back:] - back)[:, 0] for back in (0, 1)
    )
    matters = goes_on[:, 1:] & is_real[:, 1:] & is_real[:, :-1]
    check((~matters | (sees_previous == (in_sequence[:, 1:] % size != 0))).all(), message)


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
    ambiguity = (
        f"cu_seq_lens_q is ambiguous: it may count other tokens than {type(module).__name__} "
        "attends over, such as an encoder's. Leave it out and give one sample in each row, as "
        'for attn_implementation="eager"'
    )
    if role_of(module) == Role.UNKNOWN.value:
        raise ValueError(ambiguity)
    _packing.check_boundaries(_NAMES, q_starts, kv_starts)
    batch, q_len = q.shape[:2]
    if role_of(module) == Role.ASIDE.value:
        check(q_starts[-1] != batch * q_len, ambiguity)
        return {}
    _check_counts(_NAMES[0], q_starts, batch * q_len, module)
    if type(module).__name__ == "DeepseekV4Attention" and module.compressor is not None:
        _check_counts(_NAMES[1], kv_starts, batch * q_len, module)
        return _before_compressed_keys(move(q_starts, q.device), batch, q_len, kv_len)
    _check_counts(_NAMES[1], kv_starts, _keys_in_use(mask, batch, q_len, kv_len), module)

    q_ids, kv_ids, positions = _packing.unpack(
        move(q_starts, q.device), move(kv_starts, q.device), batch * q_len, batch * kv_len
    )
    q_ids, kv_ids = q_ids.view(batch, q_len), kv_ids.view(batch, kv_len)
    _check_chunks(module, mask, q_ids, kv_len)
    if isinstance(mask, CompactMask) and mask.segment_ids is not None:
        # The mask may separate more. Each pair of ids gets one of its own, in their order.
        more = mask.segment_ids.long()
        count = more.max() - more.min() + 1
        q_ids, kv_ids = (ids * count + more for ids in (q_ids, kv_ids))
    if isinstance(mask, CompactMask) and not mask.causal and mask.window is None:
        # Only a function may read a query's position, and expects that of the mask.
        return {"q_segment_ids": q_ids, "kv_segment_ids": kv_ids}
    if positions is not None:
        first_keys = kv_len * torch.arange(batch, device=q.device)
        positions = positions.view(batch, q_len) - first_keys[:, None]
    return {
        "q_segment_ids": q_ids,
        "kv_segment_ids": kv_ids,
        "q_positions": positions,
        "q_offset": None,
    }
