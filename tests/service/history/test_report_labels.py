"""/report by a label whose key is not a plain word."""

from urllib.parse import quote

import pytest

from tests.service.rig import node_name


@pytest.mark.parametrize("key", ["team", "example.com/cost-centre", "équipe", 'a"b', "a[0] $"])
def test_any_key_groups_a_report(rig, cloud, key):
    owners = {"a": {key: "x", "run": "1"}, "b": {key: "x", "run": "2"}, "c": {key: "y"}, "d": {}}
    for name, labels in owners.items():
        cloud.create(node_name(name), labels=labels)
    rig.refresh()
    for name in owners:
        cloud.update(node_name(name), state="PREEMPTED")
    groups = rig.refresh().get(f"/report?by=label={quote(key)}").json["groups"]
    assert [(each["key"], each["preemptions"]) for each in groups] == [("x", 2), ("y", 1), (None, 1)]
