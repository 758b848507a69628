"""Carries out a creation or a deletion, and on every way out says what it leaves."""

import json
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from tpu_discovery import DiscoveryError
from tpu_discovery._rules import terminal
from tpu_discovery._rules.signals import Interrupted
from tpu_discovery_service.sources.google.connection import TpuApi

from .create import Creation, CreationPlan
from .delete import Deletion, DeletionPlan
from .errors import ApiError
from .resources import Api, Attempt, Ref, Resource, Spec
from .tpu_api import CloudTpuApi, create_request, delete_request
from .waiting import Waiter

T_co = TypeVar("T_co", covariant=True)


class Work(Protocol[T_co]):
    def run(self) -> T_co: ...

    def report(self) -> list[str]: ...


def create(plan: CreationPlan, spec: Spec, timeout: float) -> Resource:
    """Return the TPU once it is ready. A signal raises Interrupted."""
    return _run(lambda api, waiter: Creation(api, waiter, plan), plan.refs[0], timeout, spec)


def delete(plan: DeletionPlan, timeout: float) -> dict[str, list[Resource]]:
    """Return what each name stood for, once all of that is gone. A signal raises Interrupted."""
    return _run(lambda api, waiter: Deletion(api, waiter, plan), plan.places[0], timeout)


def preview_create(plan: CreationPlan, spec: Spec) -> dict[str, Any]:
    """Return what `create` would send, as JSON."""
    command_id = str(uuid.uuid4())
    requests = [create_request(spec, ref, Attempt(str(uuid.uuid4()), command_id)) for ref in plan.refs]
    return _preview(plan.refs[0], requests)


def preview_delete(plan: DeletionPlan) -> dict[str, Any]:
    """Return what `delete` would send, as JSON."""
    refs = (replace(place, name=name) for name in plan.names for place in plan.places)
    return _preview(plan.places[0], [delete_request(ref, force=True) for ref in refs])


def _preview(place: Ref, requests: Sequence[Any]) -> dict[str, Any]:
    kind = type(requests[0])
    shown = [json.loads(kind.to_json(each, always_print_fields_with_no_presence=False)) for each in requests]
    return {
        "endpoint": str(place.endpoint),
        "method": kind.__name__.removesuffix("Request"),
        "requests": shown,
    }


def _run(
    begin: Callable[[Api, Waiter], Work[T_co]], place: Ref, timeout: float, spec: Spec | None = None
) -> T_co:
    """Do the work. However that ends, its report is the last line on standard error."""
    waiter = Waiter(timeout, terminal.Progress())
    with closing(TpuApi(place.endpoint)) as connection, waiter.interruptible():
        work = begin(CloudTpuApi(connection, waiter.call_timeout, spec), waiter)
        try:
            try:
                with waiter.progress:
                    result = work.run()
            finally:
                waiter.wind_down(0)
        except (ApiError, DiscoveryError) as caught:
            error = caught.explain() if isinstance(caught, ApiError) else caught
            raise type(error)(" ".join((str(error), *work.report())), code=error.code) from caught
        except BaseException as caught:
            cause = str(caught) if isinstance(caught, Interrupted) else "Failed."
            terminal.tell(" ".join((cause, *work.report())))
            raise
        terminal.tell(" ".join(work.report()))
    return result
