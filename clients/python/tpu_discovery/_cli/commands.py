"""The built-in commands. Each is added the way that other packages add theirs."""

from __future__ import annotations

from importlib import import_module

from .flags import Subparsers

# Each command's module, which has its `add_NAME`. Only that of the command to run is imported.
BUILT_IN = {
    "list": "listing",
    "describe": "listing",
    "master": "addresses",
    "endpoints": "addresses",
    "hosts": "addresses",
    "cluster-spec": "addresses",
    "wait": "addresses",
    "watch": "watching",
    "whoami": "launching",
    "env": "launching",
    "exec": "launching",
    "node-pools": "node_pools",
    "targets": "targets",
    "doctor": "doctor",
    "completion": "completion",
}


def add(subparsers: Subparsers, command: str) -> None:
    module = import_module(f".{BUILT_IN[command]}", __package__)
    getattr(module, f"add_{command.replace('-', '_')}")(subparsers)
