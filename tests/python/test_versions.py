"""What trueattn says of the frameworks' versions, and how it fares when a private name goes."""

import re
import tomllib
from pathlib import Path

import pytest

from test_package import run_python

ROOT = Path(__file__).parents[2]
PACKAGES = ("torch", "jax", "flax", "transformers")


def pins(name):
    text = (ROOT / "requirements" / f"{name}.txt").read_text()
    return dict(re.findall(r"^(\S+)==(\S+)$", text, re.MULTILINE))


@pytest.mark.parametrize("name", ["oldest", "dev", "newest"])
def test_the_documented_versions_are_the_tested_ones(name):
    rows = (ROOT / "docs" / "install.md").read_text().splitlines()
    row = next(row for row in rows if f"requirements/{name}.txt" in row)
    assert row.replace(" ", "").split("|")[3:7] == [pins(name)[package] for package in PACKAGES]


def test_the_oldest_accepted_versions_are_tested():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    floors = dict(need.split(">=") for needs in extras.values() for need in needs if ">=" in need)
    assert floors.keys() == {"torch", "jax", "transformers"}
    for package, floor in floors.items():
        assert pins("oldest")[package] in (floor, f"{floor}.0")


def test_torch_without_the_fast_paths_names_gives_the_same_bits(tmp_path):
    script = """
import contextlib, sys, torch
from unittest import mock

missing = sys.argv[2:]
with contextlib.ExitStack() as stack:
    for name in missing:
        stack.enter_context(mock.patch(name, None))
    from trueattn.torch import _runtime, attention, functional, scaled_dot_product_attention

torch.manual_seed(0)
q, k, v = torch.randn(3, 2, 9, 2, 8, requires_grad=True)
bias = torch.randn(9, 9, requires_grad=True)
assert _runtime.is_plain(q) == (not missing)
with torch.profiler.profile() as profile:
    out = attention(q, k, v, bias=bias, causal=True, dropout=0.2)
assert any(event.name.startswith("trueattn::") for event in profile.events())
out = out + scaled_dot_product_attention(q, k, v) + torch.vmap(attention)(q, k, v)
loss = functional.gelu(functional.layer_norm(out, (8,))).square().sum()
torch.save([out, *torch.autograd.grad(loss, [q, bias])], sys.argv[1])
"""
    import torch

    names = [
        "torch._C._dispatch_isTensorSubclassLike",
        "torch.Tensor._is_zerotensor",
        "torch._C._are_functorch_transforms_active",
        "torch._C._is_tracing",
        "torch._C._profiler._RecordFunctionFast",
    ]
    run_python("-c", script, tmp_path / "fast")
    run_python("-c", script, tmp_path / "slow", *names)
    fast, slow = (torch.load(tmp_path / name) for name in ("fast", "slow"))
    torch.testing.assert_close(slow, fast, rtol=0, atol=0)


def test_jax_without_dead_code_rules_gives_the_same_gradient():
    script = """
import sys, jax
from jax.interpreters import partial_eval

if sys.argv[1:]:
    del partial_eval.dce_rules
from trueattn.jax import attention

q, k, v = jax.random.normal(jax.random.key(0), (3, 2, 9, 2, 8))
print(jax.jit(jax.grad(lambda q: attention(q, k, v, causal=True).sum()))(q).tolist())
"""
    assert run_python("-c", script, "missing") == run_python("-c", script)
