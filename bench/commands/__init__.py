"""The benchmark's subcommands: every module here is one, under the module's name.

A module has a docstring, which is its help, and

    def add_arguments(parser: argparse.ArgumentParser) -> None
    def run(args: argparse.Namespace) -> Iterable[bench.report.Table]

`args` also holds the common options: `device`, `rounds`, `threads` and `report`. A module that
serves only some devices lists them in `DEVICES`.
"""
