"""A quick part of the sweep: one model type for each way of using the attention interface."""

from unittest import mock

import pytest
import transformers

from transformers_sweep import checks

CALLERS = {
    "llava": "the text's boundaries reach the vision tower",
    "qwen2_vl": "images are cut into one call each",
    "mllama": "cross attention to images",
    "gemma4_text": "the mask is sliced",
    "whisper": "an audio encoder",
    "deepseek_v32": "indices",
    "deepseek_v4": "compressed keys",
    "minimax_m3_vl_text": "block indices",
    "inkling2_text": "a sink for each query",
    "git": "a table of attention classes beside the interface",
}


@pytest.mark.parametrize("kind", CALLERS)
def test_matches_eager_attention(kind):
    result = checks.examine(kind)
    assert (result["verdict"], result["notes"]) == ("matches", [])
    assert {"training", "generation"} <= result["checks"].keys()
    assert "sdpa" not in result["checks"].values()


@pytest.mark.parametrize("kind", ["bridgetower", "diffusion_gemma", "informer"])
def test_models_that_pass_no_mask(kind):
    result = checks.examine(kind)
    assert (result["verdict"], result["checks"]["training"]) == ("matches", "eager")


def test_own_attention():
    assert checks.examine("gpt_neo")["verdict"] == "own attention"


@pytest.mark.parametrize(
    ("fault", "check"), [({"scaling": 1.0}, "training"), ({"cu_seq_lens_q": None}, "packing")]
)
def test_the_sweep_finds_a_fault(fault, check):
    attend = transformers.AttentionInterface()["trueattn"]

    def faulty(*args, **keywords):
        keywords |= fault
        return attend(*args, **keywords | {"cu_seq_lens_k": keywords.get("cu_seq_lens_q")})

    with mock.patch.dict(transformers.AttentionInterface._global_mapping, trueattn=faulty):
        result = checks.examine("llama")
    assert result["verdict"] == result["checks"][check] == "wrong"
