"""Inputs for a model, found by its signature: candidates, of which the first that runs counts."""

import dataclasses
import inspect
import itertools

import torch

from . import exceptions

LENGTHS = (13, 10)
_FIRST_WORD, _LAST_WORD = 110, 190
_STATES = ("inputs_embeds", "hidden_states", "query_embeds")
_MOST_PIXELS = 2_000_000
# Inputs with an entry for each token, from where the placeholders of images or sounds are.
_MARKERS = {
    "token_type_ids": torch.Tensor.long,
    "mm_token_type_ids": torch.Tensor.long,
    "image_embeds_position_mask": torch.Tensor.long,
    "image_attention_mask": lambda x: torch.ones_like(x)[..., None],
}


@dataclasses.dataclass
class Samples:
    """Two samples. `media` holds the images or sounds of both, along the first axis."""

    tokens: list[list[int]] | None
    media: dict[str, torch.Tensor]
    extras: dict[str, torch.Tensor]
    placeholder: int = -1
    markers: tuple[str, ...] = ()

    def _text(self, tokens):
        inputs = {"input_ids": torch.as_tensor(tokens)}
        is_media = inputs["input_ids"] == self.placeholder
        for name in self.markers:
            inputs[name] = _MARKERS[name](is_media)
        return inputs

    def padded(self, side):
        if self.tokens is None:
            return self.media | self.extras
        rows = [torch.tensor(row) for row in self.tokens]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, True, -1, side)
        mask = {"attention_mask": (tokens >= 0).long()}
        return (
            self._text(tokens.where(tokens >= 0, self.tokens[0][0]))
            | mask
            | self.media
            | self.extras
        )

    def alone(self, sample):
        media = {name: x.chunk(2)[sample] for name, x in self.media.items()}
        return self._text([self.tokens[sample]]) | media

    def packed(self):
        """What `DataCollatorWithFlattening(return_flash_attn_kwargs=True)` gives."""
        first, second = map(len, self.tokens)
        starts = torch.tensor([0, first, first + second], dtype=torch.int32)
        packing = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts.clone()}
        packing |= {"max_length_q": first, "max_length_k": first}
        packing["position_ids"] = torch.tensor([[*range(first), *range(second)]])
        return self._text([self.tokens[0] + self.tokens[1]]) | packing | self.media


def _configs(config):
    yield config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from _configs(part)


def _field(config, *names, default=None):
    """The first of these fields in the config or its parts. Of a pair, the last entry."""
    for name, part in itertools.product(names, list(_configs(config))):
        if value := getattr(part, name, None):
            return value[-1] if isinstance(value, list | tuple) else value
    return default


def _ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def _twice(*values):
    return torch.tensor([values, values])


def _input_widths(model):
    """The widths that layers take and that are not the tiny model's own."""
    kinds = (torch.nn.Linear, torch.nn.Conv1d)
    widths = [x.weight.shape[1] for x in model.modules() if isinstance(x, kinds)]
    return list(dict.fromkeys(x for x in widths if x > 64 and x not in (128, 256)))[:2]


