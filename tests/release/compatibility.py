"""What counts as a break: anything of the release that is missing or different. Additions are none."""

import inspect

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def breaks(released, current, path=()):
    """Yield a line for each break. Order in a list does not count, and a released None allows any value."""
    where = " > ".join(path)
    if isinstance(released, dict) and isinstance(current, dict):
        for name, value in released.items():
            if name in current:
                yield from breaks(value, current[name], (*path, name))
            else:
                yield f"{where}: {name} is missing"
    elif isinstance(released, list) and isinstance(current, list):
        for item in released:
            if isinstance(item, dict) and len(current) == 1:
                yield from breaks(item, current[0], path)
            elif item not in current:
                yield f"{where}: {item} is missing"
    elif str(released).startswith("(") and str(current).startswith("("):
        yield from (f"{where}: {line}" for line in _signature_breaks(released, current))
    elif released not in (None, current):
        yield f"{where}: {released} became {current}"


def _signature_breaks(released, current):
    before, after = _parameters(released), _parameters(current)
    for position, (name, old) in enumerate(before.items()):
        new = after.get(name)
        if new is None:
            yield f"{old} is missing"
        elif old.default not in (old.empty, new.default):
            yield f"{old} became {new}"
        elif old.kind in _POSITIONAL and (list(after).index(name) != position or new.kind not in _POSITIONAL):
            yield f"{name} has lost its position"
        elif new.kind is new.POSITIONAL_ONLY and old.kind is not old.POSITIONAL_ONLY:
            yield f"{name} is no longer a keyword"
    for name, new in after.items():
        if name not in before and new.default is new.empty and new.kind not in _VARIADIC:
            yield f"{name} is new, and has no default"


def _parameters(signature):
    """By name. `*args` and `**options` go by their kind, since no caller writes their names."""
    parameters = inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters.values()
    return {each.kind if each.kind in _VARIADIC else each.name: each for each in parameters}
