"""Every mask and score function of attn-gym, for a square problem of a given size."""

from collections.abc import Callable
from typing import Any

import torch
from attn_gym import masks, mods
from torch import Tensor

Function = Callable[..., Any]


def mask_functions(batch: int, heads: int, side: int) -> dict[str, Function]:
    """For side x side tokens, where `side` is a power of two from 16 on."""
    length, generator = side * side, torch.Generator().manual_seed(0)
    eighth, half = length // 8, side // 2
    offsets = torch.tensor([0, eighth + 3, 3 * eighth - 5, 4 * eighth, length])
    images = torch.tensor([[0, 3], [2, 5], [5, 6], [5, 8]]) * eighth
    tree = torch.rand(length, length - eighth, generator=generator) < 0.1
    tree = torch.nn.functional.pad(tree.tril(), (0, eighth))
    chosen = torch.rand(batch, heads, 8, 8, generator=generator).topk(3).indices
    frames = {"prompt_length": eighth, "num_frames": 7, "token_per_frame": eighth}
    return {
        "causal": masks.causal_mask,
        "sliding_window": masks.generate_sliding_window(eighth),
        "dilated_sliding_window": masks.generate_dilated_sliding_window(eighth, 3),
        "global_sliding_window": masks.generate_global_sliding_window(
            eighth, torch.arange(length) < 5
        ),
        "prefix_lm_mask": masks.generate_prefix_lm_mask(eighth + 7),
        "doc_mask_mod": masks.generate_doc_mask_mod(masks.causal_mask, offsets),
        "packed_causal_doc_mask_mod": masks.generate_packed_causal_doc_mask_mod(offsets),
        "shared_prefix_mask_mod": masks.generate_shared_prefix_mask_mod(
            offsets, torch.tensor([0, 0, 2, 2])
        ),
        "batchify_mask_mod": masks.batchify_mask_mod(masks.causal_mask, 2 * eighth),
        "block_diffusion_mask": masks.generate_block_diffusion_mask(length // 2, 8),
        "vision_cross_attention_mask_mod": masks.generate_vision_cross_attention_mask_mod(
            images, 2 * eighth
        ),
        "jetspec_tree_causal_mask_mod": masks.generate_jetspec_tree_causal_mask_mod(eighth, tree),
        "jetspec_training_mask_mod": masks.generate_jetspec_training_mask_mod(eighth, 16),
        "natten": masks.generate_natten(side, side, 7, 7),
        "tiled_natten": masks.generate_tiled_natten(side, side, 7, 7, 8, 8),
        "morton_natten": masks.generate_morton_natten(side, side, 7, 7),
        "sta_mask_mod_2d": masks.generate_sta_mask_mod_2d(
            (side, side), (3 * half // 2, 3 * half // 2), (half // 2, half // 2)
        ),
        "sta_mask_mod_3d": masks.generate_sta_mask_mod_3d(
            (4, half, half), (3, half // 2, half // 2), (1, half // 2, half // 2)
        ),
        "spatial_head_mask_mod": masks.generate_spatial_head_mask_mod(**frames, round_width=16),
        "temporal_head_mask_mod": masks.generate_temporal_head_mask_mod(**frames),
        "vsa_mask_mod": masks.generate_vsa_mask_mod(chosen, eighth),
        "vsa_padding_mask_mod": masks.vsa.generate_vsa_padding_mask_mod(
            eighth - torch.arange(8), eighth
        ),
    }


def score_functions(
    batch: int, heads: int, length: int, trained: bool = False
) -> dict[str, tuple[Function, list[Tensor]]]:
    """Each with the tensors that it trains."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).requires_grad_(trained)

    def below(high: int, *shape: int) -> Tensor:
        return torch.randint(high, (batch, length, length, *shape), generator=generator)

    spatial, edges = normal(heads, 12), normal(heads, 2, 5)
    rotary = [normal(batch, heads, length, 8), normal(batch, 1, length, 8)]
    return {
        "alibi_bias": (mods.generate_alibi_bias(heads), []),
        "tanh_softcap": (mods.generate_tanh_softcap(20), []),
        "sandwich_bias": (mods.generate_sandwich_bias(heads, length), []),
        "activation_score_mod": (mods.generate_activation_score_mod(), []),
        "graphormer_spatial_bias": (
            mods.generate_graphormer_spatial_bias(spatial, below(12)),
            [spatial],
        ),
        "graphormer_edge_bias": (
            mods.generate_graphormer_edge_bias(edges, below(5, 2), below(3)),
            [edges],
        ),
        "mla_rope_score_mod": (mods.generate_mla_rope_score_mod(*rotary, heads, 0.3), rotary),
    }
