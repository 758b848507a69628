"""Turns a series of answers, perhaps from replicas that disagree, into a TPU's changes in order."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from .._errors import Ambiguous, DiscoveryError, Gone, NotFound, NotReady, Unavailable
from .._http.cancelling import raise_if_set
from .._http.options import Keywords, Options, check_options
from .._http.polling import STALE, PollResult
from .._http.routes import Service
from .._resolve.resolver import Outcome, require_name
from .._results import Change, Resolution
from .._rules.names import TpuRef
from .baseline import Baseline, has_finished, possible_loss


def watch(
    service: Service,
    name: str | Sequence[str] | None,
    options: Options,
    since: Resolution | str | None,
    warn: Callable[[str], None],
) -> Iterator[Change]:
    """Return an endless iterator of changes. `since` is an answer or generation that the caller relies on."""
    ref, options = require_name(name, options, "cannot be watched")
    if not isinstance(since, Resolution):
        since = check_options(Keywords(generation=since)).generation
    return _ChangeStream(service, ref, options, since, warn).changes()


class _ChangeStream:
    def __init__(
        self,
        service: Service,
        ref: TpuRef,
        options: Options,
        since: Resolution | str | None,
        warn: Callable[[str], None],
    ) -> None:
        known = since if isinstance(since, Resolution) and since.generation else None
        generation = since.generation if isinstance(since, Resolution) else since
        self._service = service
        self._options = options
        self._poll = service.poll(ref, options)
        self._ref = ref
        self._name = ref.name
        self._warn = warn
        # These three describe the TPU that was last ready, until its loss is reported.
        self._generation = generation
        self._ready = known
        self._baseline = Baseline(service, known, options) if known else None
        self._existed = generation is not None
        self._reported: object = None  # the `_change_key` of the last answer that was reported
        # A different answer counts only if its listing is newer than this, on our monotonic clock.
        self._not_before = time.monotonic() - ((known and known.age) or 0) if generation else -math.inf
        self._in_outage = False
        self._loss_reported = False
        self._only_stale = False

    def changes(self) -> Iterator[Change]:
        while True:
            result = self._next_answer()
            if self._poll.only_stale and not self._only_stale:
                self._warn(f"A change to {self._name!r} would go unseen for now. {STALE}")
            self._only_stale = self._poll.only_stale
            if isinstance(result.outcome, Unavailable):
                yield from self._on_outage(result.outcome)
            elif self._holds_at_any_age(result.outcome) or result.earliest >= self._not_before:
                yield from self._on_answer(result)
            else:
                self._poll.retry_elsewhere(briefly=result.latest > self._not_before - 1)

    def _next_answer(self) -> PollResult[Resolution]:
        """Poll. A name that is requested in several zones is not ready, unless its watched TPU still is."""
        result = self._poll.next()
        if not isinstance(error := result.outcome, Ambiguous):
            return result
        if self._generation is None:
            return replace(result, outcome=NotReady(str(error), problem=error.problem))
        if self._baseline and self._baseline.query:
            _, own = self._baseline.query
            place = self._options._replace(project=own.project, zone=own.zone, namespace=own.namespace)
            result = self._service.poll(self._ref, place).next()
        if isinstance(result.outcome, Ambiguous):
            raise result.outcome
        return result

    def _on_outage(self, error: Unavailable) -> Iterator[Change]:
        if error.problem and (lost := self._lost_slice()):
            yield from self._on_answer(lost)
            self._in_outage = True  # the group itself is still unavailable, which needs no report
        # A working service may cut or reject a long poll, so only the next request can show an outage.
        elif not self._poll.held and not self._in_outage:
            self._in_outage = True
            yield Change(error)

    def _lost_slice(self) -> PollResult[Resolution] | None:
        """Look for a loss among a group's slices, which resolve even while its queued resource does not."""
        if not (self._baseline and self._ready and len(self._ready.slices) > 1):
            return None
        self._baseline.ask_by_slices()
        if self._baseline.query is None:
            return None
        with contextlib.suppress(DiscoveryError):
            result = self._service.poll(*self._baseline.query).next()
            if result.earliest >= self._not_before and (
                error := possible_loss(result.outcome, self._baseline)
            ):
                return result if self._baseline.is_loss(error, self._not_before) else None
        return None

    def _holds_at_any_age(self, outcome: Outcome) -> bool:
        """Return whether the outcome cannot be a step back in time, however old its listing."""
        if isinstance(outcome, Gone) and self._generation and _generation_of(outcome) == self._generation:
            return True
        if self._reported is None:
            return isinstance(outcome, Resolution) and outcome.generation == self._generation
        return _change_key(outcome) == self._reported and not self._has_new_generation(outcome)

    def _has_new_generation(self, outcome: Outcome) -> bool:
        return self._generation is not None and _generation_of(outcome) not in (None, self._generation)

    def _on_answer(self, result: PollResult[Resolution]) -> Iterator[Change]:
        outcome, not_before = result.outcome, self._not_before
        key = _change_key(outcome)
        status_changed = key != self._reported or self._in_outage
        if key != self._reported or self._has_new_generation(outcome):
            self._reported, self._not_before = key, max(not_before, result.latest)
        elif not self._in_outage:
            return
        self._in_outage = False
        yield from self._report(outcome, not_before, status_changed=status_changed)

    def _report(self, outcome: Outcome, not_before: float, *, status_changed: bool) -> Iterator[Change]:
        if isinstance(outcome, Gone) or (isinstance(outcome, NotFound) and self._existed):
            lost = not (self._loss_reported or has_finished(outcome)) and self._is_loss(outcome, not_before)
            yield Change(outcome, lost=lost)
            self._existed = self._loss_reported = True
            self._generation = self._ready = self._baseline = None
            return
        if self._has_new_generation(outcome):
            replaced = self._replaced(_generation_of(outcome))
            moved = (
                isinstance(outcome, Resolution) and self._ready and {*outcome.hosts} != {*self._ready.hosts}
            )
            if moved or self._is_loss(replaced, not_before):
                yield Change(replaced, lost=True)
                raise_if_set(self._service.cancel)  # the next change needs no request
                self._generation = self._ready = self._baseline = None
            else:
                self._generation = str(_generation_of(outcome))
                if not status_changed:
                    return
        if isinstance(outcome, Resolution):
            self._generation, self._ready = outcome.generation, outcome
            self._baseline = self._baseline or Baseline(self._service, outcome, self._options)
            self._baseline.record()
        self._existed, self._loss_reported = not isinstance(outcome, NotFound), False
        yield Change(outcome)

    def _is_loss(self, error: DiscoveryError, not_before: float) -> bool:
        """Unlike in LossWatcher, doubt counts as a loss: the change is reported now, and only once."""
        with contextlib.suppress(DiscoveryError):
            return self._baseline is None or self._baseline.is_loss(error, not_before)
        return True

    def _replaced(self, generation: object) -> Gone:
        return Gone(
            f"{self._name!r} was recreated or its addresses changed: its generation is {generation}, "
            f"not {self._generation}. Resolve it again.",
            code="replaced",
        )


def _generation_of(outcome: Outcome) -> object:
    return outcome.generation if isinstance(outcome, Resolution) else outcome.problem.get("generation")


def _change_key(outcome: Outcome) -> object:
    """Return what must differ for an answer to be a change. An error's text varies, so it is left out."""
    if isinstance(outcome, Resolution):
        return outcome
    return outcome.code, outcome.problem.get("state"), outcome.problem.get("health")
