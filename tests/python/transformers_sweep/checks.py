"""What is compared for one model type, and the verdict."""

import contextlib
import copy
import functools
import inspect
import warnings
from unittest import mock

import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only

import trueattn.compat.transformers  # noqa: F401

from . import models

TOLERANCE = 1e-3
NEW_TOKENS = 3
FAILURES = ("wrong", "error")


class MismatchError(Exception):
    pass


def _cast(inputs, model):
    return tree_map_only(
        torch.Tensor, lambda x: x.to(model.dtype) if x.is_floating_point() else x.clone(), inputs
    )


def outputs(model, inputs):
    """The logits, or else all floating outputs, without the rows of padding."""
    torch.manual_seed(0)
    result = model(**_cast(inputs, model))
    if isinstance(result, dict):
        has_logits = isinstance(result.get("logits"), torch.Tensor)
        names = ["logits"] if has_logits else [name for name in result if "attentions" not in name]
        result = [result[name] for name in names]
    found = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_floating_point()]
    real = inputs.get("attention_mask")
    if real is not None and "decoder_input_ids" not in inputs:
        found = [x[real.bool()] if x.shape[:2] == real.shape else x for x in found]
    values = torch.cat([x.flatten().nan_to_num(torch.nan, 0, 0) for x in found])
    if values.isnan().any() or not values.any():
        raise MismatchError("the outputs are NaN or zero")
    # Some heads rule tokens out with the type's minimum, which would drown all else.
    return values.where(values.abs() < 1e30, 0)


def _with_gradients(model, inputs):
    values = outputs(model, inputs)
    cotangent = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    leaves = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(values, leaves, cotangent.to(values), materialize_grads=True)
    return [values.detach(), torch.cat([x.flatten() for x in gradients])]


@torch.no_grad()
def _forward(model, inputs):
    return [outputs(model, inputs)]


def _generation(model, inputs, cache):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    options = {"do_sample": False, "num_beams": 1, "pad_token_id": 0, "disable_compile": True}
    options |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    torch.manual_seed(0)
    logits = torch.stack(
        model.generate(**_cast(inputs, model), **options, cache_implementation=cache).logits
    )
    return [logits.where(~(logits.abs() > 1e30), 0)]


