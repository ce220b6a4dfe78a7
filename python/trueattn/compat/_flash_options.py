"""flash-attn's options and LSE, as trueattn's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn._arguments import read_real
from trueattn.compat._tensors import check_tensor, read_numbers, read_scale
from trueattn.compat._values import read_truth
from trueattn.compat._window import read_window_size


class Options(NamedTuple):
    """The arguments that the calls share."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None
    deterministic: bool
    return_attn_probs: bool

    def translate(self) -> dict[str, Any]:
        """The keywords of `attention`."""

        def plain(name: str) -> Any:
            # The original's operators also take each number as a tensor.
            return read_numbers(name, getattr(self, name))

        dropout = read_real("dropout_p", plain("dropout_p"))
        softcap = read_real("softcap", plain("softcap"))
        return_lse = read_truth("return_attn_probs", plain("return_attn_probs"))
        if self.alibi_slopes is not None:
            check_tensor("alibi_slopes", self.alibi_slopes, "(heads,) or (batch, heads)", 0, 2)
        return {
            "dropout": dropout,
            "scale": read_scale("softmax_scale", self.softmax_scale),
            "causal": read_truth("causal", plain("causal")),
            "window": read_window_size(plain("window_size")),
            "softcap": None if softcap <= 0 else softcap,
            "alibi_slopes": self.alibi_slopes,
            "return_lse": return_lse,
        }


def flash_lse(lse: Tensor) -> Tensor:
    """The original marks a row that sees no key by +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)
