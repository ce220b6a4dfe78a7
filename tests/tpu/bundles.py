"""Prints the instruction bundles of the Pallas kernels and Splash, for 512 x 512 scores on v6e.

`scripts/test tpu` runs it, with libtpu and without a network.
"""

import os
import re
import tempfile
from pathlib import Path

LENGTH = 2048
KERNELS = {
    "forward": ("trueattn_forward", "splash_mha_fwd"),
    "backward": ("trueattn_backward", "splash_mha_dkv"),
}


def count_new(dump, seen, compile_one):
    """The bundles of each kernel that `compile_one` adds to the dump."""
    compile_one()
    files = set(dump.rglob("*schedule-analysis_final_bundles.txt")) - seen
    seen |= files
    pattern = r"total scheduled bundles:\s*(\d+)"
    return {path.name: int(re.search(pattern, path.read_text())[1]) for path in files}


def total(counts, kernel):
    matching = [count for name, count in counts.items() if kernel in name]
    assert matching, f"the dump has no schedule of {kernel}, only {sorted(counts)}"
    return sum(matching)


def main(dump):
    os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={dump} --xla_jf_dump_llo_text=true"
    import jax
    from jax.experimental import topologies

    from bench import tpu_contenders as contenders
    from trueattn.jax._backends.pallas import grid

    chip = topologies.get_topology_desc("v6e:2x2", platform="tpu").devices[0]
    sharding, seen = jax.sharding.SingleDeviceSharding(chip), set()

    def count(contender, case):
        inputs = [jax.ShapeDtypeStruct(x, "bfloat16", sharding=sharding) for x in case.shapes()]
        step = jax.jit(contenders.step_of(contender(case)))
        return count_new(dump, seen, lambda: step.lower(*inputs).compile())

    peer = count(contenders.splash, contenders.Case(LENGTH, 2))
    for options, rows, target in (("none", 512, 1.05), ("bias, dropout", grid.MAX_BIAS_ROWS, 1.5)):
        ours = count(contenders.ours, contenders.Case(LENGTH, 2, False, options != "none"))
        for mode, (our_kernel, peer_kernel) in KERNELS.items():
            mine, theirs = total(ours, our_kernel) * 512 // rows, total(peer, peer_kernel)
            print(f"{mode}, {options}: {mine} / {theirs} = {mine / theirs:.2f}, target {target}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
