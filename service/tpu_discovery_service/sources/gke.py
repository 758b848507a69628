"""The GKE source: one cluster's node pools."""

import time
from typing import Any

from tpu_discovery._names import is_name

from ..fleet.node_pool import NodePool, Taint
from ..fleet.scope import Kind, Reading, Scope
from . import CaveatLog, SourceError, odd_name
from .endpoint import DiscoveryUrl, Endpoint
from .gke_api import GOOGLE, GkeApi, Hosts, Machine
from .google_errors import MALFORMED
from .tpu_messages import enum_name

SOURCE = "gke"

_DEFAULT_MACHINE_TYPE = "e2-medium"
_EFFECTS = {"NO_SCHEDULE": "NoSchedule", "PREFER_NO_SCHEDULE": "PreferNoSchedule", "NO_EXECUTE": "NoExecute"}


class NodePoolSource:
    def __init__(self, where: Endpoint | DiscoveryUrl, cluster: str, google: Hosts = GOOGLE) -> None:
        """`where` is the TPU API's endpoint, and `cluster` is projects/P/locations/L/clusters/C."""
        self._project, self._location, _ = cluster.split("/")[1::2]
        self.scope = Scope(
            name=cluster, source=SOURCE, project=self._project, kind=Kind.NODE_POOLS, endpoint=str(where)
        )
        self._where = where
        self._google = google
        self._caveats = CaveatLog(self.scope)
        self._api: GkeApi | None = None
        self._machines: dict[str, Machine] = {}  # a machine type never changes, and is the same in every zone

    def read(self, timeout: float) -> Reading:
        deadline = time.monotonic() + timeout
        api = self._api = self._api or GkeApi(self._where, self._google, self._project, deadline)
        try:
            return Reading((), node_pools=self._list(api, deadline))
        except SourceError:
            api.close()
            self._api = None  # the next attempt finds the endpoint and the credentials afresh
            raise

    def _list(self, api: GkeApi, deadline: float) -> tuple[NodePool, ...]:
        pools = sorted(api.node_pools(self.scope.name, deadline), key=lambda pool: pool.name)
        if len({pool.name for pool in pools if pool.name}) < len(pools):
            raise SourceError(MALFORMED)
        self._caveats.update(odd_name(pool.name) for pool in pools if not is_name(pool.name))
        pools = [pool for pool in pools if is_name(pool.name)]
        self._learn_machines(api, pools, deadline)
        return tuple(_pool(pool, self.scope.name, self._machines.get(_machine_type(pool))) for pool in pools)

    def _learn_machines(self, api: GkeApi, pools: list[Any], deadline: float) -> None:
        """A type that Compute Engine lacks holds back no other pool, and is asked for again next time."""
        wanted = {(_machine_type(pool), next(iter(pool.locations), self._location)) for pool in pools}
        for name, zone in sorted(wanted):
            if name not in self._machines and (machine := api.machine(zone, name, deadline)):
                self._machines[name] = machine


def _pool(pool: Any, cluster: str, machine: Machine | None) -> NodePool:
    config = pool.config
    attached = max((each.accelerator_count for each in config.accelerators), default=0)
    nodes = pool.initial_node_count * max(1, len(pool.locations))  # GKE counts nodes for each zone
    return NodePool(
        name=pool.name,
        cluster=cluster,
        state=enum_name(pool, "status"),
        machine_type=_machine_type(pool),
        vcpus=machine.vcpus if machine else None,
        threads_per_core=config.advanced_machine_features.threads_per_core or None,
        accelerators=attached or (machine.accelerators if machine else 0),
        static_nodes=None if pool.autoscaling.enabled else nodes,
        taints=tuple(map(_taint, config.taints)),
        tpu_topology=pool.placement_policy.tpu_topology or None,
        placement_policy=pool.placement_policy.policy_name or None,
    )


def _machine_type(pool: Any) -> str:
    return pool.config.machine_type or _DEFAULT_MACHINE_TYPE


def _taint(taint: Any) -> Taint:
    return Taint(key=taint.key, value=taint.value, effect=_EFFECTS.get(enum_name(taint, "effect")))
