"""The model types whose configs need more than the rules by name, or inputs of their own."""

import torch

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
    "blt_local_decoder": {"hidden_size_global": 32},
    "blt_local_encoder": {"hidden_size_global": 32},
    "chameleon": {"vocabulary_map": {"<image>": 300, "IMGIMGA": 301}},
    "chameleon_vqgan": _VQGAN,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}
    },
    "cvt": {"depth": [1, 2, 3], "embed_dim": [32] * 3},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 1}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "depth_pro": {"patch_size": 16, "intermediate_hook_ids": [1, 0]},
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "dots1": {"n_shared_experts": 1},
    "efficientnet": {"width_coefficient": 0.2, "depth_coefficient": 0.2, "hidden_dim": 256},
    "embedding_gemma2": {"vision_config": {}},
    "emu3": {
        "vocabulary_map": {"<image>": 300, "<|extra_200|>": 301, "<|visual token 000000|>": 302}
    },
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 16},
    "esm": {"vocab_size": 320, "pad_token_id": 1},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "granite4_vision": {
        "image_grid_pinpoints": [[56, 56]],
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "2/4",
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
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
    "moshi_depth": {"input_size": 32},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 300},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 300},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "sam_hq_prompt_encoder": {"image_embedding_size": 4},
    "sam_hq_vision_model": _SAM,
    "sam_prompt_encoder": {"image_embedding_size": 4},
    "sam_vision_model": _SAM,
    "step3p5": {"sliding_window": 4},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "time_series_transformer": _SERIES,
    "voxtral": {"audio_token_id": 300},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
    "zamba2": {
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
        "n_mamba_heads": 2,
        "mamba_headdim": 32,
        "hybrid_layer_ids": [1],
    },
    "zoedepth": {"bottleneck_features": 32},
}


def changes(kind):
    return _CHANGES.get(kind, {})


# Types for which the auto classes give a model that cannot run.
CLASSES = {
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
}


def _tokens(*shape):
    return torch.randint(3, 20, shape)


def _mel_frames():
    return {"input_features": torch.randn(128, 100), "feature_lens": torch.tensor([60, 40])}


def _with_prompt_image():
    names = ("pixel_values", "prompt_pixel_values", "prompt_masks")
    return {name: torch.randn(2, 3, 32, 64) for name in names}


INPUTS = {
    "csm_depth_decoder_model": lambda: {
        "input_ids": _tokens(2, 3),
        "backbone_last_hidden_state": torch.randn(2, 32),
    },
    "decision_transformer": lambda: {
        "states": torch.randn(2, 5, 17),
        "actions": torch.randn(2, 5, 4),
        "returns_to_go": torch.randn(2, 5, 1),
        "timesteps": _tokens(2, 5),
    },
    "dia": lambda: {"input_ids": _tokens(2, 7), "decoder_input_ids": _tokens(2, 6, 9)},
    "kyutai_speech_to_text": lambda: {"input_ids": _tokens(2, 7, 5)},
    "moshi_depth": lambda: {"input_ids": _tokens(2, 3), "last_hidden_state": torch.randn(2, 3, 32)},
    "oneformer": lambda: {"pixel_values": torch.randn(2, 3, 64, 64), "task_inputs": _tokens(2, 77)},
    "qwen2_5_omni_audio_encoder": _mel_frames,
    "qwen3_omni_moe_audio_encoder": _mel_frames,
    "seggpt": _with_prompt_image,
    "speecht5": lambda: {"input_values": torch.randn(2, 3840), "decoder_input_ids": _tokens(2, 6)},
    "t5gemma2_decoder": lambda: {
        "input_ids": _tokens(2, 7),
        "encoder_hidden_states": torch.randn(2, 5, 32),
    },
}
