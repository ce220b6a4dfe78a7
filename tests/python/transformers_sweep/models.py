"""Builds a model type twice with the same weights, and finds inputs for it."""

import copy
import importlib
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from . import configs, exceptions, inputs

_MOST_PARAMETERS = 40_000_000
_HEADS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT",
    "MODEL_FOR_MULTIMODAL_LM",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "MODEL_FOR_MASKED_LM",
    "MODEL_FOR_CAUSAL_LM",
    "MODEL",
)


class UntriedError(Exception):
    """The model does not build or run under eager attention."""


def model_class(kind):
    if kind in exceptions.CLASSES:
        return getattr(transformers, exceptions.CLASSES[kind])
    for head in _HEADS:
        if kind in getattr(modeling_auto, f"{head}_MAPPING_NAMES", ()):
            found = getattr(modeling_auto, f"{head}_MAPPING")[transformers.CONFIG_MAPPING[kind]]
            return found[0] if isinstance(found, tuple) else found
    config_class = transformers.CONFIG_MAPPING[kind]
    try:
        module = importlib.import_module(
            config_class.__module__.replace("configuration", "modeling")
        )
    except ModuleNotFoundError:
        module = importlib.import_module(f"transformers.models.{model_type_to_module_name(kind)}")
    for found in vars(module).values():
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
        if is_model and found.config_class is config_class and "forward" in vars(found):
            return found
    return None


def build(cls, config, attention):
    """Ready for inference, but in `eval` mode gradients flow all the same."""
    torch.manual_seed(0)
    options = {"attn_implementation": attention, "experts_implementation": "eager"}
    return cls._from_config(copy.deepcopy(config), dtype=torch.float32, **options).eval()


@torch.no_grad()
def _liven(model):
    """At their initial values, scores are nearly equal and gates are shut, which hides errors."""
    for parameter in model.parameters():
        if not parameter.is_floating_point() or not parameter.numel():
            continue
        if parameter.ndim > 1:
            fan_in = parameter.shape[-1] if parameter.ndim == 3 else parameter[0].numel()
            parameter.normal_(std=max(fan_in, parameter[0].numel() // 32, 16) ** -0.5)
        else:
            parameter.nan_to_num_(0, 0, 0).add_(torch.rand_like(parameter), alpha=0.2)


def twin(eager, attention):
    model = build(type(eager), eager.tiny_config, attention)
    model.load_state_dict(eager.state_dict())
    return model


def _eager_model(cls, kind, size):
    config = configs.tiny_config(kind, size, exceptions.changes)
    with torch.device("meta"):
        if build(cls, config, "eager").num_parameters() > _MOST_PARAMETERS:
            raise MemoryError("it is too large")
    model = build(cls, config, "eager")
    model.tiny_config = config
    _liven(model)
    return model


def first_that_runs(cls, kind, run):
    """(eager model, samples, what they leave out), with images or sounds if at all possible."""
    errors, fallback = [], None
    for size in configs.SIZES:
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                model = _eager_model(cls, kind, size)
                tried = len(errors)
                for samples, left_out in inputs.candidates(model):
                    try:
                        run(model, samples.padded("right"))
                    except Exception as error:
                        errors.append(error)
                        continue
                    if not left_out:
                        return model, samples, None
                    fallback = fallback or (
                        model,
                        samples,
                        f"{left_out}: {describe(errors[tried])}",
                    )
                if len(errors) == tried:
                    errors.append(LookupError("no inputs are known for its signature"))
                    break
        except Exception as error:
            errors.append(error)
    if fallback:
        return fallback
    raise UntriedError(" | ".join(list(dict.fromkeys(map(describe, errors)))[:2]))


def describe(error):
    trace = error.__traceback__
    place = ""
    while trace:
        file = trace.tb_frame.f_code.co_filename
        if "transformers" in file:
            place = f" ({file.rpartition('/')[2]}:{trace.tb_lineno})"
        trace = trace.tb_next
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}{place}"
