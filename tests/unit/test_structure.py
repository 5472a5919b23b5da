"""Rules of the source's shape, and proof that each check can fail."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PARTICULAR_ROLES = {"CONTROL_PLANE", "GATEWAY", "NODE", "ROLES"}


def is_a_role(node):
    """Or its name."""
    match node:
        case ast.Attribute(attr="role") | ast.Name("role") | ast.Attribute(attr="_role"):
            return True
        case ast.Attribute(value, "name") | ast.Call(ast.Name("str"), [value]):
            return is_a_role(value)
    return False


def comparisons_of_roles(source):
    """The lines that ask which role it is, and not what it does."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(left, _, others) if any(map(is_a_role, [left, *others])):
                yield node.lineno
            case ast.Match(subject) | ast.Subscript(slice=subject) if is_a_role(subject):
                yield node.lineno
            case ast.ImportFrom(module, names) if "config" in (module or ""):
                if PARTICULAR_ROLES & {alias.name for alias in names}:
                    yield node.lineno


def test_a_role_is_asked_what_it_does_and_only_the_flags_know_particular_ones():
    package = ROOT / "kubeletdnat"
    comparing = {
        str(path.relative_to(package)): len(lines)
        for path in package.rglob("*.py")
        if (lines := list(comparisons_of_roles(path.read_text())))
    }
    assert comparing == {"config/__init__.py": 1}  # the import for --role


@pytest.mark.parametrize(
    "source",
    [
        "config.role == other",
        "other is not self._role",
        "str(config.role) == 'node'",
        "role.name in ('node', 'gateway')",
        "STEPS[config.role]",
        "match config.role:\n case _: pass",
        "from kubeletdnat.config.role import NODE",
        "from kubeletdnat.config import Config, ROLES",
    ],
)
def test_each_way_to_compare_is_noticed(source):
    assert list(comparisons_of_roles(source))


@pytest.mark.parametrize("source", ["if config.role.dials: pass", "role = config.role", "f'{role}'"])
def test_a_capability_may_be_asked_for_anywhere(source):
    assert not list(comparisons_of_roles(source))


@pytest.mark.parametrize(
    ("module", "source", "complaint"),
    [
        ("kubeletdnat/sync/cycle.py", "import kubeletdnat.controller.inbox", "sync is not allowed to import"),
        ("kubeletdnat/doctor/aside.py", "import kubeletdnat.controller.inbox", "doctor is not allowed"),
        ("kubeletdnat/stray/__init__.py", "", "- kubeletdnat.stray"),
        ("chains/cycle.py", "import kubeletdnat.errors", "chains is not allowed to import"),
    ],
    ids=["a cycle", "between siblings", "a package in no layer", "from chains"],
)
def test_import_linter_refuses(tmp_path, module, source, complaint):
    for package in ("chains", "kubeletdnat"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / module).parent.mkdir(exist_ok=True)
    (tmp_path / module).write_text(source)
    command = Path(sys.executable).with_name("lint-imports"), "--config", ROOT / "pyproject.toml"
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, complaint in result.stdout) == (1, True), result.stdout


def test_the_layers_have_no_exceptions():
    assert "ignore_imports" not in (ROOT / "pyproject.toml").read_text()
