"""Workers' addresses. All are from ranges kept for documentation, so none leads to a real machine."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

_EXTERNAL_TWINS = {"192.0.2.": "198.51.100.", "2001:db8::": "2001:db8:e::"}


class AddressPool:
    """Like a cloud, it gives out freed addresses first, and in no useful order. Not thread-safe."""

    def __init__(self) -> None:
        self._holders: Counter[str] = Counter()
        self._freed: dict[str, None] = {}
        self._unused = _every_address()

    def pick(self, count: int) -> list[str]:
        """Addresses that nothing holds. Call `hold` on them before picking again."""
        reused = list(itertools.islice(reversed(self._freed), count))
        unused = (each for each in self._unused if each not in self._holders and each not in self._freed)
        return reused + list(itertools.islice(unused, count - len(reused)))

    def hold(self, addresses: list[str]) -> None:
        self._holders.update(addresses)
        for address in self._freed.keys() & addresses:
            del self._freed[address]

    def release(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            self._holders[address] -= 1
            if not self._holders[address]:
                del self._holders[address]
                if external_twin(address):
                    self._freed[address] = None


def external_twin(address: str) -> str | None:
    """The external address that goes with one of the pool's."""
    for internal, external in _EXTERNAL_TWINS.items():
        if address.startswith(internal):
            return external + address.removeprefix(internal)
    return None


def _every_address() -> Iterator[str]:
    # The stride shares no factor with 253, so it visits each of .2 to .254 once.
    yield from (f"192.0.2.{2 + (100 + step * 194) % 253}" for step in range(253))
    for step in itertools.count(0x10000):
        high, low = divmod(step ^ 5, 0x10000)
        yield f"2001:db8::{high:x}:{low:x}"
