"""The model types whose tiny configs need more than the rules by name."""

_SERIES = {"prediction_length": 4, "context_length": 16, "lags_sequence": [1]}
_SERIES |= {"num_time_features": 1, "feature_size": 4}
_TILES = {"image_grid_pinpoints": [[56, 56]]}
_BOTH_KINDS = ["conv", "full_attention"]

_CHANGES = {
    "align": {"projection_dim": 32},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "autoformer": _SERIES,
    "blip-2": {"image_token_index": 300},
    "chameleon": {"vocabulary_map": {"<image>": 300, "IMGIMGA": 301}},
    "cvt": {"depth": [1, 2, 3], "embed_dim": [32] * 3},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 1}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "informer": _SERIES,
    "instructblip": {"image_token_index": 300},
    "instructblipvideo": {"video_token_index": 300},
    "kosmos-2": {"latent_query_num": 4},
    "kosmos-2.5": {"latent_query_num": 4},
    "lfm2_moe": {"layer_types": _BOTH_KINDS},
    "llama4_vision_model": {"intermediate_size": 128},
    "llava_next": _TILES,
    "llava_next_video": _TILES,
    "llava_onevision": _TILES,
    "mamba2": {"num_heads": 4},
    "mimi": {"upsample_groups": 32, "vector_quantization_hidden_dimension": 32},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"vision_output_dim": 96, "intermediate_layers_indices": [0, 1]},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "time_series_transformer": _SERIES,
}


def changes(kind):
    return _CHANGES.get(kind, {})
