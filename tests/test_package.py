"""What importing and installing the package does."""

import importlib
import pkgutil
import re
import shutil
import subprocess

import pytest

import tfgrads
from tests.support.process import ROOT, python

SUBMODULES = {
    "callbacks",
    "distribute",
    "estimators",
    "layers",
    "linalg",
    "random",
    "sparse",
    "register",
    "testing",
}

FIRST_USE = """
import sys
import tensorflow as tf
from tensorflow.python.framework import ops

before, modules = dict(ops.gradient_registry._registry), set(sys.modules)
import tfgrads
assert set(sys.modules) - modules == {"tfgrads"}
for name in tfgrads.__all__:
    getattr(tfgrads, name)
assert all(ops.gradient_registry._registry[name] is entry for name, entry in before.items())
assert not tfgrads.is_enabled()

import tfgrads.register
x = tf.Variable(0.0)
with tf.GradientTape() as tape:
    y = tf.sqrt(x * x)
print(float(tape.gradient(y, x)), len(tfgrads.registered_ops()), tfgrads.__file__)
"""


def is_documented(module, name, manual):
    """Whether the manual has the whole name, in full or at the start of code or of a heading."""
    room = module.rpartition(".")[2]
    return bool(re.search(rf"(?m)(\b{module}\.|(`|^#+ )({room}\.)?){name}\b(?!\.\w)", manual))


def test_only_the_documented_names_are_public():
    modules = {module.name for module in pkgutil.iter_modules(tfgrads.__path__)}
    assert {name for name in modules if not name.startswith("_")} == SUBMODULES
    assert {name for name in dir(tfgrads) if name[0] != "_"} - SUBMODULES == set(tfgrads.__all__)
    manual = "".join(page.read_text() for page in (ROOT / "docs" / "api").glob("*.md"))
    public = [importlib.import_module(f"tfgrads.{name}") for name in SUBMODULES - {"register"}]
    for module in (tfgrads, *public):
        for name in module.__all__:
            assert getattr(module, name).__doc__, name
            assert is_documented(module.__name__, name, manual), name


def test_the_version_is_the_released_one():
    assert f'\nversion = "{tfgrads.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
    assert f"\n## {tfgrads.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def test_a_name_inside_another_is_not_documented():
    manual = "## `enabled(on)`\nUnlike `tf.tanh`, `tfgrads.random.gamma` has a beta. `log_ndtr`"
    for name in ("enable", "tanh", "gamma", "beta", "ndtr", "log"):
        assert not is_documented("tfgrads", name, manual)
    assert is_documented("tfgrads", "enabled", manual)
    assert is_documented("tfgrads.random", "gamma", manual)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_works_installed_outside_the_checkout(source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "tfgrads", project / "tfgrads", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, project)
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    if source == "wheel":
        python("-m", "pip", "wheel", *offline[:-1], "--wheel-dir", tmp_path, project)
        [requirement] = tmp_path.glob("*-py3-none-any.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in ("init", "add .", "commit --no-gpg-sign --message=test"):
            subprocess.run([*git, *step.split()], cwd=project, check=True, capture_output=True)
        requirement = f"git+{project.as_uri()}"
    python("-m", "pip", "install", *offline, "--target", site, requirement)

    output = python("-c", FIRST_USE, cwd=site.parent, path=site).stdout
    assert output == f"0.0 {len(tfgrads.registered_ops())} {site / 'tfgrads' / '__init__.py'}\n"
    assert (site / "tfgrads" / "py.typed").exists()
