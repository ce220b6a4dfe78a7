"""Generates text, scores it as a trainer would, and counts the log-probabilities that differ.

Generation takes a left-padded batch and a cache. Scoring packs the same text into one row, with
gradients on. The stock model disagrees with itself; after `make_row_invariant` no bit differs.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import trueattn.torch.functional
from trueattn.compat.transformers import make_row_invariant

PROMPTS = [
    "The capital of France is",
    "One morning, when the fog had lifted from the river, we saw",
    "def fibonacci(n):",
    "Water boils at a lower temperature on a mountain because",
]


def generate(model: Any, prompts: list[list[int]], count: int, **options: Any) -> tuple[Any, Any]:
    """`count` sampled tokens for each prompt, (B, count), and their logits, (B, count, V)."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(x)) + x for x in prompts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(x)) + [1] * len(x) for x in prompts])
    result = model.eval().generate(
        input_ids=ids,
        attention_mask=mask.to(model.device),
        do_sample=True,
        min_new_tokens=count,
        max_new_tokens=count,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return result.sequences[:, longest:], torch.stack(result.logits, 1)


def score(model: Any, prompts: list[list[int]], tokens: Tensor) -> Tensor:
    """The logits that predict `tokens`, from one packed row."""
    texts = [prompt + new[:-1] for prompt, new in zip(prompts, tokens.tolist(), strict=True)]
    ids = torch.tensor([token for text in texts for token in text], device=model.device)
    positions = torch.cat([torch.arange(len(text), device=model.device) for text in texts])
    logits = model(input_ids=ids[None], position_ids=positions[None], use_cache=False).logits[0]
    parts = logits.split([len(text) for text in texts])
    return torch.stack([part[-tokens.shape[1] :] for part in parts]).float()


def compare(
    model: Any, prompts: list[list[int]], count: int, log_softmax: Callable[..., Tensor]
) -> tuple[int, int, float]:
    """Differences among the sampled tokens and in the whole vocabulary, and the largest."""
    tokens, logits = generate(model, prompts, count)
    sampled, trained = log_softmax(logits, -1), log_softmax(score(model, prompts, tokens), -1)
    assert trained.requires_grad
    differs = sampled.view(torch.int32) != trained.detach().view(torch.int32)
    largest = (sampled - trained.detach()).abs().max()
    return int(differs.gather(2, tokens[..., None]).sum()), int(differs.sum()), float(largest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=32, help="new tokens for each prompt")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error(f"--tokens is {arguments.tokens}; expected at least 1")
    prompts = AutoTokenizer.from_pretrained(arguments.model)(PROMPTS)["input_ids"]
    total = len(prompts) * arguments.tokens

    for dtype in (torch.float32, torch.bfloat16):
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        model.to(arguments.device)
        for name, functions in (("stock", torch), ("trueattn", trueattn.torch.functional)):
            if name == "trueattn":
                make_row_invariant(model)
            torch.manual_seed(0)
            chosen, whole, largest = compare(
                model, prompts, arguments.tokens, functions.log_softmax
            )
            print(
                f"{dtype!s:14} {name:8} differ: {chosen} of {total} sampled tokens, {whole} of "
                f"{total * model.config.vocab_size} in the vocabulary, by up to {largest:.2g}"
            )
            if name == "trueattn" and whole > 0:
                raise SystemExit("The row-invariant model differs from itself.")


if __name__ == "__main__":
    main()
