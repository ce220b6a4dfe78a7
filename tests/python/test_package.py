"""The package as a whole: its command, and what an import loads."""

import subprocess
import sys

import pytest

import trueattn
from trueattn import __main__ as command
from trueattn import _native
from trueattn._selftest.attention import DECODING, TRAINING
from trueattn._selftest.devices import Cpu
from trueattn._selftest.layers import LAYERS


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_command_reports_the_back_ends_and_checks_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lines = run_python("-m", "trueattn").splitlines()
    assert lines[0] == f"trueattn {trueattn.__version__}"
    assert _native.cpu_instruction_sets()[0] in lines[1]
    assert lines[2:4] == [f"cpu: {_native.cpu_instruction_sets()[0]}", "  check passed"]
    assert lines[4].startswith("cuda: unavailable: ")


def test_calls_are_counted_by_family():
    before = trueattn.call_counts()
    with Cpu() as cpu:
        TRAINING["bias"]("float32", cpu)
        LAYERS["gelu"]("float32", cpu)
        DECODING("float32", cpu)
    assert trueattn.call_counts() - before == {"cpu/attention": 3, "cpu/layers": 2}


def test_the_command_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(command, "run_checks", lambda *_: [])
    monkeypatch.setattr(_native, "attention_forward", lambda *_: None)
    assert command.main() == 1
    assert "check FAILED: got nan" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("trueattn.__main__", ["torch", "jax", "numpy"]),
        ("trueattn.torch", ["jax", "torch._dynamo", "torch.distributed.tensor"]),
    ],
)
def test_an_import_loads_no_more_than_it_needs_and_one_openmp(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules, open('/proc/self/maps').read())"
    words = set(run_python("-c", script).split())
    assert not words.intersection(unwanted)
    assert len([word for word in words if "/libgomp" in word]) == 1
