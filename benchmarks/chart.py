"""The bar chart of docs/performance.md."""

from collections.abc import Iterator, Mapping

from .rounds import Figures

_PEERS = ("tpu-discovery", "Consul catalog", "Consul KV", "nginx")
_PANELS = (
    ("Cached look-ups a second, connections kept alive", "throughput", "kept alive, {}, a second", "{:,.0f}"),
    ("The same, with a new connection each time", "throughput", "new connections, {}, a second", "{:,.0f}"),
    ("Seconds to answer 10,000 waiters (shorter is better)", "waiters", "{}, last answer, s", "{:.2f}"),
)
_ROW, _LEFT, _LONGEST = 24, 130, 420


def svg(results: Mapping[str, Figures]) -> str:
    rows = list(_rows(results))
    height = _ROW * len(rows)
    placed = "".join(
        f'<g transform="translate(0 {_ROW * i + 8})">{row}</g>\n' for i, row in enumerate(rows) if row
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" font-family="sans-serif" '
        f'font-size="13" fill="#1f2328">\n'
        f'<rect width="640" height="{height}" rx="6" fill="#fff"/>\n{placed}</svg>\n'
    )


def _rows(results: Mapping[str, Figures]) -> Iterator[str]:
    for title, benchmark, key, form in _PANELS:
        values = {peer: value for peer in _PEERS if (value := results[benchmark].get(key.format(peer)))}
        yield f'<text x="12" y="15" font-weight="bold">{title}</text>'
        for peer, value in values.items():
            width = round(_LONGEST * value / max(values.values()))
            colour = "#0969da" if peer == _PEERS[0] else "#afb8c1"
            yield (
                f'<text x="{_LEFT - 8}" y="14" text-anchor="end">{peer}</text>'
                f'<rect x="{_LEFT}" width="{width}" height="18" fill="{colour}"/>'
                f'<text x="{_LEFT + width + 6}" y="14">{form.format(value)}</text>'
            )
        yield ""
