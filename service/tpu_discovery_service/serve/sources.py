"""Which sources the settings ask for. One that is off is not imported."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack

from tpu_discovery._errors import InvalidRequest

from ..sources import Source, SourceError
from ..sources.endpoint import DiscoveryUrl, Endpoint
from .settings import Settings

_log = logging.getLogger(__name__)


def open_upstreams(settings: Settings, stack: ExitStack) -> list[Source]:
    """The sources that use the network. They must not exist before a fork."""
    return [*_demo(settings, stack), *_cloud_tpu(settings), *_kubernetes(settings), *_node_pools(settings)]


def open_files(settings: Settings) -> list[Source]:
    """Beside another source, a broken file is one failing scope. Alone, it raises InvalidRequest."""
    files = list(_inventories(settings))
    if len(files) == 1 and not settings.has_upstream:
        try:
            files[0].read(settings.timing.deadline)
        except SourceError as error:
            raise InvalidRequest(str(error)) from None
    return files


def _cloud_tpu(settings: Settings) -> Iterator[Source]:
    for project in settings.projects:
        for zone in settings.zones or [None]:
            yield from _project(settings.api, project, zone)


def _project(api: Endpoint | DiscoveryUrl, project: str, zone: str | None) -> Iterator[Source]:
    from ..sources.cloud_tpu import CloudTpuSource
    from ..sources.queued_resources import QueuedResourceSource

    yield CloudTpuSource(api, project, zone)
    yield QueuedResourceSource(api, project, zone)


def _kubernetes(settings: Settings) -> Iterator[Source]:
    for kubeconfig in [*settings.kubeconfigs, *[None] * settings.in_cluster]:
        from ..sources.kubernetes import cluster_sources

        yield from cluster_sources(kubeconfig, settings.namespaces)


def _node_pools(settings: Settings) -> Iterator[Source]:
    for cluster in settings.gke_clusters:
        yield _cluster_pools(settings.api, cluster)


def _cluster_pools(api: Endpoint | DiscoveryUrl, cluster: str) -> Source:
    from ..sources.gke import NodePoolSource

    return NodePoolSource(api, cluster)


def _inventories(settings: Settings) -> Iterator[Source]:
    for path in settings.inventories:
        from ..sources.inventory import InventorySource

        yield InventorySource(path)


def _demo(settings: Settings, stack: ExitStack) -> Iterator[Source]:
    if not settings.demo:
        return
    from ..emulator import demo
    from ..emulator.server import Emulator

    emulator = stack.enter_context(Emulator())
    demo.populate(emulator.cloud)
    fields = {"event": "emulator_listening", "url": emulator.url}
    _log.info("The demo's emulator is at %s", emulator.url, extra={"fields": fields})
    yield from _project(Endpoint.parse(emulator.grpc_url), demo.PROJECT, None)
    yield _cluster_pools(Endpoint.parse(emulator.url), demo.CLUSTER)
