"""Tiny configs, made from a model type's default by the names of its fields."""

import copy
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import transformers


class Size(NamedTuple):
    width: int | None
    keeps_layers: bool = False


VOCABULARY, FIRST_SPECIAL_TOKEN = 320, 200
# Tried in turn. Some models name their layers, fix the head size in code, or take no other width.
SIZES = (Size(32), Size(32, keeps_layers=True), Size(256), Size(None))

_DEPTH = r"(?!num_feat_extract)(.*_)?(layers|n_layer|depth|num_blocks)"
_HEADS = r"(?!.*(mamba|ngram|linear)).*(_heads?|^heads)"
_HEAD_SIZE = r"(?!.*(mamba|linear|index))(.*head_dim|d_kv|kv_channels)"
_WIDTH = (
    r"(?!image_embedding_size).*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|projection_dim|output_dim)"
    r"|d_model|n_embd|emb_dim|dim|projector_input_dim|vision_dim|codebook_dim|adapter_input_size|adapter_(in|out)_dim"
)
_INNER_WIDTH = (
    r".*(intermediate_size.*|intermediate_dim|ffn_dim|ffn_hidden_size|feedforward(_dim)?|lora_rank"
    r"|linear_units)|mlp_dim|d_ff|dff|dim_ff|d_inner|n_inner|share_expert_dim|hc_lowrank"
)
_SPECIAL_TOKEN = r".*(token_ids?|token_index|_(patch|start|end|newline|bos|eos|pad|res|loc)_id)"
# Windows and selections must be shorter than the inputs, or they would hide nothing.
_CEILINGS = {
    r"(?!type_).*vocab_size.*": VOCABULARY,
    r".*(experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|moe_top_k)": 2,
    r".*num_experts|num_local_experts|n_routed_experts|zero_expert_num": 4,
    r"n_groups?|num_expert_groups?|topk_group|mamba_n_groups": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_window_size|index_topk|attention_chunk_size": 4,
    r"local_attention|indexer_budget": 8,
    r"index_(topk_blocks|block_size|kpool)|linear_num_.*heads|sliding_window_pattern": 2,
    r"linear_.*head_dim|mamba_d_state|(ssm_)?state_size|mamba_chunk_size": 16,
    r"max_position_embeddings|n_positions|max_seq_len|n_ctx": 512,
    r"num_filters|num_(queries|query_tokens|frames|codebooks)": 4,
    r"mm_tokens_per_image|resampler_n_latents": 4,
    r"max_source_positions|num_latents|d_latents|lru_width": 32,
    _INNER_WIDTH: 32,
    r"depths|mamba_(n|num)_heads": 2,
}


# Defaults of None that the models cannot run with.
_UNSET = (
    r"num_experts_per_tok|top_k_experts|n_routed_experts|num_experts|moe_intermediate_size|head_dim"
)


def _is_count(value):
    return isinstance(value, int) and not isinstance(value, bool)


def _shrink_number(name, value, size, fields):
    for pattern, ceiling in _CEILINGS.items():
        if re.fullmatch(pattern, name):
            return min(value, ceiling)
    if re.fullmatch(_DEPTH, name):
        return value if size.keeps_layers or "depths" in fields else min(value, 2)
    if name == "image_size":
        if "depths" in fields and "window_size" in fields:
            return min(value, 224)
        patch = fields.get("patch_size")
        return min(value, 4 * patch if _is_count(patch) and patch > 8 else 64)
    width = size.width
    if width is None or value <= 0:
        return value
    if name.endswith("key_value_heads"):
        return 1 if value < fields.get("num_attention_heads", 0) else 2
    if re.fullmatch(_HEADS, name):
        return min(value, 2)
    if re.fullmatch(_HEAD_SIZE, name):
        is_rope = name == "head_dim" and value == fields.get("qk_rope_head_dim")
        return width // (4 if is_rope or re.search("rope|nope", name) else 2)
    if name == "rotary_dim":
        return width // 4
    return width if re.fullmatch(_WIDTH, name) else value


