"""Imports every module of the client but the two for frameworks, and prints all that this loaded."""

import importlib
import pkgutil
import sys

import tpu_discovery

for module in pkgutil.walk_packages(tpu_discovery.__path__, "tpu_discovery."):
    if module.name not in ("tpu_discovery.jax", "tpu_discovery.tensorflow", "tpu_discovery.__main__"):
        importlib.import_module(module.name)
print(*sys.modules)
