"""The hand-written headers, signatures and docs agree with the operand table."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import trueattn.jax
import trueattn.torch
from trueattn._operands import (
    ARGUMENTS,
    INPUTS,
    LAYOUT,
    OUTPUTS,
    REFUSED,
    REQUIRED,
    TRAINED,
    axes_of,
)
from trueattn.torch._registration import Schema, define

ROOT = Path(__file__).parents[2]
TABLE, HEADER = "src/formulas/attention/operands.h", "include/trueattn/attention.h"
FRONT_ENDS = {"torch": (trueattn.torch, torch.tensor), "jax": (trueattn.jax, np.asarray)}
SIZES = {"T": 3, "S": 3, "H": 2, "G": 2, "D": 4, "E": 4}
OTHER_KEYWORDS = {
    "causal",
    "window",
    "scale",
    "softcap",
    "dropout",
    "seed",
    "dropout_origin",
    "row_invariant",
    "score_mod",
    "mask_mod",
}
STARTS = {"q_starts", "kv_starts"}


def check_tables(root):
    command = [sys.executable, ROOT / "scripts/generate-tables", "--check", "--root", root]
    return subprocess.run(command, capture_output=True, text=True).stderr


def test_the_generated_tables_are_fresh():
    assert check_tables(ROOT) == ""


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (TABLE, "kTrained,  kOnce", "kTrained,  kStays", "is stale"),
        (TABLE, "kRefused,  kStays", "kNone,  kStays", "scales breaks a rule"),
        (TABLE, "kNone,     kTravels", "kNone,     kStays", "kv_segment_ids breaks a rule"),
        (TABLE, "kRefused,  kStays", "kTrained,  kStays", "differ in {'d_scales'}"),
        (TABLE, "kRefused,  kStays", "kRefused,  kOnce", "count once"),
        (HEADER, "double dropout;", "double dropout, *x; int y;", "differ in"),
    ],
)
def test_a_row_that_would_fail_silently_is_refused(tmp_path, file, old, new, message):
    generated = ("python/trueattn/_operand_table.py", "julia/src/operands.jl")
    for name in (TABLE, HEADER, "include/trueattn/functions.h", *generated):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / file).write_text((ROOT / file).read_text().replace(old, new))
    assert message in check_tables(tmp_path)


@pytest.mark.parametrize("name", [*INPUTS, *OUTPUTS])
def test_the_header_documents_the_axes(name):
    header = (ROOT / HEADER).read_text()
    # The comment stands behind the field, or else above it.
    above, behind = re.search(
        rf"(/\*(?:(?!/\*).)*?\*/\n)?  const trueattn_tensor\* {name};([^\n]*)", header, re.S
    ).groups()
    assert f"({', '.join('B' + axes_of(name))})".replace("M", "N + 1") in (behind or above or "")


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_the_signatures_and_docs_name_every_argument(front_end):
    function = FRONT_ENDS[front_end][0].attention
    keywords = {INPUTS[name].keyword for name in ARGUMENTS} - STARTS | OTHER_KEYWORDS
    assert inspect.signature(function).parameters.keys() == keywords | {"return_lse"}
    assert inspect.getmodule(function).Options.__annotations__.keys() == keywords - set(REQUIRED)
    manual, julia = (
        (ROOT / x).read_text() for x in ("docs/attention.md", "julia/src/attention.jl")
    )
    for keyword in keywords:
        assert f"{keyword}: " in function.__doc__
        assert f"`{keyword}`" in manual
        assert f"`{keyword}`" in julia


def operand(name):
    dtype = {"index": np.int32, "bool": bool}.get(INPUTS[name].types, np.float32)
    return np.random.default_rng(0).random([1, *map(SIZES.get, axes_of(name))]).astype(dtype)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("name", [name for name in ARGUMENTS if name not in REQUIRED + LAYOUT])
def test_every_argument_reaches_the_validator(front_end, name):
    (module, convert), keyword = FRONT_ENDS[front_end], INPUTS[name].keyword
    q, too_many = convert(operand("q")), convert(np.concatenate([operand(name)] * 5))
    with pytest.raises(ValueError, match=rf"{keyword} has shape \(5"):
        module.attention(q, q, q, **{keyword: too_many})


@pytest.mark.parametrize("name", [name for name in (*TRAINED, *REFUSED) if name in ARGUMENTS])
def test_every_float_argument_has_a_gradient(name):
    arguments = {x: torch.tensor(operand(x)).double() for x in REQUIRED}
    leaf = torch.tensor(operand(name)).double().squeeze(0).requires_grad_()

    def attend(x):
        return trueattn.torch.attention(**arguments | {INPUTS[name].keyword: x})

    assert torch.autograd.gradcheck(attend, leaf[None] if name in REQUIRED else leaf)


class Grown(NamedTuple):
    x: torch.Tensor
    added: torch.Tensor | None
    factor: float


def test_a_parameter_that_an_operator_gains_is_optional():
    def run(call):
        return [call.x * call.factor + (0 if call.added is None else call.added)]

    def map_x(size, dims, call):
        assert dims == [Grown(0, None, None)]
        return run(call)

    schema = Schema([Grown], {"x": "Tensor", "factor": "float"}, {"added": ("Tensor?", None)})
    operator = define("grown", schema, kernel=run, fake=run, vmap=map_x, autograd=None)
    x, as_released = torch.ones(2), lambda x: torch.ops.trueattn.grown(x, 3.0)[0]
    assert as_released(x).tolist() == torch.vmap(as_released)(x).tolist() == [3, 3]
    assert operator(Grown(x, x, 3.0))[0].tolist() == [4, 4]
