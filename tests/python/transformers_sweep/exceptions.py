"""The model types whose tiny configs need more than the rules by name."""

_SERIES = {"prediction_length": 4, "context_length": 16, "lags_sequence": [1]}
_SERIES |= {"num_time_features": 1, "feature_size": 4}
_TILES = {"image_grid_pinpoints": [[56, 56]]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_VQGAN = {"base_channels": 32, "channel_multiplier": [1, 1], "num_embeddings": 16}
_SAM = {"num_pos_feats": 16, "output_channels": 32}
_BOTH_KINDS = ["conv", "full_attention"]

_CHANGES = {
    "align": {"projection_dim": 64},
    "align_vision_model": {"width_coefficient": 0.2, "depth_coefficient": 0.2},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "autoformer": _SERIES,
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": 300},
    "blt": {"encoder_hash_byte_group_vocab": 50, "num_hidden_layers": 2},
    "chameleon_vqgan": _VQGAN,
    "chameleon": {"vocabulary_map": {"<image>": 300, "IMGIMGA": 301}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}
    },
    "cvt": {"depth": [1, 2, 3], "embed_dim": [32] * 3},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 1}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "efficientnet": {"width_coefficient": 0.2, "depth_coefficient": 0.2, "hidden_dim": 256},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 16},
    "fun_asr_nano_adaptor": {"intermediate_size": 8},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "granite4_vision": _TILES | {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "2/4"},
    "informer": _SERIES,
    "instructblip": {"image_token_index": 300},
    "instructblipvideo": {"video_token_index": 300},
    "janus_vqgan": _VQGAN,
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
    "pix2struct_text_model": {"initializer_range": 0.02},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 300},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 300},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "sam_hq_vision_model": _SAM,
    "sam_vision_model": _SAM,
    "step3p5": {"sliding_window": 4},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "time_series_transformer": _SERIES,
}


def changes(kind):
    return _CHANGES.get(kind, {})
