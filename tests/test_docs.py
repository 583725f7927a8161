"""Runs the examples in the README, the manual and the docstrings."""

import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import nnreshape
from nnreshape import layers
from nnreshape.dynamic_shapes import cost_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FLAGS = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.filterwarnings("ignore:batch_jit.compute_loss.:nnreshape.RecompileWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_from_top_to_bottom_and_its_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cost_model, "ACCELERATOR", cost_model.CPU)  # the output shown is a CPU's
    text, names = page.read_text(), {"__name__": "example"}
    for kind, code in re.findall(r"^```(python|pycon)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if kind == "python":
            # In a file, so that a message can quote its source line.
            (script := tmp_path / f"example_{len(code)}.py").write_text(code)
            exec(compile(code, script, "exec"), names)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            assert not doctest.DocTestRunner(optionflags=FLAGS).run(test, clear_globs=False).failed
            names = test.globs
    for path, anchor in re.findall(
        r"\]\(([^)#:]*)(?:#([^)]+))?\)", re.sub("```.*?```", "", text, flags=re.DOTALL)
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), (path, anchor)


def test_docstring_examples():
    names = {"jax": jax, "jnp": jnp} | {name: getattr(layers, name) for name in layers.__all__}
    found = pkgutil.walk_packages(nnreshape.__path__, "nnreshape.")
    modules = {
        module.name
        for module in [*found, *pkgutil.iter_modules(layers.__path__, "nnreshape.layers.")]
    } | {"nnreshape.layers"}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=names) for name in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20


def test_api_page_names_everything_public():
    text = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/errors.md").read_text()
    assert [name for name in nnreshape.__all__ + layers.__all__ if f"`{name}" not in text] == []


def list_public_callables():
    named = [getattr(module, name) for module in (nnreshape, layers) for name in module.__all__]
    for kind in (nnreshape.View, nnreshape.StridedLayout, layers.Layer):
        named += [getattr(kind, name) for name in vars(kind) if not name.startswith("_")]
    unbuilt = (nnreshape.View, layers.Layer)  # users get these, and do not construct them
    is_error = [isinstance(item, type) and issubclass(item, Exception) for item in named]
    pairs = zip(named, is_error, strict=True)
    return [item for item, error in pairs if callable(item) and not error and item not in unbuilt]


@pytest.mark.parametrize("item", list_public_callables(), ids=lambda item: item.__qualname__)
def test_help_explains_every_argument_and_what_is_raised(item):
    function = item.__init__ if isinstance(item, type) else item
    names = set(inspect.signature(function).parameters) - {"self"}
    assert names <= set(re.findall(r"^ +\**(\w+): ", item.__doc__, re.MULTILINE))
    assert "Raises:" in item.__doc__ or not names


@pytest.mark.parametrize("script", ["draw_layers.py", "draw_tiles.py"])
def test_picture_is_drawn_by_the_library(script, tmp_path):
    runpy.run_path(ROOT / "docs" / script)["draw"](tmp_path / "layers.png")
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")


def test_changelog_has_this_version():
    assert f"\n## {nnreshape.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