def _layers_to_keep(fields, depth):
    """The first two layers, and the first of each further kind."""
    lists = [x for x in fields.values() if isinstance(x, list | tuple) and len(x) == depth]
    kinds = [[x[layer] for x in lists if isinstance(x[layer], str)] for layer in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    return kept if len(kept) > 1 else [0, 1]


def _cut_layers(fields, original):
    depth = original.get("num_hidden_layers", original.get("num_layers"))
    if not _is_count(depth) or depth <= 2:
        return
    kept = _layers_to_keep(original, depth)
    for name, value in original.items():
        if name in ("num_hidden_layers", "num_layers"):
            fields[name] = len(kept)
        elif isinstance(value, list | tuple) and len(value) == depth and "conv_" not in name:
            fields[name] = [fields[name][layer] for layer in kept]


def _fit_rope_sections(fields, width, config):
    """A head's pairs are shared out among time, height and width, often by a default in code."""
    rope = fields.get("rope_parameters") or {}
    file = Path(inspect.getfile(type(config)).replace("configuration_", "modeling_"))
    if not (width and "rope_type" in rope and "vocab_size" in fields and file.exists()):
        return
    for name in ("mrope_section", "xdrope_section"):
        if rope.get(name) or f'"{name}"' in file.read_text():
            size = fields.get("qk_rope_head_dim") or width // 2 * rope.get(
                "partial_rotary_factor", 1
            )
            pairs, parts = int(size) // 2, len(rope.get(name) or "thw")
            rest = [pairs // parts] * (parts - 1)
            rope[name] = [*rest, pairs - sum(rest)]


def _fit_mamba(fields):
    if _is_count(fields.get("mamba_n_heads")) and "mamba_d_head" in fields:
        inner = fields.get("mamba_d_ssm") or fields["mamba_expand"] * fields["hidden_size"]
        fields["mamba_d_head"] = inner // fields["mamba_n_heads"]


def _shrink(config, size, tokens, changes):
    def shrink(name, value):
        if isinstance(value, list | tuple):
            if re.fullmatch(r".*(layer_ind.*|visual_indexes|block_indexes|feature_layers?)", name):
                return list(range(min(len(value), 2)))
            return [shrink(name, x) for x in value]
        if value is None and re.fullmatch(_UNSET, name) and size.width:
            value = 32
        if value is None and name == "num_key_value_heads":
            value = original.get("num_attention_heads")
        if not _is_count(value):
            return value
        if re.fullmatch(_SPECIAL_TOKEN, name):
            is_small = value < FIRST_SPECIAL_TOKEN
            return (
                value if is_small else tokens.setdefault(value, FIRST_SPECIAL_TOKEN + len(tokens))
            )
        return _shrink_number(name, value, size, original)

    original = config.to_dict()
    for name in ("model_type", "transformers_version", "per_layer_config"):
        original.pop(name, None)
    fields = {name: shrink(name, copy.deepcopy(value)) for name, value in original.items()}
    if "stage_names" in fields and "depths" not in fields and "num_hidden_layers" in fields:
        # A backbone's outputs name its layers, so they all stay.
        fields["num_hidden_layers"] = original["num_hidden_layers"]
    elif not size.keeps_layers and "depths" not in fields:
        _cut_layers(fields, original)
    _fit_rope_sections(fields, size.width, config)
    _fit_mamba(fields)
    fields |= copy.deepcopy(changes(config.model_type))
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if isinstance(part, transformers.TimmBackboneConfig):
            part = transformers.ResNetConfig(hidden_sizes=[32] * 4, out_indices=part.out_indices)
        if isinstance(part, transformers.PreTrainedConfig):
            fields[name] = _shrink(part, size, tokens, changes).to_dict()
    return type(config)(**fields)


def tiny_config(kind, size, changes):
    """`changes(kind)` gives the fields of a model type that their names do not settle."""
    config_class = transformers.CONFIG_MAPPING[kind]
    parts = {name: x for name, x in changes(kind).items() if name in config_class.sub_configs}
    return _shrink(config_class(**copy.deepcopy(parts)), size, {}, changes)
