"""What GKE and Compute Engine tell of node pools, apart from any transport."""

import json

from .calls import COMPUTE, GKE, Call, Caller
from .faults import Faults
from .machine_types import MachineTypes
from .messages import encode
from .methods import Reply, invalid_as_400, missing_as_404
from .names import Parent
from .node_pools import NodePools


class GkeApi:
    """Each method raises only ApiError."""

    def __init__(self, pools: NodePools, machine_types: MachineTypes, faults: Faults) -> None:
        self._pools = pools
        self._machine_types = machine_types
        self._faults = faults

    def list_node_pools(self, caller: Caller, cluster: str) -> Reply:
        self._faults.admit("ListNodePools", caller.released)
        with invalid_as_400():
            call = Call(
                GKE, "ListNodePools", "container.clusters.get", cluster, Parent.of(cluster, "clusters")
            )
        self._faults.check(call)
        with missing_as_404(call, f"Not found: {cluster}."):
            return Reply(encode(self._pools.listing(cluster), caller.encoding), self._faults.garbling)

    def get_machine_type(self, caller: Caller, project: str, zone: str, machine: str) -> Reply:
        self._faults.admit("GetMachineType", caller.released)
        with invalid_as_400():
            where = Parent.parse(f"projects/{project}/locations/{zone}")
        name = f"projects/{project}/zones/{zone}/machineTypes/{machine}"
        call = Call(COMPUTE, "GetMachineType", "compute.machineTypes.get", name, where)
        self._faults.check(call)
        with missing_as_404(call, f"The resource '{name}' was not found"):
            fields = self._machine_types.describe(where, machine)
        return Reply(json.dumps(fields).encode(), self._faults.garbling)
