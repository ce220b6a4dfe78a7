"""Runs each model type in a process of its own, and counts the verdicts."""

import argparse
import collections
import gc
import json
import multiprocessing
import os
import resource
import sys
import time
from pathlib import Path

# Some default configs would fetch a backbone's.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

from . import checks

_MOST_CPU_SECONDS, _MOST_SECONDS, _MOST_BYTES = 150, 600, 3 << 30


def _work(kind, sender):
    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_CPU_SECONDS,) * 2)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + _MOST_BYTES,) * 2)
    for result in checks.verdicts(kind):
        sender.send(result | {"seconds": round(time.process_time(), 1)})


def _isolated(kind):
    """The last verdict that the process sent before it ended."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_work, args=(kind, sender))
    process.start()
    sender.close()
    result = {"verdict": "error", "notes": ["the process did not start"]}
    try:
        while receiver.poll(_MOST_SECONDS):
            result = receiver.recv()
    except EOFError:
        pass
    process.kill()
    process.join()
    return result


def _summarize(results):
    by_verdict = collections.defaultdict(list)
    for kind, result in results.items():
        by_verdict[result["verdict"]].append(kind)
    print(f"\n{len(results)} model types of transformers {transformers.__version__}")
    for verdict, kinds in sorted(by_verdict.items()):
        listed = " ".join(kinds) if verdict in (*checks.FAILURES, "refuses") else ""
        print(f"{len(kinds):5} {verdict} {listed}")
    tried = {*by_verdict["matches"], *by_verdict["own attention"]}
    tried = {kind.replace("-", "_") for kind in tried}
    parts = [x for x in by_verdict["untried"] if model_type_to_module_name(x) in tried]
    print(f"{len(parts)} of the untried share their code with a type that ran, as its parts")
    ran = [result for result in results.values() if result["verdict"] in ("matches", "refuses")]
    counts = collections.Counter(
        f"{name}{' with images or sounds' * result.get('media', False)}: {outcome}"
        for result in ran
        for name, outcome in result.get("checks", {}).items()
    )
    print("Checks of the types that call trueattn, and the attention that they equal")
    for name, count in sorted(counts.items()):
        print(f"{count:5} {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="type", help="model types (default: all)")
    parser.add_argument("--results", type=Path, help="a file of JSON lines to resume and extend")
    parser.add_argument(
        "--again", action="append", default=[], metavar="VERDICT", help="rerun these of the file"
    )
    arguments = parser.parse_args()
    known = sorted(transformers.CONFIG_MAPPING.keys())
    if unknown := sorted(set(arguments.kinds) - set(known)):
        parser.error(f"transformers has no model type {', '.join(unknown)}")

    results = {}
    if arguments.results and arguments.results.exists():
        for line in arguments.results.read_text().splitlines():
            results |= json.loads(line)
    due = [x for x in known if x not in results or results[x]["verdict"] in arguments.again]

    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # Whatever loads on first use should load once, before the forks.
    checks.examine("llava")
    # A collection in a fork would touch, and so copy, every page of the heap.
    gc.freeze()
    for kind in arguments.kinds or due:
        results[kind] = result = _isolated(kind)
        print(f"{kind}: {result['verdict']}", *result.get("notes", ()), sep="\n    ", flush=True)
        if arguments.results:
            with arguments.results.open("a") as file:
                print(json.dumps({kind: result}), file=file)
    gc.unfreeze()
    _summarize(results)
    return any(result["verdict"] in checks.FAILURES for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
