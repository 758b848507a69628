"""Keeps a local copy of one kind of object up to date, by list and watch, on its own thread."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from msgspec import MsgspecError

from tpu_discovery._rules.backoff import backoff

from ...fleet.scope import Failure
from .. import SourceError
from .cluster import ClusterApi, NotInstalled, VersionExpired, WatchEvent, malformed
from .objects import Record, Resource

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class WatchTiming:
    """All values are in seconds."""

    watch: int = 4
    """The server is asked to end each watch after this long, since an idle watch looks like a dead one.

    This bounds a listing's age, and so how late a job that has just started learns of a loss. The server
    sends a bookmark two seconds before the end. Without one, an idle watch's resourceVersion would expire.
    """
    read_timeout: float = 20
    """A connection that receives nothing for this long is treated as dead."""
    min_backoff: float = 0.25
    max_backoff: float = 15


class Informer(Generic[Record]):
    def __init__(
        self,
        cluster: ClusterApi,
        resource: Resource[Record],
        namespace: str | None,
        timing: WatchTiming,
        update: Callable[[Record, Record | None], Record | None] = lambda _, after: after,
    ) -> None:
        """`update` is called when a known object changes or is deleted, and returns the record to keep."""
        self._update = update
        self.plural = resource.plural
        self.failure: Failure | None = None
        self.synced_at = -math.inf
        """When the copy was last known to be up to date, on the monotonic clock."""
        self.attempted = threading.Event()
        """Set once the first listing has succeeded or failed."""
        self._cluster, self._resource, self._namespace, self._timing = cluster, resource, namespace, timing
        self._lock = threading.Lock()
        self._by_uid: dict[str, Record] = {}
        self._records: tuple[Record, ...] | None = None
        self._version: str | None = None
        self._listeners: list[Callable[[], None]] = []
        self._stopping = threading.Event()

    def subscribe(self, changed: Callable[[], None]) -> None:
        """Call `changed` when the records, `failure` or `synced_at` change. Starts the thread if need be."""
        self._listeners.append(changed)
        if len(self._listeners) == 1:
            threading.Thread(target=self._run, name=f"watch {self.plural}", daemon=True).start()

    def close(self) -> None:
        """Stop making requests. A watch in progress runs until its timeout."""
        self._stopping.set()

    def records(self) -> tuple[Record, ...]:
        """Return the same tuple object until a record changes."""
        with self._lock:
            if self._records is None:
                self._records = tuple(self._by_uid.values())
            return self._records

    def _run(self) -> None:
        failures = 0
        while not self._stopping.is_set():
            began, resuming = time.monotonic(), self._version is not None
            if self._attempt():
                # Only a watch resets the backoff, since a role may allow listing but deny watching.
                failures = 0 if resuming else failures
                if resuming:  # a server that ends every watch at once must not be flooded
                    self._stopping.wait(began + self._timing.min_backoff - time.monotonic())
            else:
                pause = backoff(failures, self._timing.min_backoff, self._timing.max_backoff)
                failures += 1
                self._stopping.wait(pause * random.uniform(0.5, 1))

    def _attempt(self) -> bool:
        try:
            self._advance()
        except VersionExpired:
            self._version = None
        except SourceError as error:
            self._fail(error.failure)
        except MsgspecError as error:
            self._fail(malformed(self._resource, error).failure)
        except Exception as error:
            _log.exception("Unexpected error while watching %s", self.plural)
            self._fail(Failure(f"Unexpected {type(error).__name__}. The service's log has the details."))
        else:
            return True
        return False

    def _advance(self) -> None:
        try:
            if self._version is None:
                self._list()
            else:
                self._watch(self._version)
        except NotInstalled:
            self._replace({}, None, time.monotonic())
            self._stopping.wait(self._timing.watch)

    def _list(self) -> None:
        began, version = time.monotonic(), None
        by_uid: dict[str, Record] = {}
        for version, objects in self._cluster.pages(self._resource, self._namespace):  # noqa: B007
            parsed = ((uid, self._resource.parse(raw)) for uid, raw in objects.items())
            by_uid.update((uid, record) for uid, record in parsed if record is not None)
        self._replace(by_uid, version, began)

    def _replace(self, by_uid: dict[str, Record], version: str | None, as_of: float) -> None:
        with self._lock:
            for uid, before in self._by_uid.items():
                if (after := self._update(before, by_uid.get(uid))) is not None:
                    by_uid[uid] = after
            if by_uid != self._by_uid:
                self._by_uid, self._records = by_uid, None
        self._version, self.synced_at = version, as_of
        # Only a successful watch clears a failure, unless the resource is not installed.
        if version is None:
            self.failure = None
        self.attempted.set()
        self._notify()

    def _watch(self, version: str) -> None:
        # After a failure or a slow listing, a short watch confirms sooner that the copy has caught up.
        behind = self.failure or time.monotonic() - self.synced_at > self._timing.watch / 2
        seconds = 1 if behind else self._timing.watch
        for change in self._cluster.changes(self._resource, self._namespace, version, seconds):
            changed = change.type != "BOOKMARK" and self._apply(change)
            self._version, self.synced_at = change.version, time.monotonic()
            if changed:
                self._notify()
        self.synced_at, self.failure = time.monotonic(), None
        self._notify()

    def _apply(self, change: WatchEvent) -> bool:
        record = None if change.type == "DELETED" else self._resource.parse(change.object)
        with self._lock:
            if (before := self._by_uid.get(change.uid)) is not None:
                record = self._update(before, record)
            if record == before:
                return False
            if record is None:
                del self._by_uid[change.uid]
            else:
                self._by_uid[change.uid] = record
            self._records = None
        return True

    def _fail(self, failure: Failure) -> None:
        # Resume after one failure. After more, list again: the server may have been restored from a backup.
        if self.failure:
            self._version = None
        changed, self.failure = failure != self.failure, failure
        self.attempted.set()
        if changed:
            self._notify()

    def _notify(self) -> None:
        for listener in self._listeners:
            listener()
