"""Properties of the parsers: good input survives any spelling, and bad input raises only the named error."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_discovery import InvalidRequest
from tpu_discovery._http.transport import BaseUrl, parse_url
from tpu_discovery._resolve.host_lists import parse_endpoints, parse_hosts
from tpu_discovery._rules.addresses import is_host, join_endpoint, split_endpoint
from tpu_discovery._rules.names import is_name, parse_ref
from tpu_discovery._rules.terminal import printable

hosts = st.builds(
    str.format, st.sampled_from(["192.0.2.{}", "2001:db8::{}", "w-{}.pods.test", "w{}"]), st.integers(1, 254)
)
ports = st.integers(1, 65535)
workers = st.lists(st.tuples(hosts, ports), min_size=1, max_size=8, unique_by=lambda worker: worker[0])
commas = st.sampled_from([",", ", ", " ,\n"])
endings = st.sampled_from(["", ",", " , ", "\n"])
_PIECES = [
    *"[]:,./ %@\n0a²",
    "::",
    "grpc://",
    "http://",
    "192.0.2.2",
    "8470",
    "projects/p/locations/z/nodes/",
]
debris = st.lists(st.sampled_from(_PIECES), max_size=8).map("".join)


@given(workers, commas, endings, st.sampled_from(["grpc://", ""]))
def test_endpoints_keep_their_order_in_any_spelling(pairs, comma, ending, scheme):
    endpoints = [join_endpoint(*pair) for pair in pairs]
    assert parse_endpoints(comma.join(scheme + each for each in endpoints) + ending) == endpoints


@given(workers, commas, endings, st.sampled_from(["{host}", "{endpoint}", "pod:{port}:{host}"]))
def test_hosts_keep_their_order_in_any_spelling(pairs, comma, ending, form):
    entries = [form.format(host=host, port=port, endpoint=join_endpoint(host, port)) for host, port in pairs]
    assert parse_hosts(comma.join(entries) + ending) == [host for host, _ in pairs]


@given(workers, st.sampled_from(["", "a b", "192.0.2", "a:0", "[a]", "a/b", "a:1:", "a:1:b:2"]), st.data())
def test_one_bad_entry_rejects_the_list(pairs, bad, data):
    entries = [join_endpoint(*pair) for pair in pairs]
    entries.insert(data.draw(st.integers(0, len(entries) - 1)), bad)
    for parse in (parse_endpoints, parse_hosts):
        with pytest.raises(ValueError, match=r"is not|empty entry"):
            parse(",".join(entries))


@given(debris)
def test_whatever_is_accepted_is_well_formed(text):
    with contextlib.suppress(ValueError):
        assert all(map(is_host, parse_hosts(text)))
    with contextlib.suppress(ValueError):
        assert all(join_endpoint(*split_endpoint(each)) == each for each in parse_endpoints(text))
    with contextlib.suppress(InvalidRequest):
        assert all(map(is_name, parse_ref(text).names))
    with contextlib.suppress(ValueError):
        assert parse_url(f"http://{text}").host == parse_url(str(parse_url(f"http://{text}"))).host


@given(st.booleans(), hosts, ports | st.sampled_from([80, 443]), st.sampled_from(["", "/a", "/a/b"]))
def test_a_url_survives_being_printed(tls, host, port, prefix):
    url = parse_url(f"{'https' if tls else 'http'}://{join_endpoint(host, port)}{prefix}/")
    assert url == BaseUrl(tls, host, port, prefix) == parse_url(str(url))


@given(st.text(st.characters()))
def test_any_text_can_be_made_printable(text):
    assert printable(text).isprintable()
