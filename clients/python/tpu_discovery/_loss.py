"""Whether a running job has lost its TPU. A false alarm ends the job, so every doubt counts as no loss."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ._addresses import host_of
from ._errors import DiscoveryError, Gone, NotFound, Unavailable
from ._machine import this_machine
from ._options import ALLOWANCES, Options
from ._polling import Outcome
from ._results import Description, Resolution
from ._service import Service
from ._subjects import located, named
from ._targets import Target

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 5.0
_CHECK_STEP = 0.5  # an unchanged answer shows that its listing is new only when it is given again


class _Subject(NamedTuple):
    """A TPU to ask about. Only a listing made after `floor`, on our monotonic clock, can show its loss."""

    target: Target
    options: Options
    floor: float

    def pinned(self, generation: str | None, floor: float) -> _Subject:
        """The service then says `replaced` of a successor, even one that is not ready."""
        return _Subject(self.target, self.options._replace(generation=generation), floor)

    def loss(self, outcome: Outcome) -> DiscoveryError | None:
        if isinstance(outcome, NotFound):
            # A restarted service may have been denied the very scope that has the TPU.
            return outcome if self.options.generation and not outcome.problem.get("unchecked") else None
        return outcome if isinstance(outcome, Gone) else None


class LossWatch:
    """Make it just after resolving `name` to `tpu`. `wait` and `check` may run on a thread each."""

    def __init__(
        self,
        service: Service,
        name: Sequence[str] | None,
        place: Options,
        tpu: Resolution,
        warn: Callable[[str], None],
    ) -> None:
        self._service = service
        self._tpu = tpu
        self._warn = warn
        self._known: Description | None = None
        self._troubles: set[str] = set()
        self._place = place._replace(allow=",".join(ALLOWANCES))
        self._floor = time.monotonic() - (tpu.age or 0)
        self._subject = self._named(name)

    def wait(self) -> DiscoveryError:
        """Return the loss, however long that takes. Nothing is raised."""
        pause = _FIRST_PAUSE
        while True:
            try:
                subject = self._subject
                if loss := self._follow(subject) if subject and subject.options.generation else self._adopt():
                    return loss
            except Exception as error:
                self._trouble(error)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def check(self, seconds: float) -> DiscoveryError | None:
        """For a job that has just failed: the loss in the next listing, if that comes within `seconds`."""
        subject, failed = self._subject, time.monotonic()
        if subject is None:
            return None
        poll = self._service.poll(subject.target, subject.options)
        with contextlib.suppress(DiscoveryError):
            while True:
                seen = poll.next(min(failed + seconds, time.monotonic() + _CHECK_STEP))
                # There is no job left to protect, so the listing need only not be plainly too old.
                if seen.latest >= subject.floor - 1 and (loss := subject.loss(seen.outcome)):
                    return loss if self._is_real(loss, subject) else None
                settled = isinstance(seen.outcome, Unavailable) or seen.earliest >= failed
                if settled or time.monotonic() >= failed + seconds:
                    break
        return None

    def _named(self, name: Sequence[str] | None) -> _Subject | None:
        if self._tpu.name is None:
            return None
        try:
            target, options = named(name, self._place, "cannot be watched")
        except DiscoveryError:  # the name came from /whoami
            target, options = Target((self._tpu.name,)), self._place
        return _Subject(target, options._replace(generation=self._tpu.generation), self._floor)

    def _narrowed(self, subject: _Subject) -> _Subject:
        """Add the TPU's place if it can be had, so that a twin or a denied zone cannot hide a loss."""
        with contextlib.suppress(DiscoveryError):
            described = self._describe(subject)
            if described.get("generation") == subject.options.generation:
                self._known = described
                place = {key: described.get(key) for key in ("project", "zone", "namespace")}
                given = {key: value for key, value in place.items() if isinstance(value, str)}
                return subject._replace(options=subject.options._replace(**given))  # type: ignore[arg-type]
        with contextlib.suppress(DiscoveryError):
            target, options = located(self._service, subject.options)
            if target.names == subject.target.names:
                return subject._replace(options=options)
        return subject

    def _describe(self, subject: _Subject) -> Description:
        given = subject.options
        place = Options(
            zone=given.zone, project=given.project, namespace=given.namespace, source=given.source
        )
        return self._service.describe(subject.target, place)

    def _follow(self, subject: _Subject) -> DiscoveryError | None:
        """None if the TPU has taken another generation and is still the job's."""
        self._subject = subject = self._narrowed(subject)
        poll = self._service.poll(subject.target, subject.options)
        while self._subject is subject:
            seen = poll.next()
            if loss := subject.loss(seen.outcome):
                # A gone TPU of the job's own generation is gone, however old the listing.
                ours = loss.code == "gone" and loss.problem.get("generation") == subject.options.generation
                if not (ours or seen.earliest >= subject.floor):
                    poll.distrust(briefly=seen.latest > subject.floor - 1)
                elif self._is_real(loss, subject):
                    return loss
            elif isinstance(seen.outcome, Unavailable) and not poll.held:
                self._trouble(seen.outcome)
        return None

    def _is_real(self, loss: DiscoveryError, subject: _Subject) -> bool:
        """A generation also changes when a file stands in for the API, or a node lists no address."""
        known = self._known
        if loss.code != "replaced" or known is None:
            return True
        now = self._describe(subject)
        if now.get("source") == known.get("source"):
            same_node = now.get("created") is not None and now.get("created") == known.get("created")
            return not (same_node and now.get("source") == "cloud-tpu" and not any(_addresses(now)))
        if _addresses(now) == _addresses(known):
            self._subject = subject.pinned(now.get("generation"), subject.floor)
            return False
        return now.get("source") != "inventory"

    def _adopt(self) -> DiscoveryError | None:
        """A job that the service did not start has no generation. Learn it from a later listing."""
        if self._subject:
            outcome = self._pin(self._subject)
            if loss := outcome and self._subject.loss(outcome):
                return loss
            if not isinstance(outcome, NotFound):
                return None
        self._pin(_Subject(*located(self._service, self._place), self._floor))
        return None

    def _pin(self, subject: _Subject) -> Outcome | None:
        """Return the service's answer, unless its listing is too old to go by."""
        seen = self._service.poll(subject.target, subject.options).next()
        if isinstance(seen.outcome, Unavailable):
            raise seen.outcome
        if seen.earliest < subject.floor:
            return None
        if isinstance(seen.outcome, Resolution):
            self._check_is_ours(seen.outcome)
            self._subject = subject.pinned(seen.outcome.generation, seen.latest)
            self._warn(
                f"The service knows this job's TPU as {seen.outcome.name!r}. It is watched from now on."
            )
        return seen.outcome

    def _check_is_ours(self, found: Resolution) -> None:
        hosts = [host_of(endpoint) for endpoint in found.endpoints]
        if hosts != [host_of(each) for each in self._tpu.endpoints] and not this_machine().matches(hosts):
            raise NotFound(f"The service's {found.name!r} has other workers than this job.")

    def _trouble(self, error: Exception) -> None:
        """Each kind is told once, since the job's own output shares the stream."""
        kind = type(error).__name__
        if kind not in self._troubles:
            self._troubles.add(kind)
            self._warn(
                f"The job runs on, but a loss of its TPU would go unseen for now. {str(error) or kind}"
            )


def _addresses(described: Description) -> list[object]:
    return [worker.get("address") for worker in described["workers"]]
