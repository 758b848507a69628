import pytest

from tests.provision.rig import Rig
from tpu_discovery_service.emulator.server import Emulator


@pytest.fixture(params=["rest", "grpc"])
def rig(request, capsys):
    with Emulator() as emulator:
        emulator.cloud.set_operation_time(0.05)
        yield Rig(emulator.cloud, emulator.url if request.param == "rest" else emulator.grpc_url, capsys)
