"""What commit e6c22c1 released still works. tests/released holds its headers and a program."""

import ctypes
import json
import re
import subprocess
from pathlib import Path

import pytest
import torch

from released.export import results_of
from trueattn import _native

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/released"
HEADERS = re.sub(
    r"/\*.*?\*/",
    "",
    "".join(x.read_text() for x in RELEASED.glob("include/*/*.h")),
    flags=re.DOTALL,
)
STRUCTS = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", HEADERS, flags=re.DOTALL))


def evaluate(expressions, include, tmp_path):
    lines = "".join(f'printf("%ld\\n", (long)({expression}));' for expression in expressions)
    source = f"#include <stdio.h>\n#include <trueattn.h>\nint main() {{ {lines} }}"
    program = tmp_path / "program"
    subprocess.run(
        ["cc", "-I", include, "-o", program, "-xc", "-"], input=source.encode(), check=True
    )
    return dict(zip(expressions, map(int, subprocess.check_output(program).split()), strict=True))


def test_fields_and_constants_are_where_they_were(tmp_path):
    expressions = re.findall(r"(TRUEATTN_\w+) =", HEADERS)
    for name, body in STRUCTS.items():
        for field in re.findall(r"(\w+)(?:\[\d\])?;", body):
            expressions += [f"offsetof({name}, {field})", f"sizeof((({name}*)0)->{field})"]
    assert "offsetof(trueattn_attention_inputs, dropout)" in expressions
    then, now = (evaluate(expressions, x / "include", tmp_path) for x in (RELEASED, ROOT))
    assert now == then


def test_first_sizes_are_the_released_ones(tmp_path):
    growing = [name for name, body in STRUCTS.items() if "struct_size" in body]
    sizes = evaluate([f"sizeof({name})" for name in growing], RELEASED / "include", tmp_path)
    listed = re.findall(
        r"const (\w+)\*.*return (\d+)", (ROOT / "src/base/first_sizes.h").read_text()
    )
    assert sizes.items() <= {f"sizeof({name})": int(size) for name, size in listed}.items()


def test_the_library_has_every_function_and_its_soname():
    library = ctypes.CDLL(_native.library_path())
    functions = re.findall(r"(trueattn_\w+)\(", HEADERS)
    assert len(functions) > 20
    assert [name for name in functions if not hasattr(library, name)] == []
    assert Path(_native.library_path()).name == "libtrueattn.so.0"


@pytest.mark.parametrize(
    "line", (RELEASED / "schemas.txt").read_text().splitlines(), ids=lambda line: line.split("(")[0]
)
def test_an_operator_only_gains_parameters_with_defaults(line):
    name, then = re.fullmatch(r"trueattn::(\w+)(.*)\) -> Tensor\[\]", line).groups()
    now = str(getattr(torch.ops.trueattn, name).default._schema)
    added = r"(, \S+ \w+=[^,]+)*"
    assert re.fullmatch(rf"trueattn::{name}{re.escape(then)}{added}\) -> Tensor\[\]", now)


def test_an_exported_program_gives_its_results_and_gradients():
    stored = {"results": ""}
    program = torch.export.load(RELEASED / "program.pt2", extra_files=stored)
    held = {str(node.target) for node in program.graph.nodes if "trueattn" in str(node.target)}
    assert len(held) == 7  # Attention, its dropout words, and the five layers.
    expected = [torch.tensor(x) for x in json.loads(stored["results"])]
    torch.testing.assert_close(results_of(program.module(), program.example_inputs[0]), expected)
