"""Short ways to name nodes and to read a listing."""

EVERYWHERE = "projects/p/locations/-"
ZONE = "projects/p/locations/zone-a"


def name(node, zone="zone-a", project="p"):
    return f"projects/{project}/locations/{zone}/nodes/{node}"


def short_names(nodes):
    return [node.name.rpartition("/")[2] for node in nodes]


def addresses(node):
    return [endpoint.ip_address for endpoint in node.network_endpoints]


def queued(resource, zone="zone-a", project="p"):
    return f"projects/{project}/locations/{zone}/queuedResources/{resource}"
