"""The API reference has every public name, each argument is described, and the examples run."""

import collections
import doctest
import importlib
import inspect
import pathlib
import re

import pytest
import tensorflow as tf

import tf_optim
from tf_optim._base import docstrings, front_ends
from tf_optim._keras import optimizer

ROOT = pathlib.Path(__file__).parents[2]
PAGES = {page.name: page.read_text() for page in sorted((ROOT / "docs/api").glob("*.md"))}
ENTRY = re.compile(r"^::: tf_optim\.(\S+)\n((?:    .*\n)*)", re.MULTILINE)
ENTRIES = [(name, page, body) for page, text in PAGES.items() for name, body in ENTRY.findall(text)]
MEMBERS = {name: re.findall(r"- (\w+)", body) for name, _, body in ENTRIES}
IS_KERAS3 = front_ends.current().__name__ == "tf_optim.keras3"
keras3_only = pytest.mark.skipif(not IS_KERAS3, reason="the reference shows Keras 3's classes")


def public(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def is_ours(value):
    return value.__module__.startswith("tf_optim.")


PUBLIC = dict([*public(tf_optim), *public(importlib.import_module("tf_optim.demo"), "demo.")])
OURS = {name: value for name, value in PUBLIC.items() if is_ours(value)}


def undescribed(value):
    described = re.findall(r"^    \**(\w+):", inspect.getdoc(value), re.MULTILINE)
    function = value.__init__ if inspect.isclass(value) else value
    return inspect.signature(function).parameters.keys() - {"self", *described}


@keras3_only
def test_each_public_name_is_on_one_page():
    assert collections.Counter(name for name, _, _ in ENTRIES) == dict.fromkeys(OURS, 1)
    for name in PUBLIC.keys() - OURS.keys():  # Keras's own, which are only listed
        module, _, own = name.partition(".")
        assert f"`{own}`" in PAGES[f"{module}.md"]


def test_each_page_is_in_the_index_and_the_navigation():
    for page in PAGES:
        assert f"api/{page}" in (ROOT / "mkdocs.yml").read_text()
        assert page == "index.md" or f"]({page})" in PAGES["index.md"]


@keras3_only
def test_the_listed_methods_are_documented():
    assert {n for n in vars(optimizer.Optimizer) if n[0] != "_"} <= set(MEMBERS["Optimizer"])
    for name, members in MEMBERS.items():
        for member in members:
            value = getattr(OURS[name], member)
            assert value.__doc__ != type(value).__doc__, (name, member)
            assert not callable(value) or not undescribed(value), (name, member)


def test_each_argument_is_described(front_end):
    values = OURS | {name: value for name, value in public(front_end) if is_ours(value)}
    assert {
        name: missing for name, value in values.items() if (missing := undescribed(value))
    } == {}


def test_each_class_has_an_example_and_each_optimizer_its_equations_and_paper():
    for name, page, _ in ENTRIES:
        if inspect.isclass(value := OURS.get(name)) and not name.startswith("demo."):
            is_rule = issubclass(value, tf_optim.Optimizer) and "Optimizer" not in name
            text = value.__doc__ + PAGES[page]
            assert name == "Optimizer" or re.search(rf">>> .*\b{value.__name__}\(", text), name
            assert not is_rule or re.search(r"\n\n    \S+ [-+]?= .*References:", text, re.S), name


def test_editors_and_help_show_the_same_summary(front_end):
    """Editors read the adapter's source, where a class may repeat its first line."""
    source = inspect.getsource(front_end)
    for name, summary in re.findall(r'^class (\w+)\(.*\):\n    """(.*)"""', source, re.MULTILINE):
        assert getattr(front_end, name).__doc__.startswith(summary + "\n")


def test_docstrings_merge_by_section():
    own = "One.\n\nArgs:\n    b: Own,\n        in two lines.\n\nExamples:\n    >>> 1\n"
    shared = "Two.\n\nArgs:\n    b: Shared.\n    a: A.\n\nKeyword Args:\n    c: C.\n    d: D.\n"
    assert docstrings.merged(own, None, shared, names="abce") == (
        "One.\n\nTwo.\n\nArgs:\n    a: A.\n    b: Own,\n        in two lines.\n\n"
        "Examples:\n    >>> 1\n\nKeyword Args:\n    c: C.\n"
    )


TEXTS = {name: inspect.getdoc(value) for name, value in OURS.items()} | PAGES


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    set_up = re.search(r"```python\n(.*?)```", PAGES["index.md"], re.DOTALL)[1]
    names = [page, *(name for name, own, _ in ENTRIES if own == page)]
    for name in filter(lambda name: ">>>" in TEXTS.get(name, ""), names):
        if name == "Optimizer" and not IS_KERAS3:  # whose subclasses differ
            continue
        scope, report = {"__name__": "__docs__"}, []
        exec(set_up, scope)
        test = doctest.DocTestParser().get_doctest(TEXTS[name], scope, name, None, 0)
        doctest.DocTestRunner(verbose=False).run(test, out=report.append, clear_globs=False)
        assert not report, "".join(report)
        # Most examples end at `compile`. One eager step shows that they would train.
        if (compiled := getattr(test.globs["model"], "optimizer", None)) is not None:
            variables = test.globs["model"].trainable_variables
            compiled.apply_gradients([(tf.ones(v.shape), v) for v in variables])
