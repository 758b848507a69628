"""2,000 names read at random while one TPU changes at every refresh."""

from functools import partial

from tests.running import fetch

from . import fleets, wrk
from .processes import service
from .rounds import Figures, alternate


def measure() -> Figures:
    paths = [fleets.endpoints_path(index) for index in range(2000)]
    with fleets.fleet(len(paths), 4) as emulator, service(*fleets.flags(emulator)) as replica:
        assert {fetch(replica.url, path).status for path in paths} == {200}
        with fleets.churning(emulator, 4):
            # Each run is as long as the refresh interval, so each holds a refresh.
            run = partial(wrk.run, replica.url, seconds=5)
            rates = alternate(
                {"one name": partial(run, paths=paths[1:2]), "2,000 names": partial(run, paths=paths)}
            )
    return {f"{name}, a second": rate for name, (rate, _) in rates.items()}
