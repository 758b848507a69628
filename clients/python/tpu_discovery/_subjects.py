"""Which TPU a call to the service is about: the one named, this job's own, or this machine's."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ._environment import CONFIG, NAME, Environment, Unusable
from ._errors import DiscoveryError, InvalidRequest, NotFound, Unavailable
from ._options import Options
from ._targets import Target, is_literal, name_text, narrow, parse_target

if TYPE_CHECKING:
    from ._service import Service

_LOCATE_PAUSE = 1.0


def named(name: str | Sequence[str] | None, options: Options, objection: str) -> tuple[Target, Options]:
    """For calls that only the service can answer."""
    text = name_text(name)
    if text is None:
        target = _own_name()
        return target, with_defaults(options, target)
    if is_literal(text):
        raise InvalidRequest(f"{text[:80]!r} is an address, which {objection}. Give a TPU's name.")
    target = parse_target(text)
    return target, narrow(options, target)


def located(service: Service, options: Options) -> tuple[Target, Options]:
    """The TPU that has one of this machine's addresses, according to the service."""
    from ._machine import this_machine

    target = service.whoami(this_machine().addresses, options)
    return target, with_defaults(options, target)


def await_located(
    service: Service, options: Options, deadline: float, waiting: Callable[[DiscoveryError], None]
) -> tuple[Target, Options]:
    """A machine may boot before the service has listed its TPU."""
    while True:
        try:
            return located(service, options)
        except (NotFound, Unavailable) as error:
            left = deadline - time.monotonic()
            if left <= 0:
                raise
            waiting(error)
            time.sleep(min(left, _LOCATE_PAUSE))


def with_defaults(options: Options, target: Target) -> Options:
    """As in TensorFlow, the caller's project and zone outrank those of the environment."""
    return options._replace(project=options.project or target.project, zone=options.zone or target.zone)


def nameless(why: str) -> Unavailable:
    return Unavailable(f"No name was given, and the environment cannot stand in: {why}. Give a TPU's name.")


def unlocated(why: str, error: DiscoveryError) -> DiscoveryError:
    """The error of `/whoami`, for a caller who may not know why it was asked."""
    detail = (
        f"No name was given, and the environment cannot stand in: {why}. "
        f"Nor is this machine's TPU known by its addresses: {error} Or give a TPU's name."
    )
    return type(error)(detail, code=error.code, problem=error.problem)


def _own_name() -> Target:
    try:
        own = Environment(os.environ).own_name()
    except Unusable as why:
        raise nameless(str(why)) from None
    if own is None:
        raise nameless(f"neither {NAME} nor {CONFIG} names a TPU")
    return own[1]