def _images(model, names):
    config = getattr(model.config, "vision_config", None) or model.config
    patch = _field(config, "patch_size", "spatial_patch_size", default=16)
    size = _field(config, "image_size", default=4 * patch)
    channels = _field(config, "num_channels", default=3)
    frames = _field(config, "temporal_patch_size", default=1)
    area, widths = channels * patch * patch, _input_widths(model)
    grid = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
    companions = {
        "image_grid_thw": _twice(1, 4, 4),
        "image_grid_hw": _twice(4, 4),
        "merge_sizes": torch.tensor([2, 2]),
        "image_merge_sizes": torch.tensor([2, 2]),
        "image_sizes": _twice(size, size),
        "spatial_shapes": _twice(4, 4),
        "target_sizes": _twice(4, 4),
        "image_position_ids": grid,
        "pixel_position_ids": grid,
        "aspect_ratio_ids": _ones(2, 1),
        "aspect_ratio_mask": _ones(2, 1, 4),
        "high_res_pixel_values": torch.randn(2, 3, 64, 64),
        "qformer_input_ids": torch.randint(_FIRST_WORD, _LAST_WORD, (2, 3)),
    }
    companions = {name: x for name, x in companions.items() if name in names}
    image = (channels, size, size)
    shapes = [(2, *image), (2, 1, *image), (2, 2, *image), (2, 4, *image), (2, 1, 4, *image)]
    shapes += [(2, length, width) for width in widths for length in (16, 4)]
    shapes += [
        (2, 2, patch, patch, channels),
        (2, channels, 4, size, size),
        (2, channels, 224, 224),
        (2, channels, 64, 64),
    ]
    if "spatial_shapes" in names:
        companions["pixel_attention_mask"] = _ones(2, 16)
        shapes = [(2, 16, area)]
    elif any(name.endswith("position_ids") for name in companions):
        shapes = [(2, 36, width) for width in (area, *widths)]
    elif "target_sizes" in names:
        shapes = [(1, channels, patch, 32 * patch)]
    elif any("grid" in name for name in companions) or "grid_thw" in names:
        patches = (channels, patch, patch)
        shapes = [(32, frames * area), (32, *patches), (1, 32, *patches), (32, area)]
        shapes += [(32, width) for width in widths]
    name = next(x for x in ("pixel_values", "pixel_values_videos", "hidden_states") if x in names)
    if "grid_thw" in names:
        companions["grid_thw"] = _twice(1, 4, 4)
    for shape in shapes:
        if torch.Size(shape).numel() <= _MOST_PIXELS:
            inputs = {name: torch.randn(shape)} | companions
            yield inputs
            if "image_sizes" in inputs:
                yield {name: x for name, x in inputs.items() if name != "image_sizes"}


def _sounds(model, names):
    config = model.config
    if "input_values" in names and "input_features" not in names:
        bins = _field(config, "num_mel_bins", default=80)
        shapes = [(2, 3840), (2, 1, 7680), (2, _field(config, "max_length", default=64), bins)]
        yield from ({"input_values": torch.randn(shape)} for shape in shapes)
        return
    sizes = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    bins = _field(config, *sizes, "input_feat_size", "feature_size", "input_size", default=128)
    masks = [x for x in ("input_features_mask", "feature_attention_mask") if x in names]
    if not masks and "attention_mask" in names and "input_ids" not in names:
        masks = ["attention_mask"]
    widths = dict.fromkeys([bins, *_input_widths(model)])
    for width, frames, is_time_last in itertools.product(widths, (64, 200), (True, False)):
        features = torch.randn(2, width, frames)
        inputs = {"input_features": features if is_time_last else features.mT}
        yield inputs | {name: _ones(2, frames) for name in masks}


def _series(model, names):
    length = _field(model.config, "context_length", default=32)
    if "past_time_features" in names:
        length += max(model.config.lags_sequence)
        times = {"past_time_features": (length, 1), "future_time_features": (4, 1)}
        shapes = {"past_values": (length,), "future_values": (4,), **times}
        inputs = {name: torch.randn(2, *shape) for name, shape in shapes.items()}
        yield inputs | {"past_observed_mask": torch.ones(2, length)}
    if "freq" in names:
        padding = {"past_values_padding": 0 * _ones(2, length), "freq": _ones(2, 1)}
        yield {"past_values": torch.randn(2, length)} | padding
    channels = _field(model.config, "num_input_channels", default=1)
    yield from ({"past_values": torch.randn(2, length, *rest)} for rest in ((channels,), ()))


def _patches(model, names):
    """Each patch starts with its row and column."""
    places = torch.cartesian_prod(torch.arange(1, 5), torch.arange(1, 5)).expand(2, -1, -1)
    for width in (32, *_input_widths(model)):
        yield {"flattened_patches": torch.cat([places, torch.randn(2, 16, width)], -1)}


