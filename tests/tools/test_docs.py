"""Runs each page's Python blocks from top to bottom, and checks its links."""

import pathlib
import re

import pytest

from tf_optim._base import front_ends

ROOT = pathlib.Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BESIDE_CODE = sorted([*ROOT.glob("cc/*/README.md"), *ROOT.glob("tests/*/README.md")])
GUIDES = (
    *("index", "migrating", "addons", "choosing", "fine-tuning", "memory", "ema", "sparsity"),
    *("custom-loops", "distribution", "troubleshooting"),
)
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.stem


@pytest.mark.skipif(not front_ends.has_keras3(), reason="the samples are written for Keras 3")
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_of)
def test_samples_run(page, tmp_path, monkeypatch, mirrored_strategy):
    import keras

    # A second strategy in this process would abort the collective ops of every later test.
    monkeypatch.setattr("tensorflow.distribute.MirroredStrategy", lambda: mirrored_strategy)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    text, namespace = page.read_text(), {"__name__": "__docs__"}
    try:
        for block in BLOCK.finditer(text):
            padding = "\n" * text.count("\n", 0, block.start(1))  # keeps the line numbers
            exec(compile(padding + block[1], str(page), "exec"), namespace)
    finally:
        keras.config.set_dtype_policy("float32")
    assert len(namespace) > 2


@pytest.mark.parametrize("guide", GUIDES)
def test_guides_start_with_a_program(guide):
    opening = (ROOT / "docs" / f"{guide}.md").read_text().partition("\n## ")[0]
    assert BLOCK.search(opening)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES + BESIDE_CODE, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
