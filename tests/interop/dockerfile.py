"""Carries out a Dockerfile without an engine.

A folder stands for the file system, and a new virtual environment for the base image. Absolute paths are
moved under that folder. What this cannot imitate is an error, so that no step goes untested unnoticed.
"""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from tests.interop.machine import environment, new_venv, run


@dataclass
class Stage:
    root: Path
    env: dict
    name: str
    workdir: str = "/"
    settings: dict = field(default_factory=dict)
    """USER, EXPOSE, ENTRYPOINT and CMD, as written."""

    def path(self, name):
        return self.root / os.path.normpath(os.path.join(self.workdir, name)).lstrip("/")

    def rooted(self, text):
        return re.sub(r"(^|[=:])/", lambda match: f"{match[1]}{self.root}/", text)

    def command(self, arguments=None):
        return [*json.loads(self.settings["ENTRYPOINT"]), *(arguments or json.loads(self.settings["CMD"]))]


def build(source, folder):
    """Returns the last stage."""
    context, base = _context(source, folder / "context"), new_venv(folder / "base")
    earlier, stage = {"": context}, None
    for keyword, text in _instructions(source / "Dockerfile"):
        if keyword == "FROM":
            # Every stage is built at one path, as in a container, since scripts record where their Python is.
            if stage:
                earlier[stage.name] = stage.root.rename(folder / f"stage-{len(earlier)}")
            stage = _start(text, folder / "root", base)
        else:
            _apply(stage, keyword, text, earlier)
    return stage


def _instructions(path):
    lines = [line for line in path.read_text().splitlines() if line.strip() and not line.startswith("#")]
    return [line.split(maxsplit=1) for line in "\n".join(lines).replace("\\\n", " ").splitlines()]


def _context(source, context):
    """What .dockerignore lets through: the last line that matches a file, or a folder above it, decides."""
    kept = set(source.rglob("*"))
    for line in (source / ".dockerignore").read_text().splitlines():
        if line and not line.startswith("#"):
            matched = {each for top in source.glob(line.lstrip("!")) for each in (top, *top.rglob("*"))}
            kept = kept | matched if line.startswith("!") else kept - matched
    for path in filter(Path.is_file, kept):
        target = context / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    return context


def _start(text, root, base):
    match = re.fullmatch(r"python:3\.\d+-slim(?: AS (\w+))?", text)
    assert match, f"cannot stand in for the base image {text}"
    root.mkdir()
    return Stage(root, {"PATH": f"{base}:{os.defpath}"}, match[1])


def _apply(stage, keyword, text, earlier):
    words = shlex.split(text)
    if keyword == "WORKDIR":
        stage.workdir = os.path.join(stage.workdir, text)
        stage.path(".").mkdir(parents=True, exist_ok=True)
    elif keyword == "COPY":
        origin = words.pop(0).removeprefix("--from=") if words[0].startswith("--from=") else ""
        _copy([earlier[origin] / word.lstrip("/") for word in words[:-1]], words[-1], stage)
    elif keyword == "RUN":
        assert words[0] in ("python", "pip"), f"this could change the machine that runs the test: {text}"
        run(*map(stage.rooted, words), cwd=stage.path("."), env=environment(**stage.env))
    elif keyword == "ENV":
        pairs = (stage.rooted(word).split("=", 1) for word in words)
        stage.env |= {name: Template(value).substitute(stage.env) for name, value in pairs}
    else:
        assert keyword in ("USER", "EXPOSE", "ENTRYPOINT", "CMD"), f"cannot carry out {keyword}"
        stage.settings[keyword] = text


def _copy(sources, destination, stage):
    assert len(sources) == 1 or destination.endswith("/"), "several sources need a destination ending in /"
    target = stage.path(destination)
    for source in sources:
        if source.is_dir():
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        else:
            (target if destination.endswith("/") else target.parent).mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
