"""Fine-tunes T5 with trueattn as its attention.

    python examples/finetune_t5.py                  # learns to write dates as YYYY-MM-DD
    python examples/finetune_t5.py pairs.tsv        # a source, a tab and a target on each line
    python examples/finetune_t5.py --device cuda
    torchrun --nproc-per-node 2 examples/finetune_t5.py

T5 needs a trainable position bias, dropout, padding and cross-attention at once. The script
compares its first gradients with those of the stock attention, trains, and prints a checksum of
the weights, which is the same on every run on one machine.
"""

import argparse
import collections
import datetime
import hashlib
import os
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# By default OpenMP's threads spin while they wait, which slows training many times over as soon as
# another process takes one of their cores. libgomp reads this when PyTorch loads it.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch
import torch.distributed as dist
import transformers
from tqdm import trange  # type: ignore[import-untyped, unused-ignore]

from text_pairs import Pair, add_reading_options, read_pairs
from trueattn.compat.transformers import fuse_position_bias

DEFAULT_MODEL = "google-t5/t5-small"
IGNORED_LABEL = -100
HELD_OUT_AT_MOST = 48
GRADIENT_TOLERANCE = 1e-3
DATE_FORMATS = (
    "{0.day} {0:%B %Y}",
    "{0:%B} {0.day}, {0:%Y}",
    "{0:%A}, {0.day} {0:%b %Y}",
    "We met on {0:%B} {0.day}, {0:%Y}, after lunch.",
    "The invoice of {0.day} {0:%B %Y} is still open.",
)


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, help="pairs as TSV, CSV or JSON")
    add_reading_options(parser)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on Hugging Face or a folder")
    parser.add_argument(
        "--random-weights", action="store_true", help="an untrained t5-small; downloads nothing"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch-size", type=positive, default=16, help="for each process")
    parser.add_argument("--max-length", type=positive, default=128, help="in tokens")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="save the model there")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch sees no GPU")
    if not args.learning_rate > 0:
        parser.error(f"--learning-rate is {args.learning_rate}; expected a positive number")
    if args.output and args.output.exists() and not args.output.is_dir():
        parser.error(f"--output is the file {args.output}; expected a folder")
    return args


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def processes() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def say(text: str) -> None:
    if rank() == 0:
        encoding = sys.stdout.encoding
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def choose_device(kind: str) -> torch.device:
    """Also joins the other processes, under torchrun."""
    device = torch.device("cpu")
    if kind == "cuda":
        # trueattn always repeats its bits, but the model's other CUDA kernels must be asked to.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    return device


def date_pairs(count: int, rng: random.Random) -> list[Pair]:
    first = datetime.date(1950, 1, 1)
    days = [first + datetime.timedelta(offset) for offset in rng.sample(range(30_000), count)]
    return [(f"date: {rng.choice(DATE_FORMATS).format(day)}", day.isoformat()) for day in days]


