"""The manual's examples run."""

import re
import shlex

import numpy as np
import pytest

import moeplace
from moeplace.cli import build_parser
from support import ROOT, examples, run_examples

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The tests of each engine run the examples of these.
NEED_ENGINES = ("running", "llama", "mlx")
RUNNABLE = [page for page in PAGES if examples(page) and page.stem not in NEED_ENGINES]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_examples_pass_their_own_assertions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in "".join(examples(page))
    run_examples(page)


def test_the_readmes_loop_serves_a_prefill_larger_than_the_pool():
    readme = run_examples(ROOT / "README.md")
    weights, pool, rng = readme["weights"], readme["pool"], np.random.default_rng(1)
    for layer in range(pool.num_layers):
        x = rng.standard_normal((200, weights.shape[-1]), np.float32)
        routing = rng.random((200, pool.num_experts)).argsort()[:, :4]
        assert len(np.unique(routing)) > pool.slots
        expected = (x[:, None, None] @ weights[layer, routing]).sum(axis=(1, 2))
        assert np.array_equal(readme["moe"](layer, x, routing, prefill=True), expected)
    assert pool.stats().prefill.evictions > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub("[`:,.']", "", h).lower().replace(" ", "-") for h in headings]
    for block in re.findall(r"(?ms)^```sh\n(.*?)^```", text):
        for line in re.findall(r"(?m)^moeplace (.*)", block):
            assert build_parser().parse_args(shlex.split(line, comments=True)).command


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"(?m)^::: moeplace\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"))
    assert sorted([*listed, "__version__"]) == sorted(moeplace.__all__)
