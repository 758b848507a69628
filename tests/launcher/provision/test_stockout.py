"""The rule for a stockout, against Google's wording as its users have reported it."""

import pytest

from tpu_discovery_service.fleet.queued_resource import is_stockout


@pytest.mark.parametrize(
    ("code", "message", "verdict"),
    [
        (8, 'There is no more capacity in the zone "europe-west4-a"; you can try in another zone', True),
        (8, "Insufficient capacity. Try again in a different zone", True),
        (8, "ZONE_RESOURCE_POOL_EXHAUSTED", True),
        (8, "GCE_STOCKOUT", True),
        (8, "Insufficient reserved capacity. Contact customer support to increase your reservation.", False),
        (8, "Quota limit 'TPUV6EPreemptiblePerProjectPerRegionForTPUAPI' has been exceeded.", False),
        (8, "Quota 'TPUV4sPreemptiblePodPerProjectPerRegionForTPUAPI' exhausted.", False),
        (5, "Reservation not found", False),
        (13, "an internal error has occurred", False),
    ],
)
def test_only_a_zones_lack_of_capacity_is_a_stockout(code, message, verdict):
    assert is_stockout(code, message) is verdict


@pytest.mark.parametrize(
    ("code", "message", "verdict"),
    [
        (8, "Insufficient reserved capacity. Contact customer support to increase your reservation.", True),
        (9, "Insufficient reserved capacity. Contact customer support to increase your reservation.", True),
        (5, "Reservation not found [EID: 0x1]", True),
        (5, "Reservation 'projects/1/zones/z/reservations/r' was not found", True),
        (9, "There is no matching reservation.", True),
        (9, "This accelerator type requires a reservation.", False),
        (5, "Network not found", False),
        (5, "Network reservation-net not found", False),
        (5, "The resource 'projects/p/global/networks/reservation' was not found", False),
        (9, "The subnetwork has no capacity for addresses", False),
        (8, "Quota for reserved capacity has been exceeded", False),
    ],
)
def test_a_reservation_that_nobody_asked_for_is_a_stockout(code, message, verdict):
    assert is_stockout(code, message, reserved=False) is verdict
