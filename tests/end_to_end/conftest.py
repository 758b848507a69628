from tests.service.conftest import api_url, cloud, emulator, park, rig, start

__all__ = ["api_url", "cloud", "emulator", "park", "rig", "start"]
