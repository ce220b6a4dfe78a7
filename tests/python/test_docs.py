"""The manual's first example and its recipes run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run(page):
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), names)
    return names


def dense(q, k, v, mask):
    heads_first = (x.transpose(-2, -3) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask).transpose(-2, -3)


def test_the_readme_trains_its_bias():
    assert run("README.md")["bias"].grad.abs().sum() > 0


def test_the_examples_of_the_back_ends_average_their_values():
    assert (run("docs/tpu.md")["out"] == 1).all()
    exported = run("docs/jax.md")
    assert (exported["out"][:, 0] == exported["q"][:, 0]).all()


def test_the_derivatives_reach_the_bias_and_the_scale():
    x = run("docs/derivatives.md")
    assert x["bias"].grad.any() and x["scale"].grad and x["t_out"].any()
    torch.testing.assert_close(x["weights"].sum(-2), x["usage"])


def test_the_recipes_are_their_masks():
    x = run("docs/recipes.md")
    i, j, document = x["tokens"][:, None], x["tokens"], x["document"]
    masks = {
        "prefix_lm": (j <= i) | (j < x["prefix"][..., None, None]),
        "block_causal": j // x["block"] <= i // x["block"],
        "packed": (j <= i) & (document[:, None] == document),
    }
    for name, mask in masks.items():
        torch.testing.assert_close(x[name], dense(x["q"], x["k"], x["v"], mask))
    bias = x["pair_bias"].where(x["is_real"][:, :, None, None], -torch.inf)
    torch.testing.assert_close(x["triangle"], dense(x["pair_q"], x["pair_k"], x["pair_v"], bias))


def test_the_function_recipes_mean_what_they_do_on_whole_grids():
    x = run("docs/functions.md")
    q, k, v, h = x["q"], x["k"], x["v"], torch.arange(4)[:, None, None]
    i, j = torch.arange(64)[:, None], torch.arange(64)
    terms = {
        name: x[name](0, h, i, j)
        for name in ("window_with_sinks", "neighbourhood", "shared_prompt")
    }
    terms |= {name: x[name](0, 0, h, i, j) for name in ("relative", "decay")}
    terms["nearness"] = -(x["points"][:, None] - x["points"]).square().sum(-1)
    for name, term in terms.items():
        options = {"mask_mod" if term.dtype == torch.bool else "score_mod": x[name]}
        torch.testing.assert_close(x["attention"](q, k, v, **options), dense(q, k, v, term))
    assert x["table"].grad.abs().sum() > 0


def test_the_paged_example_decodes_the_bits_of_the_packed_one():
    x = run("docs/sequences.md")
    assert torch.equal(x["decoded"][:, 0], x["packed"][x["starts"][1:] - 1])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
