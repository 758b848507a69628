"""Which of the service, the environment and the name itself answers a call."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ._environment import NAME, Environment, Nameless, Unusable
from ._errors import Ambiguous, DiscoveryError, Gone, InvalidRequest, NotFound, Unavailable
from ._options import Options
from ._results import Resolution
from ._subjects import await_located, nameless, unlocated, with_defaults
from ._targets import Target, is_literal, name_text, narrow, parse_target, resolve_literal

if TYPE_CHECKING:
    from ._service import Service


class Listener:
    """Hears how a resolution goes. The library logs the warnings; the command line shows more."""

    def chose(self, reason: str) -> None:
        """Called when no name was given, with what takes its place."""

    def waiting(self, error: DiscoveryError) -> None:
        """Called after each attempt that a wait outlasts."""

    def warn(self, message: str) -> None:
        import logging  # slow to import, and needed only in an outage

        logging.getLogger("tpu_discovery").warning("%s", message)


class Resolver:
    def __init__(self, service: Service, fallback: bool, listener: Listener) -> None:
        self._service = service
        self._fallback = fallback
        self._listener = listener

    def resolve(self, name: str | Sequence[str] | None, options: Options, wait: float) -> Resolution:
        text = name_text(name)
        if text is None:
            return self._resolve_own(options, wait)
        if is_literal(text):
            return _literal(text, options)
        target = parse_target(text)
        return self._ask(target, narrow(options, target), wait)

    def _resolve_own(self, options: Options, wait: float) -> Resolution:
        try:
            own = Environment(os.environ).own_tpu(options)
        except Nameless as why:
            return self._resolve_located(options, wait, str(why))
        except Unusable as why:
            raise nameless(str(why)) from None
        variable, target = own
        if isinstance(target, Resolution):
            self._listener.chose(f"No name was given, so {variable} is the answer. The service is not asked.")
            return target
        self._listener.chose(f"No name was given, so {variable} names the TPU: {target.name!r}.")
        # KubeRay and LeaderWorkerSet put names of their own in TPU_NAME.
        return self._ask(target, with_defaults(options, target), wait, may_be_unknown=variable == NAME)

    def _resolve_located(self, options: Options, wait: float, why: str) -> Resolution:
        self._listener.chose(f"No name was given, and {why}. So this machine's addresses are looked up.")
        deadline = time.monotonic() + wait
        try:
            target, options = await_located(self._service, options, deadline, self._listener.waiting)
        except (Ambiguous, NotFound, Unavailable) as error:
            raise unlocated(why, error) from None
        return self._ask(target, options, max(0, deadline - time.monotonic()))

    def _own_hosts(self, target: Target, options: Options) -> Resolution | None:
        try:
            variable, found = Environment(os.environ).stand_in(target, options, hosts_only=True)
        except Unusable:
            return None
        self._listener.warn(f"Using {variable} for {target.name!r}, a {NAME} that the service does not know.")
        return found

    def _ask(
        self, target: Target, options: Options, wait: float, *, may_be_unknown: bool = False
    ) -> Resolution:
        """The environment gets one chance, after the first attempt: it never overrules what the API said."""
        outcomes = self._attempts(target, options, wait)
        outcome = next(outcomes)
        if self._fallback and isinstance(outcome, Unavailable):
            outcome = self._fall_back(target, options, outcome)
        elif self._fallback and may_be_unknown and isinstance(outcome, NotFound):
            outcome = self._own_hosts(target, options) or outcome
        while not isinstance(outcome, Resolution):
            if isinstance(outcome, Gone) or not wait:
                raise outcome
            self._listener.waiting(outcome)
            if (later := next(outcomes, None)) is None:
                raise outcome
            outcome = later
        return outcome

    def _attempts(
        self, target: Target, options: Options, wait: float
    ) -> Iterator[Resolution | DiscoveryError]:
        if wait:
            from ._polling import attempts

            return attempts(self._service.poll(target, options), wait)
        try:
            return iter([self._service.resolve(target, options)])
        except (NotFound, Unavailable) as error:
            return iter([error])

    def _fall_back(self, target: Target, options: Options, failure: Unavailable) -> Resolution | Unavailable:
        try:
            variable, found = Environment(os.environ).stand_in(target, options, hosts_only=False)
        except Unusable as why:
            detail = f"{failure} The environment cannot stand in: {why}."
            return Unavailable(detail, code=failure.code, problem=failure.problem)
        self._listener.warn(f"Using {variable} for {target.name!r}. {failure}")
        return found


def _literal(text: str, options: Options) -> Resolution:
    if options.generation is not None:
        raise InvalidRequest("An address has no generation to check. Give a TPU's name, or no generation.")
    try:
        return resolve_literal(text, options.port, "literal")
    except ValueError as error:
        raise InvalidRequest(f"The grpc:// list is unusable ({error}). Write grpc://HOST:PORT,...") from None
