"""The package as a whole: its command, and what an import loads."""

import subprocess
import sys

import pytest

import trueattn
from trueattn import __main__ as command
from trueattn import _native


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_command_reports_and_checks_each_back_end(device):
    lines = run_python("-m", "trueattn").splitlines()
    assert lines[0] == f"trueattn {trueattn.__version__}"
    assert _native.cpu_instruction_sets()[0] in lines[1]
    assert any(line.startswith("cuda") for line in lines)
    heading = next(at for at, line in enumerate(lines) if line.startswith(device))
    assert lines[heading + 1] == "  check passed"


def test_the_command_fails_on_a_wrong_result(monkeypatch, capsys):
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
