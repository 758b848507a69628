"""Chips, topology and device counts for each generation."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_discovery_service.fleet.accelerators import Hardware, hardware


@pytest.mark.parametrize(
    ("kind", "topology", "chips", "shards", "fewest_workers"),
    [
        ("v2-8", "2x2", 4, 8, 1),
        ("v2-512", "16x16", 256, 512, 64),
        ("v3-32", "4x4", 16, 32, 4),
        ("v3-2048", "32x32", 1024, 2048, 256),
        ("v4-8", "2x2x1", 4, 4, 1),
        ("v4-32", "2x2x4", 16, 16, 4),
        ("v4-256", "4x4x8", 128, 128, 32),
        ("v5p-64", "2x4x4", 32, 32, 8),
        ("v5p-12288", "16x16x24", 6144, 6144, 1536),
        ("v5p-384", None, 192, 192, 48),
        ("v5litepod-1", "1x1", 1, 1, 1),
        ("v5litepod-256", "16x16", 256, 256, 64),
        ("v5lite-8", "2x4", 8, 8, 1),
        ("v5e-4", "2x2", 4, 4, 1),
        ("v6e-8", "2x4", 8, 8, 1),
        ("V6E-32", "4x8", 32, 32, 8),
        ("tpu7-8", "2x2x1", 4, 8, 1),
        ("tpu7x-2", "1x1x1", 1, 2, 1),
        ("tpu7x-8", "2x2x1", 4, 8, 1),
        ("tpu7x-16", "2x2x2", 8, 16, 2),
        ("tpu7x-256", None, 128, 256, 32),
    ],
)
def test_a_type_gives_its_hardware(kind, topology, chips, shards, fewest_workers):
    assert hardware(kind, None, None, 1) == Hardware(kind, topology, chips, shards, fewest_workers)


@pytest.mark.parametrize("family", ["v2", "v3", "v4", "v5p", "v5litepod", "v6e", "tpu7x"])
def test_every_default_shape_holds_the_chips(family):
    found = [hardware(f"{family}-{size}", None, None, 1) for size in range(1, 12289)]
    shaped = [each for each in found if each.topology]
    assert len(shaped) >= 5
    assert all(math.prod(map(int, each.topology.split("x"))) == each.chips for each in shaped)


def test_the_reported_shape_outranks_the_default():
    assert hardware("v4-512", "V4", "4x4x16", 64).topology == "4x4x16"


@pytest.mark.parametrize(
    ("config_type", "topology", "kind"),
    [
        ("V3", "4x4", "v3-32"),
        ("V5P", "2x2x1", "v5p-8"),
        ("V5LITE_POD", "2x4", "v5litepod-8"),
        ("TPU7X", "2x2x2", "tpu7x-16"),
        ("TPU7", "2x2x1", "tpu7-8"),
    ],
)
def test_a_config_alone_names_the_type(config_type, topology, kind):
    assert hardware(None, config_type, topology, 1) == hardware(kind, None, None, 1)


def test_an_unknown_generation_gets_no_guess():
    assert hardware("v9z-16", None, None, 4) == Hardware("v9z-16", None, None, None)
    assert hardware("v9z-16", "99", "2x2x2", 4) == Hardware("v9z-16", "2x2x2", 8, None)


def test_a_node_with_no_type_has_eight_shards_a_worker():
    assert hardware(None, None, None, 4).num_shards == 32
    assert hardware(None, None, None, 0).num_shards is None


@given(st.text() | st.from_regex(r"v[2-6][pe]?-[0-9]+"), st.text() | st.from_regex(r"[0-9]+x[0-9]+"))
def test_odd_words_give_a_positive_count_or_none(kind, topology):
    found = hardware(kind, None, topology, 1)
    assert all(count is None or count > 0 for count in (found.chips, found.num_shards, found.fewest_workers))
