"""pyproject.toml, the locks and the imports agree. `make lock` mends the locks."""

import ast
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DECLARED = {
    "requirements.txt": PYPROJECT["project"]["dependencies"],
    "requirements-dev.txt": PYPROJECT["dependency-groups"]["dev"],
    "requirements-py39.txt": PYPROJECT["dependency-groups"]["py39"],
}


def entries(lock):
    lines = (ROOT / lock).read_text().replace("\\\n", " ").splitlines()
    return [line for line in map(str.strip, lines) if line and not line.startswith("#")]


def pins(lock):
    """The version of each package that the lock installs on this Python."""
    parsed = [Requirement(entry.partition("--hash")[0]) for entry in entries(lock)]
    return {
        canonicalize_name(each.name): next(iter(each.specifier)).version
        for each in parsed
        if not each.marker or each.marker.evaluate()
    }


def imported_modules(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def third_party(folder):
    for_type_checkers = {"_typeshed", "typing_extensions"}
    ours = {"tpu_discovery", "tpu_discovery_service", "tpu_discovery_launcher"}
    known = {*sys.stdlib_module_names, *for_type_checkers, *ours}
    return {name for name in imported_modules(ROOT / folder) if name.partition(".")[0] not in known}


@pytest.mark.parametrize("lock", DECLARED)
def test_the_lock_satisfies_pyproject(lock):
    pinned = pins(lock)
    for wanted in map(Requirement, DECLARED[lock]):
        assert pinned.get(canonicalize_name(wanted.name)), f"{lock} lacks {wanted}"
        assert pinned[canonicalize_name(wanted.name)] in wanted.specifier


@pytest.mark.parametrize("lock", DECLARED)
def test_every_entry_is_pinned_and_hashed_and_names_no_index(lock):
    for entry in entries(lock):
        assert re.fullmatch(r"[\w.-]+==\S+ +(;[^-]+)?(--hash=sha256:\w{64} *)+", entry), entry
    assert "://" not in (ROOT / lock).read_text()


def test_the_development_lock_moves_no_runtime_pin():
    runtime = pins("requirements.txt")
    assert runtime.items() <= (runtime | pins("requirements-dev.txt")).items()


def test_every_library_that_the_service_imports_is_declared():
    # By file, since several distributions share the `google` namespace.
    declared = {
        re.sub(r"(/__init__)?\.py$", "", file.as_posix()).replace("/", ".")
        for requirement in DECLARED["requirements.txt"]
        for file in metadata.files(Requirement(requirement).name)
        if file.suffix == ".py"
    }
    imported = third_party("service") | third_party("launcher")
    assert imported
    assert {name for name in imported if not {name, name.rpartition(".")[0]} & declared} == set()


def test_the_client_imports_only_the_standard_library():
    """But for the two modules that are there to be imported with their frameworks."""
    assert third_party("clients/python/tpu_discovery") == {"jax", "tensorflow"}
