"""Parses the command line, runs subcommands and writes the report."""

import argparse
import importlib
import pkgutil
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from bench import commands, machine
from bench.report import Report
from trueattn import _native

DEFAULT_COMMAND = "attention"
EVERY_COMMAND = "all"


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def common_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda", "tpu"), default=device)
    parser.add_argument(
        "--rounds", type=positive, default=5, help="interleaved rounds, of which the median counts"
    )
    parser.add_argument("--threads", type=positive, help="CPU threads (default: PyTorch's)")
    parser.add_argument(
        "--instruction-set",
        choices=_native.cpu_instruction_sets(),
        help="of trueattn's CPU kernels (default: the best). ATEN_CPU_CAPABILITY sets PyTorch's",
    )
    parser.add_argument(
        "--report", type=Path, metavar="FOLDER", help="write report.md, report.json and charts"
    )
    return parser


def command_module(name: str) -> ModuleType:
    return importlib.import_module(f"{commands.__name__}.{name}")


def command_parser(name: str, names: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m bench {name}",
        description="Runs every command that serves the device, with its defaults.",
        epilog=f"commands: {', '.join(names)}, {EVERY_COMMAND} (default: {DEFAULT_COMMAND})",
        parents=[common_options()],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if name != EVERY_COMMAND:
        module = command_module(name)
        parser.description = module.__doc__
        module.add_arguments(parser)
    return parser


def serves(name: str, device: str) -> bool:
    return device in getattr(command_module(name), "DEVICES", ("cpu", "cuda"))


def main(argv: Sequence[str]) -> None:
    names = sorted(module.name for module in pkgutil.iter_modules(commands.__path__))
    is_named = bool(argv) and argv[0] in (*names, EVERY_COMMAND)
    chosen, options = (argv[0], argv[1:]) if is_named else (DEFAULT_COMMAND, argv)
    parser = command_parser(chosen, names)
    args = parser.parse_args(options)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch sees no GPU")
    if chosen != EVERY_COMMAND and not serves(chosen, args.device):
        parser.error(f"{chosen} does not run on --device {args.device}")
    _native.select_cpu_instruction_set(args.instruction_set)
    if args.threads:
        torch.set_num_threads(args.threads)

    command_line = shlex.join(["python", "-m", "bench", *argv])
    report = Report({"command": command_line, **machine.describe(args.device)}, args.report)
    for name in names if chosen == EVERY_COMMAND else [chosen]:
        if serves(name, args.device):
            for table in command_module(name).run(command_parser(name, names).parse_args(options)):
                report.add(table)


if __name__ == "__main__":
    main(sys.argv[1:])
