"""Both packages install outside the checkout, and run there."""

import json
import re
import sys

import pytest

from tests.interop.machine import demo_master, environment, new_venv, run, tool
from tests.running import Service


def build(source, folder):
    """`build` makes the sdist first and the wheel from it, so the wheel proves both."""
    run(sys.executable, "-m", "build", "--outdir", folder, source, cwd=folder)
    assert len(list(folder.glob("*.tar.gz"))) == 1
    return next(folder.glob("*.whl"))


def installed(programs):
    listed = json.loads(run(programs / "pip", "list", "--format=json", cwd=programs))
    return {package["name"].replace("_", "-") for package in listed} - {"pip", "setuptools"}


def site_packages(programs):
    return next(programs.parent.glob("lib/python*/site-packages"))


@pytest.fixture(scope="module")
def client_wheel(repository, tmp_path_factory):
    return build(repository / "clients/python", tmp_path_factory.mktemp("dist"))


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_full_package_installs_and_serves(origin, repository, tmp_path):
    package = build(repository, tmp_path) if origin == "wheel" else f"git+{repository.as_uri()}"
    programs = new_venv(tmp_path / "venv")
    # The lock only chooses versions: what gets installed is what the package declares.
    pins = re.findall(r"^\S+==[^\\]+", (repository / "requirements.txt").read_text(), re.MULTILINE)
    (tmp_path / "pins.txt").write_text("\n".join(pins))
    run(programs / "pip", "install", "--no-compile", "-c", "pins.txt", package, cwd=tmp_path)

    for name in (
        "tpu_discovery/py.typed",
        "tpu_discovery_service/py.typed",
        "tpu_discovery_launcher/py.typed",
    ):
        assert (site_packages(programs) / name).is_file()
    assert (site_packages(programs) / "tpu_discovery_service/api/openapi.yaml").is_file()
    command = programs / "tpu-discovery"
    with Service("--demo", command=(command, "serve"), env=environment(), cwd=tmp_path) as service:
        master, env = demo_master(service), environment(TPU_DISCOVERY_URL=service.url)
        assert run(command, "master", "demo-v4-32", cwd=tmp_path, env=env) == master
        assert "/tpus" in service.get("/openapi.json").json["paths"]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_client_installs_alone_and_resolves(origin, repository, client_wheel, tmp_path):
    package = client_wheel if origin == "wheel" else f"git+{repository.as_uri()}#subdirectory=clients/python"
    programs = new_venv(tmp_path / "venv", tool("python3.9"))
    run(programs / "pip", "install", package, cwd=tmp_path)

    assert installed(programs) == {"tpu-discovery-client"}
    assert (site_packages(programs) / "tpu_discovery/py.typed").is_file()
    assert not (site_packages(programs) / "tpu_discovery_service").exists()
    with Service("--demo") as service:
        master, env = demo_master(service), environment(TPU_DISCOVERY_URL=service.url)
        assert run(programs / "tpu-discovery", "master", "demo-v4-32", cwd=tmp_path, env=env) == master


def test_the_client_passes_its_tests_on_python_3_9(repository, client_wheel, tmp_path):
    programs = new_venv(tmp_path / "venv", tool("python3.9"))
    run(programs / "pip", "install", "--no-deps", "-r", repository / "requirements-py39.txt", cwd=tmp_path)
    run(programs / "pip", "install", client_wheel, cwd=tmp_path)

    assert run(programs / "python", "--version", cwd=tmp_path).startswith("Python 3.9.")
    where = run(programs / "python", "-c", "import tpu_discovery as t; print(t.__file__)", cwd=repository)
    assert where.startswith(str(site_packages(programs)))
    report = run(programs / "pytest", "-q", "--basetemp", tmp_path / "tests", "tests/client", cwd=repository)
    assert re.search(r"\b[1-9]\d* passed", report), report