def _states(model, names):
    """Parts of larger models take what an earlier part has computed."""
    name = next(x for x in _STATES if x in names)
    for width in (_field(model.config, "hidden_size", default=32), *_input_widths(model)):
        yield {name: torch.randn(2, 9, width)}


def _placeholder_counts(model, modality, media):
    """How many tokens stand for one image or sound. Its features tell, if we can get them."""
    for owner in (model, model.base_model):
        try:
            encode = getattr(owner, f"get_{modality}_features")
            names = inspect.signature(encode).parameters
            features = encode(**{name: x for name, x in media.items() if name in names})
            features = getattr(features, "pooler_output", features)
            parts = [features] if isinstance(features, torch.Tensor) else features
            return [sum(x[..., 0].numel() for x in parts) // 2, 0]
        except Exception:
            continue
    return [4, 16, 8, 1, 0]


def _extras(model, names):
    extras = {}
    if "decoder_input_ids" in names:
        extras["decoder_input_ids"] = torch.randint(_FIRST_WORD, _LAST_WORD, (2, 6))
    if "input_points" in names:
        extras["input_points"] = 30 * torch.rand(2, 1, 2, 2)
    if "visual_feats" in names:
        extras["visual_feats"] = torch.randn(2, 3, model.config.visual_feat_dim)
        extras["visual_pos"] = torch.randn(2, 3, 4)
    if "is_longer" in names:
        extras["is_longer"] = torch.zeros(2, 1, dtype=torch.bool)
    if "bbox" in names:
        extras["bbox"] = torch.randint(100, (2, LENGTHS[0], 4)).sort().values
    return extras


def candidates(model):
    """Those with images or sounds come first. Each comes with the input that it leaves out."""
    names = set(inspect.signature(model.forward).parameters)
    extras = _extras(model, names)
    if model.config.model_type in exceptions.INPUTS:
        yield Samples(None, exceptions.INPUTS[model.config.model_type](), {}), None
    vocabulary = _field(
        model.config.get_text_config(decoder=True), "vocab_size", default=_LAST_WORD
    )
    span = (_FIRST_WORD, _LAST_WORD) if vocabulary >= _LAST_WORD else (vocabulary // 2, vocabulary)
    words = [torch.randint(*span, (length,)).tolist() for length in LENGTHS]
    finders = {
        "image": (_images, {"pixel_values", "pixel_values_videos", "grid_thw"}),
        "audio": (_sounds, {"input_features", "input_values"}),
        "patches": (_patches, {"flattened_patches"}),
        "series": (_series, {"past_values"}),
    }
    modalities = [name for name, (_, wanted) in finders.items() if wanted & names]
    if not modalities and "input_ids" not in names and names & set(_STATES):
        yield from ((Samples(None, media, extras), None) for media in _states(model, names))
    markers = tuple(name for name in _MARKERS if name in names)
    for modality in modalities:
        ids = (f"{modality}_token_id", f"{modality}_token_index")
        placeholder = _field(model.config, *ids)
        if "image_embeds_position_mask" in names:
            placeholder = _LAST_WORD
        start, end = (
            _field(model.config, f"{modality}_{x}_token_id", f"vision_{x}_token_id")
            for x in ("start", "end")
        )
        for media in finders[modality][0](model, names):
            if "input_ids" not in names:
                yield Samples(None, media, extras), None
                continue
            for count in _placeholder_counts(model, modality, media) if placeholder else [0]:
                run = [start, *[placeholder] * count, end] if count else []
                tokens = [row[:2] + [x for x in run if x] + row[2:] for row in words]
                yield Samples(tokens, media, extras, placeholder or -1, markers), None
    if "input_ids" in names:
        yield Samples(words, {}, extras), " or ".join(modalities) or None