def _distance(ours, theirs):
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return torch.inf
    errors = [(x - y).norm() / (y.norm() + 1e-30) for x, y in zip(ours, theirs, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


@contextlib.contextmanager
def _watching_calls():
    """Yields a list of the modules that call trueattn's attention function."""
    calls, function = [], transformers.AttentionInterface()["trueattn"]

    def watched(module, *args, **keywords):
        calls.append(module)
        return function(module, *args, **keywords)

    with mock.patch.dict(transformers.AttentionInterface._global_mapping, trueattn=watched):
        yield calls


def _cut_at_boundaries(attend, module, query, key, value, attention_mask=None, **keywords):
    """Eager attention ignores the boundaries, so they go into its mask.

    The sweep's images and sounds never have as many tokens as its texts, so shapes tell them apart.
    """
    starts, length = keywords.get("cu_seq_lens_q"), query.shape[2]
    more_keys = key.shape[2] - length
    has_summaries = getattr(module, "compressor", None) is not None
    if starts is not None and length == starts[-1] and (more_keys == 0 or has_summaries):
        sample = torch.bucketize(torch.arange(length), starts, right=True)
        apart = torch.nn.functional.pad(sample[:, None] != sample, (0, more_keys))
        cut = torch.where(apart, -1e30, 0).to(query.dtype)
        attention_mask = cut if attention_mask is None else attention_mask + cut
    return attend(module, query, key, value, attention_mask, **keywords)


def _with_true_masks(attend, module, query, key, value, attention_mask=None, **keywords):
    """Eager attention adds a boolean mask as 0 and 1, and averages in rows that see no key."""
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = query.new_zeros(()).where(attention_mask, torch.finfo(query.dtype).min)
    out, weights = attend(module, query, key, value, attention_mask, **keywords)
    if attention_mask is not None:
        out = out * (attention_mask.amax(-1, keepdim=True) > -1e30).transpose(1, 2)
    return out, weights


def _under_eager(check, eager, adjust=_cut_at_boundaries):
    def get_interface(_, name, default):
        return functools.partial(adjust, default)

    with mock.patch.object(transformers.AttentionInterface, "get_interface", get_interface):
        return check(eager)


def _checks(eager, samples):
    """Each check by name: a function from a model to tensors."""
    checks = {"training": functools.partial(_with_gradients, inputs=samples.padded("right"))}
    checks["inference"] = functools.partial(_forward, inputs=samples.padded("right"))
    if samples.tokens is not None:
        checks["left padding"] = functools.partial(_forward, inputs=samples.padded("left"))
        unmasked = {
            name: x for name, x in samples.padded("right").items() if name != "attention_mask"
        }
        checks["no mask"] = functools.partial(_forward, inputs=unmasked)
    if eager.can_generate():
        for name, cache in (("generation", None), ("static cache", "static")):
            checks[name] = functools.partial(
                _generation, inputs=samples.padded("left"), cache=cache
            )
    if samples.tokens is not None and not samples.extras:
        inputs = samples.packed()
        # With a cache only the boundaries separate the samples; without, the mask does too.
        has_cache = (
            "use_cache" in inspect.signature(eager.forward).parameters or eager.can_generate()
        )
        cached = inputs | ({"use_cache": True} if has_cache else {})
        checks["packing"] = functools.partial(_forward, inputs=cached)
        if has_cache:
            inputs |= {"use_cache": False}
        checks["packed training"] = functools.partial(_with_gradients, inputs=inputs)
    return checks


def _compare(check, ours, eager, is_packed):
    """(whose result ours equals, that result), or Nones if eager attention fails the check."""
    try:
        expected = _under_eager(check, eager)
    except Exception:
        return None, None
    if not all(x.isfinite().all() for x in expected):
        return None, None
    result = check(ours)
    distance = _distance(result, expected)
    if distance <= TOLERANCE:
        return "eager", result
    references = {"eager": lambda model: _under_eager(check, model)}
    if not is_packed:
        references["eager with true masks"] = lambda x: _under_eager(check, x, _with_true_masks)
        # Eager attention ignores `is_causal`, on which a model that supports sdpa may rely.
        references["sdpa"] = lambda model: check(models.twin(model, "sdpa"))
    for name, compute in references.items():
        with contextlib.suppress(Exception):
            if _distance(result, compute(eager)) <= TOLERANCE:
                return name, result
            # Some random models amplify rounding. A true difference stays in float64.
            precise = [copy.deepcopy(model).double() for model in (ours, eager)]
            if _distance(check(precise[0]), compute(precise[1])) <= TOLERANCE:
                return f"{name} in float64", result
    raise MismatchError(f"off by {distance:.2g}")


def _equals_samples_alone(result, eager, samples):
    """Not so where a convolution, a recurrence or the positions run across the boundary."""
    with contextlib.suppress(Exception):
        alone = [_forward(eager, samples.alone(sample))[0] for sample in range(2)]
        return _distance(result, [torch.cat(alone)]) <= TOLERANCE
    return False


def _failure(error):
    if isinstance(error, MismatchError):
        return "wrong"
    is_explained = isinstance(error, NotImplementedError | ValueError) and "eager" in str(error)
    return "refuses" if is_explained else "error"


def _judge(eager, samples):
    """The verdict, notes on failures, and for each check that ran its outcome."""
    outcomes, notes = {}, []
    with warnings.catch_warnings(record=True, action="always") as seen, _watching_calls() as calls:
        try:
            ours = models.twin(eager, "trueattn")
        except Exception as error:
            return {"verdict": _failure(error), "notes": [models.describe(error)]}
        for name, check in _checks(eager, samples).items():
            if name == "inference" and "training" in outcomes:
                continue
            try:
                outcome, result = _compare(check, ours, eager, name.startswith("pack"))
                if name == "packing" and outcome and _equals_samples_alone(result, eager, samples):
                    outcome = "each sample alone"
                if outcome:
                    outcomes[name] = outcome
            except Exception as error:
                outcomes[name] = _failure(error)
                notes.append(f"{name}: {models.describe(error)}")

    verdict = "matches" if calls else "own attention"
    warned = sum("trueattn" in str(warning.message) for warning in seen)
    if warned != (0 if calls else 1):
        verdict, notes = "error", [*notes, f"{warned} warnings after {len(calls)} calls"]
    verdict = next((x for x in (*FAILURES, "refuses") if x in outcomes.values()), verdict)
    has_media = bool(samples.media and samples.tokens)
    return {"verdict": verdict, "notes": notes, "checks": outcomes, "media": has_media}


def verdicts(kind):
    """Before each stage, the verdict that stands if the process dies in it. Then the true one."""
    yield {"verdict": "untried", "notes": ["the process died under eager attention"]}
    try:
        cls = models.model_class(kind)
        if cls is None:
            yield {"verdict": "no model"}
            return
        eager, samples, left_out = models.first_that_runs(cls, kind, outputs)
    except Exception as error:
        reason = str(error) if isinstance(error, models.UntriedError) else models.describe(error)
        yield {"verdict": "untried", "notes": [reason]}
        return
    yield {"verdict": "error", "notes": ["the process died in the comparison"]}
    result = _judge(eager, samples)
    if left_out:
        result["notes"].append(f"without {left_out}")
    yield result


def examine(kind):
    return list(verdicts(kind))[-1]