def load_pairs(args: argparse.Namespace) -> tuple[list[Pair], list[Pair]]:
    """The training pairs and the held-out ones."""
    rng = random.Random(args.seed)
    try:
        if args.file:
            pairs = read_pairs(args.file, args.encoding, args.quotes)
        else:
            pairs = date_pairs(4000, rng)
    except (OSError, ValueError) as error:
        sys.exit(f"{args.file}: {error}")
    rng.shuffle(pairs)
    held_out = min(len(pairs) // 10, HELD_OUT_AT_MOST)
    return pairs[held_out:], pairs[:held_out]


def load_model(args: argparse.Namespace, attention: str) -> Any:
    if not args.random_weights:
        return transformers.T5ForConditionalGeneration.from_pretrained(
            args.model, attn_implementation=attention, dtype=torch.float32
        )
    torch.manual_seed(args.seed)
    config = transformers.T5Config.from_dict(
        {"vocab_size": 384, "decoder_start_token_id": 0}, attn_implementation=attention
    )
    return transformers.T5ForConditionalGeneration(config)


def load_tokenizer_and_model(args: argparse.Namespace) -> tuple[Any, Any]:
    if not args.random_weights:
        try:
            model = load_model(args, "trueattn")
            return transformers.AutoTokenizer.from_pretrained(args.model), model
        except OSError as error:
            # Only the demonstration goes on: nobody wants their own data on an untrained model.
            if args.file or args.output or args.model != DEFAULT_MODEL:
                sys.exit(f"Cannot load {args.model}: {error}\n--random-weights needs no download.")
            say(f"Cannot load {args.model}, so its weights will be random: {error}")
            args.random_weights = True
    return transformers.ByT5Tokenizer(), load_model(args, "trueattn")


class Batcher:
    """Turns pairs into padded tensors on the device."""

    def __init__(self, tokenizer: Any, max_length: int, device: torch.device) -> None:
        self.tokenizer, self.max_length, self.device = tokenizer, max_length, device

    def __call__(self, pairs: Sequence[Pair]) -> dict[str, torch.Tensor]:
        options = {"padding": True, "truncation": True, "max_length": self.max_length}
        sources, targets = (
            self.tokenizer(list(texts), return_tensors="pt", **options).to(self.device)
            for texts in zip(*pairs, strict=True)
        )
        labels = targets["input_ids"].masked_fill(targets["attention_mask"] == 0, IGNORED_LABEL)
        return {**sources, "labels": labels}

    def warn_of_losses(self, pairs: Sequence[Pair]) -> None:
        texts = [text for pair in pairs for text in pair]
        encoded = self.tokenizer(texts, verbose=False)["input_ids"]
        if cut := sum(len(ids) > self.max_length for ids in encoded):
            say(f"Warning: {cut} texts are cut to --max-length, {self.max_length} tokens.")
        if unknown := sum(self.tokenizer.unk_token_id in ids for ids in encoded):
            say(f"Warning: {unknown} texts have characters that the model's vocabulary lacks.")


def count_calls(model: Any) -> collections.Counter[str]:
    """From now on, counts the calls that reach trueattn from each kind of attention layer."""
    kinds = {
        module: "cross" if name.endswith("EncDecAttention") else name.split(".")[0]
        for name, module in model.named_modules()
    }
    calls = collections.Counter({"encoder": 0, "decoder": 0, "cross": 0})
    forward = transformers.AttentionInterface()["trueattn"]

    def counted(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        calls[kinds[module]] += 1
        return forward(module, *args, **kwargs)

    transformers.AttentionInterface.register("trueattn", counted)
    return calls


def compare_gradients(model: Any, stock: Any, batch: dict[str, torch.Tensor]) -> None:
    def gradients(candidate: Any) -> dict[str, torch.Tensor]:
        parameters = dict(candidate.eval().named_parameters())
        found = torch.autograd.grad(candidate(**batch).loss, list(parameters.values()))
        return dict(zip(parameters, found, strict=True))

    ours, theirs = gradients(model), gradients(stock)
    groups = {"all parameters": ""} | {
        f"{stack} bias table": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        for stack in ("encoder", "decoder")
    }
    say("First gradients against the stock attention's, dropout off (relative difference):")
    for label, prefix in groups.items():
        names = [name for name in theirs if name.startswith(prefix)]
        difference = torch.nn.utils.get_total_norm([ours[name] - theirs[name] for name in names])
        size = torch.nn.utils.get_total_norm([theirs[name] for name in names])
        relative = float(difference / size.clamp(min=1e-30))
        say(f"  {label:<20}{relative:.1e}")
        if not relative < GRADIENT_TOLERANCE:
            sys.exit(f"The gradients of {label} differ by more than {GRADIENT_TOLERANCE}.")


@torch.no_grad()
def mean_loss(model: Any, batch: dict[str, torch.Tensor]) -> float:
    return float(model.eval()(**batch).loss)


def shuffled_forever(pairs: Sequence[Pair], seed: int) -> Iterator[Pair]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(pairs, len(pairs))


def train(model: Any, pairs: Sequence[Pair], batcher: Batcher, args: argparse.Namespace) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, fused=True)
    warm_up = max(args.steps // 10, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / args.steps)
    )
    model.train()
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    # Every process walks the same stream of pairs and takes its share, with its own dropout.
    stream = shuffled_forever(pairs, args.seed)
    torch.manual_seed(args.seed + rank())
    progress = trange(args.steps, desc="Training", unit="step", disable=rank() != 0)
    for _ in progress:
        drawn = [next(stream) for _ in range(args.batch_size * processes())]
        loss = model(**batcher(drawn[rank() :: processes()]), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")


def checksum(model: Any) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy())
    ours = digest.hexdigest()[:16]
    if dist.is_initialized():
        everyone = [""] * processes()
        dist.all_gather_object(everyone, ours)
        if set(everyone) != {ours}:
            sys.exit(f"The processes ended with different weights: {everyone}")
    return ours


def show_samples(model: Any, batcher: Batcher, pairs: Sequence[Pair]) -> None:
    batch = batcher(pairs)
    length = batch.pop("labels").shape[1] + 4
    generated = model.eval().generate(**batch, max_new_tokens=length, do_sample=False)
    answers = batcher.tokenizer.batch_decode(generated, skip_special_tokens=True)
    for (source, target), answer in zip(pairs, answers, strict=True):
        say(f"  {source!r} -> {answer!r} (expected {target!r})")


def main() -> None:
    args = parse_arguments()
    training, held_out = load_pairs(args)
    device = choose_device(args.device)
    transformers.utils.logging.disable_progress_bar()
    tokenizer, model = load_tokenizer_and_model(args)
    # The kernels look the bias up in its table, so memory is linear in the length.
    fuse_position_bias(model)
    batcher = Batcher(tokenizer, args.max_length, device)
    name = "t5-small with random weights" if args.random_weights else args.model
    say(f"Fine-tuning {name} on {len(training)} pairs, in {processes()} {args.device} process(es).")
    say("One of them: {!r} -> {!r}".format(*training[0]))
    batcher.warn_of_losses(training + held_out)

    calls = count_calls(model.to(device))
    first_batch = batcher(training[: args.batch_size])
    compare_gradients(model, load_model(args, "eager").to(device), first_batch)
    if not all(calls.values()):
        sys.exit(f"Some attention layers did not reach trueattn: {dict(calls)}")

    # A file of fewer than ten pairs has none to spare.
    judged, which = (held_out, "held-out") if held_out else (training, "training")
    say(f"Loss before: {mean_loss(model, batcher(judged)):.4f} on {len(judged)} {which} pairs")
    train(model, training, batcher, args)
    say(f"Loss after:  {mean_loss(model, batcher(judged)):.4f}")
    show_samples(model, batcher, judged[:3])
    say("Calls to trueattn: " + ", ".join(f"{kind} {count}" for kind, count in calls.items()))
    say(f"Checksum of the weights: {checksum(model)}")
    if args.output and rank() == 0:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        say(f"Saved to {args.output}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
