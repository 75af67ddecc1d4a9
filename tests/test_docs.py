"""The manual's examples run."""

import re

import numpy as np
import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run(page):
    names = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)
    return names


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_pass_their_own_assertions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in "".join(examples(page))
    run(page)


def test_the_readmes_loop_serves_a_prefill_larger_than_the_pool():
    readme = run(ROOT / "README.md")
    weights, pool, rng = readme["weights"], readme["pool"], np.random.default_rng(1)
    for layer in range(pool.num_layers):
        x = rng.standard_normal((200, weights.shape[-1]), np.float32)
        routing = rng.random((200, pool.num_experts)).argsort()[:, :4]
        assert len(np.unique(routing)) > pool.slots
        expected = (x[:, None, None] @ weights[layer, routing]).sum(axis=(1, 2))
        assert np.array_equal(readme["moe"](layer, x, routing, prefill=True), expected)
    assert pool.stats().prefill.evictions > 0
