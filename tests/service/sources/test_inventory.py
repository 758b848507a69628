"""What entries mean, when the file is read again, and how a half-written one is noticed."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from google.cloud import tpu_v2
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.running import Service
from tpu_discovery_service.fleet.scope import Kind, Scope
from tpu_discovery_service.fleet.tpu import Worker
from tpu_discovery_service.sources import SourceError
from tpu_discovery_service.sources.inventory import InventorySource

PARENT = "projects/example/locations/us-central2-b"


def endpoints(*hosts):
    return [{"ipAddress": f"192.0.2.{host}", "port": 8470} for host in hosts]


def printed(name, *hosts, **changes):
    """A node with the fields that gcloud prints."""
    return {
        "acceleratorConfig": {"topology": "2x2x2", "type": "V4"},
        "acceleratorType": "v4-16",
        "apiVersion": "V2",
        "createTime": "2026-01-02T03:04:05.678901234Z",
        "health": "HEALTHY",
        "id": "1000000000000000001",
        "labels": {"team": "vision"},
        "metadata": {"ssh-keys": "hunter2"},
        "name": f"{PARENT}/nodes/{name}",
        "networkEndpoints": [
            each | {"accessConfig": {"externalIp": "192.0.2.200"}} for each in endpoints(*hosts)
        ],
        "runtimeVersion": "tpu-ubuntu2204-base",
        "schedulingConfig": {"preemptible": True},
        "state": "READY",
        "tags": ["ssh"],
    } | changes


def as_yaml(*nodes):
    return yaml.safe_dump_all(nodes, explicit_start=True)


class Inventory:
    """A file and its source, which calls `while_waiting` instead of sleeping."""

    def __init__(self, folder):
        self.path = folder / "fleet"
        self.while_waiting = lambda: None
        self.source = InventorySource(self.path, sleep=lambda _: self.while_waiting())

    def read(self):
        return self.source.read(10)

    def load(self, content):
        self.path.unlink(missing_ok=True)  # truncating is slow on some file systems
        self.path.write_text(content if isinstance(content, str) else json.dumps(content))
        return self.read().tpus

    def accepts(self, content):
        try:
            return self.load(content)
        except SourceError:
            return None


@pytest.fixture
def inventory(tmp_path):
    return Inventory(tmp_path)


def test_the_scope_is_a_record_of_the_past(tmp_path):
    assert InventorySource(tmp_path).scope == Scope(
        name=f"inventory:{tmp_path}", source="inventory", kind=Kind.RECORD
    )


def test_google_s_libraries_are_not_imported():
    code = "import sys, tpu_discovery_service.sources.inventory; print('google.protobuf' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_printed_node_gives_every_field_and_no_metadata(inventory):
    [tpu] = inventory.load(as_yaml(printed("a", 9, 3)))
    assert (tpu.source, tpu.project, tpu.zone, tpu.name) == ("inventory", "example", "us-central2-b", "a")
    assert (tpu.status, tpu.health, tpu.created) == ("ready", "HEALTHY", "2026-01-02T03:04:05Z")
    assert (tpu.chips, tpu.spot, tpu.labels) == (8, True, (("team", "vision"),))
    assert tpu.workers == (Worker("192.0.2.9", 8470, "192.0.2.200"), Worker("192.0.2.3", 8470, "192.0.2.200"))
    assert "hunter2" not in repr(tpu)


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
@pytest.mark.parametrize(
    ("fields", "status", "hosts"),
    [
        ({"health": "HEALTHY", "networkEndpoints": printed("a", 4)["networkEndpoints"]}, "ready", [4]),
        ({"acceleratorType": "v6e-1", "networkEndpoints": endpoints(5)}, "ready", [5]),
        ({"health": "UNHEALTHY_MAINTENANCE", "networkEndpoints": endpoints(5)}, "unhealthy", [5]),
        ({"state": "PREEMPTED", "networkEndpoints": endpoints(2, 3, 4, 5)}, "gone", []),
        ({"state": "CREATING", "networkEndpoints": endpoints(2, 3)}, "not_ready", [2, 3]),
        ({"networkEndpoints": endpoints(18, 20, 21, 19)}, "ready", [18, 20, 21, 19]),
        ({"acceleratorType": "v6e-8", "networkEndpoints": endpoints(2)}, "ready", [2]),
        ({"state": 99, "networkEndpoints": endpoints(2)}, "not_ready", [2]),
        ({"networkConfigs": [{}, {}], "networkEndpoints": endpoints(2, 102, 3, 103)}, "ready", [2, 3]),
        ({"acceleratorType": "v2-8", "ipAddress": "192.0.2.2", "port": "8470"}, "ready", [2]),
        ({"ipAddress": "192.0.2.9", "networkEndpoints": endpoints(2, 3)}, "ready", [2, 3]),
        ({"networkEndpoints": [{"port": 8470}, *endpoints(3)]}, "not_ready", [3]),
    ],
)
def test_nodes_seen_in_the_field(inventory, dump, fields, status, hosts):
    [tpu] = inventory.load(dump({"name": f"{PARENT}/nodes/demo", "state": "READY"} | fields))
    assert tpu.status == status
    assert [worker[:2] for worker in tpu.workers if worker.address] == [(f"192.0.2.{n}", 8470) for n in hosts]


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_addresses_alone_count_as_ready(inventory, dump):
    [tpu] = inventory.load(dump({"name": f"{PARENT}/nodes/demo", "networkEndpoints": endpoints(2)}))
    assert (tpu.status, tpu.state, tpu.num_shards) == ("ready", "READY", 8)


@pytest.mark.parametrize(
    "change",
    [{"state": each.name} for each in tpu_v2.Node.State]
    + [{"health": each.name} for each in tpu_v2.Node.Health]
    + [
        {"acceleratorType": "", "acceleratorConfig": {"type": each.name, "topology": "2x2"}}
        for each in tpu_v2.AcceleratorConfig.Type
    ],
)
def test_snake_case_and_numbers_from_google_s_library_mean_the_same(inventory, change):
    node = printed("a", 2, 3, **change)
    numbered = tpu_v2.Node.to_dict(tpu_v2.Node.from_json(json.dumps(node)))
    assert isinstance(numbered["state"], int)
    assert inventory.load(numbered) == inventory.load(node)


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("state: 99", "state", "99"),
        ("State: preempted", "status", "gone"),
        ("health: HEALTH_UNSPECIFIED", "health", None),
        ("tensorflowVersion: 2.10", "runtime_version", "2.10"),
        ("schedulingConfig: {spot: yes}", "spot", True),
        ("schedulingConfig: {spot: 'false'}", "spot", False),
        ("schedulingConfig: {provisioningModel: SPOT}", "spot", True),
        ("schedulingConfig: {provisioningModel: RESERVATION_BOUND}", "spot", False),
        ("acceleratorType: tpu7-8\nacceleratorConfig: {type: TPU7, topology: 2x2x1}", "num_shards", 8),
        ("state: READY\ncreateTime: 2026-01-02 00:30:00.9+01:00", "created", "2026-01-01T23:30:00Z"),
        ("zone: us-east5-a", "zone", "us-east5-a"),
        ("labels: null", "labels", ()),
        ("runtimeVersion: v2\ntensorflowVersion: [not used]", "runtime_version", "v2"),
        ("networkEndpoints:\n- ipAddress: 1:2:3:4:5:6:7:8", "workers", (Worker("1:2:3:4:5:6:7:8", 8470),)),
    ],
)
def test_hand_written_fields(inventory, line, field, value):
    [tpu] = inventory.load(f"name: no\nipAddress: 192.0.2.2\n{line}")
    assert (tpu.name, getattr(tpu, field)) == ("no", value)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ({"name": f"{PARENT}/queuedResources/a", "state": {"state": "ACTIVE"}}, "queued resource"),
        ({"name": "a", "kind": "compute#instance", "status": "RUNNING"}, "Compute Engine"),
        ({"name": f"{PARENT}/operations/a"}, "operation"),
        ({"name": "a", "status": "PREEMPTED"}, "`status`"),
        ({"state": "READY"}, "no name"),
        ({"name": "hunter2 x"}, "name must be"),
        ({"name": "a", "networkEndpoints": [{"ipAddress": "192.0.2"}]}, r"networkEndpoints\[0\].ipAddress"),
        ({"name": "a", "networkEndpoints": ["hunter2"]}, "mapping"),
        ({"name": "a", "ipAddress": "192.0.2.2", "port": 70000}, "port must be"),
        ({"name": "a", "ipAddress": "192.0.2.2", "port": True}, "port must be"),
        ({"name": "a", "ipAddress": "192.0.2.2", "ip_address": "192.0.2.3"}, "two spellings"),
        ({"name": "a", "state": ""}, "state must be"),
        ({"name": "a", "state": None}, "state must be"),
        (
            {"name": "a", "networkEndpoints": [{}] * 20_001},
            "networkEndpoints must be a list of length <= 20000",
        ),
        ({"name": "a", "networkEndpoints": "\ud800"}, "damaged text"),
        ({"name": "a", "ipAddress": " "}, "ipAddress must be"),
        ({"name": "a", "tensorflowVersion": 2.1}, "tensorflowVersion must be"),
        ({"name": "a", "id": 1e18}, "id must be"),
        ({"name": "a", "createTime": "hunter2"}, "createTime must be"),
        ({"name": "a", "labels": {"a": "\ud800"}}, "UTF-8"),
        (printed("first", 2, 4), "entry 1 is the same TPU"),
    ],
)
def test_a_bad_entry_refuses_the_file(inventory, node, cause):
    with pytest.raises(SourceError, match=rf"fleet, entry 2( \(\w+\))?: .*{cause}") as caught:
        inventory.load(f"{json.dumps(printed('first', 2, 3))}\n{json.dumps(node)}")
    assert "hunter2" not in str(caught.value).partition("fleet, ")[2]


ASSET = {
    "assetType": "tpu.googleapis.com/Node",
    "name": f"//tpu.googleapis.com/{PARENT}/nodes/a",
    "resource": {"data": printed("a", 2)},
}
WRONG_KINDS = {
    "assets": ([ASSET], "Cloud Asset Inventory"),
    "assets as YAML": (as_yaml(ASSET), "Cloud Asset Inventory"),
    "an asset export": (
        json.dumps({"name": ASSET["name"], "asset_type": "x"}) + "\n",
        "Cloud Asset Inventory",
    ),
    "the asset API's reply": ({"assets": [ASSET]}, "Cloud Asset Inventory"),
    "flattened": ("---\nname: a\nnetworkEndpoints[0].ipAddress: 192.0.2.2\nstate: READY\n", "flattened"),
    "flattened with a script": ("metadata.x: a: b\nnetworkEndpoints[0].port: 8470\n", "flattened"),
    "--flatten": ([printed("a", networkEndpoints=endpoints(2)[0])], "must be a list"),
    "addresses alone": ([printed("a", networkEndpoints=["192.0.2.2"])], "mapping"),
    "a table": ("NAME  ZONE  STATUS\na  z  READY\n", "table"),
    "csv": ("name,ip_address\na,192.0.2.2\n", "CSV"),
    "values": ("a\t192.0.2.2;192.0.2.3\nb\t192.0.2.4\n", "neither"),
    "values after a blank": ("\t192.0.2.2\n", "not valid YAML"),
    "a list's values": ("{'ipAddress': '192.0.2.2'};{'ipAddress': '192.0.2.3'}\n", "not"),
}


@pytest.mark.parametrize("case", WRONG_KINDS)
def test_a_file_of_the_wrong_kind_names_the_command_to_use(inventory, case):
    content, cause = WRONG_KINDS[case]
    with pytest.raises(
        SourceError, match=f"{cause}.*gcloud compute tpus tpu-vm list --zone ZONE --format=json"
    ):
        inventory.load(content)


def events(caplog):
    return [record.fields["event"] for record in caplog.records]


def test_gcloud_s_entries_with_no_state_are_warned_of_once(inventory, caplog):
    inventory.load([{"name": "lab", "networkEndpoints": endpoints(2)}, printed("a", 3)])
    assert events(caplog) == []
    for hosts in ([2, 3], [4, 5, 6]):
        chosen = [{"name": f"{PARENT}/nodes/n{host}", "networkEndpoints": endpoints(host)} for host in hosts]
        assert {tpu.status for tpu in inventory.load(chosen)} == {"ready"}
    assert events(caplog) == ["inventory_no_state"]


def test_the_warning_for_a_lone_file_is_in_the_service_s_log(tmp_path):
    (tmp_path / "fleet").write_text(
        json.dumps({"name": f"{PARENT}/nodes/a", "networkEndpoints": endpoints(2)})
    )
    with Service("--inventory", tmp_path / "fleet") as service:
        service.await_ready()
    assert (len(service.events("inventory_no_state")), "".join(service.lines).count("no state")) == (1, 1)


@pytest.mark.parametrize("dump", [json.dumps, lambda nodes: as_yaml(*nodes)], ids=["json", "yaml"])
def test_a_node_that_google_named_oddly_costs_only_itself(inventory, caplog, dump):
    for names in (["a", "hunter2 x"], ["a", "b", "hunter2 x"]):
        tpus = inventory.load(dump([printed(name, 2, 3) for name in names]))
        assert [tpu.name for tpu in tpus] == names[:-1]
    assert (events(caplog), "hunter2" in caplog.text) == (["name_skipped"], False)


def test_an_exact_repeat_is_one_tpu_and_another_zone_is_another(inventory):
    twin = printed("a", 4) | {"name": "projects/example/locations/us-east5-a/nodes/a"}
    tpus = inventory.load([printed("a", 2), printed("a", 2), twin])
    assert [tpu.zone for tpu in tpus] == ["us-central2-b", "us-east5-a"]


def test_an_unchanged_file_gives_the_same_reading(inventory):
    inventory.load([printed("a", 2)])
    first = inventory.read()
    for _ in range(3):
        assert inventory.read() is first
    assert inventory.accepts("") is None
    inventory.load(as_yaml(printed("a", 2)))
    assert inventory.read() is first


def test_an_edit_that_keeps_size_and_time_is_seen(inventory):
    inventory.load([printed("a", 2)])
    before = inventory.path.stat()
    inventory.path.write_text(json.dumps([printed("a", 3)]))
    os.utime(inventory.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert inventory.read().tpus[0].workers[0].address == "192.0.2.3"


def test_a_swapped_config_map_link_is_followed(inventory, tmp_path):
    inventory.path.symlink_to("..data/fleet")
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "fleet").write_text(json.dumps([printed(name, 2)]))
        os.utime(tmp_path / name / "fleet", (0, 0))
        (tmp_path / "next").symlink_to(name)
        (tmp_path / "next").replace(tmp_path / "..data")
        for _ in range(3):
            assert inventory.read().tpus[0].name == name


def test_a_file_that_grows_while_it_is_read_is_not_believed(inventory):
    whole = as_yaml(printed("a", 2, 3), printed("b", 4, 5))
    good = inventory.load(whole)
    inventory.while_waiting = lambda: inventory.path.write_text(whole)
    with pytest.raises(SourceError, match="still being written"):
        inventory.load(as_yaml(printed("a", 2, 3)))
    assert inventory.read().tpus == good


def test_a_rename_during_a_read_is_no_failure(inventory, tmp_path):
    (tmp_path / "next").write_text(json.dumps([printed("b", 2)]))
    inventory.while_waiting = lambda: (tmp_path / "next").replace(inventory.path)
    assert inventory.load(as_yaml(printed("a", 2, 3)))[0].name == "a"
    inventory.while_waiting = lambda: None
    assert inventory.read().tpus[0].name == "b"


FLEET = (printed("a", 12, 123), printed("b", 45, 67, state="PREEMPTED"), printed("c", 89, 101))


def accepted_cuts(inventory, text):
    """Return the TPUs of each prefix of the text that is accepted."""
    return {inventory.accepts(text[:length]) for length in range(len(text))} - {None}


def test_json_cut_at_any_byte_is_refused(inventory):
    assert accepted_cuts(inventory, json.dumps(FLEET[:2], indent=2)) == set()


def test_gcloud_s_yaml_cut_at_any_byte_gives_no_wrong_tpu(inventory):
    whole = inventory.load(as_yaml(*FLEET))
    assert accepted_cuts(inventory, as_yaml(*FLEET)) == {whole[:1], whole[:2], whole}


def test_utf_16_cut_within_a_character_is_refused(inventory):
    inventory.path.write_bytes("name: a\nipAddress: 192.0.2.12".encode("utf-16")[:-1])
    with pytest.raises(SourceError, match=r"entry 1 \(a\): ipAddress .* cut off"):
        inventory.read()


STATE_FIRST = "name: a\nstate: READY\nacceleratorType: v4-16\nnetworkEndpoints:\n- ipAddress: 192.0.2.12\n"


@pytest.mark.parametrize(
    ("text", "sign"),
    [
        (f"{STATE_FIRST}- ipAddress: 192.0.2.34\n  port: 84", "part of port"),
        (f"{STATE_FIRST}- ipAddress:", "where a value should start"),
        ("name: a\nipAddress: 192.0.2.12\nstate: STOP", "part of a state"),
        ("name: a\n", "neither a state nor an address"),
        ("apiVersion: V2\nname: a\nipAddress: 192.0.2.12\n", "has no state"),
    ],
)
def test_yaml_that_looks_cut_off_is_refused_until_its_end_is_marked(inventory, text, sign):
    with pytest.raises(SourceError, match=rf"entry 1 \(a\): the file looks cut off.*{sign}"):
        inventory.load(text)
    assert [tpu.name for tpu in inventory.load(f"{text}\n...\n")] == ["a"]


@pytest.mark.parametrize(
    "edit", [STATE_FIRST, f"{STATE_FIRST}- ipAddress: 192.0.2.3", "name: a\nipAddress: 192.0.2.12\n"]
)
def test_a_running_replica_reads_an_edit_as_a_new_one_does(inventory, edit):
    inventory.load(f"{STATE_FIRST}- ipAddress: 192.0.2.34\n")
    [tpu] = inventory.load(edit)
    assert InventorySource(inventory.path).read(10).tpus == (tpu,)
    assert "192.0.2.34" not in tpu.by_address


def test_a_broken_file_is_refused_at_every_read_until_it_is_fixed(inventory):
    good = inventory.load([printed("a", 2)])
    assert inventory.accepts("[") is None
    with pytest.raises(SourceError, match="cut off"):
        inventory.read()
    assert inventory.load([printed("a", 2)]) == good


@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from(FLEET), unique_by=id), max_size=5), st.booleans(), st.booleans())
def test_whole_tpus_can_be_added_and_removed_at_will(tmp_path_factory, fleets, documents, newline):
    inventory = Inventory(tmp_path_factory.mktemp("edits"))
    for fleet in fleets:
        text = as_yaml(*fleet) if fleet and documents else yaml.safe_dump(fleet)
        tpus = inventory.load(text if newline else text.rstrip())
        assert [f"{PARENT}/nodes/{tpu.name}" for tpu in tpus] == [node["name"] for node in fleet]


@settings(max_examples=300)
@given(
    st.sampled_from([as_yaml(FLEET[0]), json.dumps(FLEET[:1])]),
    st.integers(0, 600),
    st.integers(0, 12),
    st.text("[]{}:,-&*!|>'\"#\n\t 1e.\\%?<", max_size=4),
)
def test_damage_gives_tpus_or_a_discreet_error(tmp_path_factory, text, at, length, junk):
    inventory = Inventory(tmp_path_factory.getbasetemp())
    try:
        shown = repr([tpu.workers for tpu in inventory.load(text[:at] + junk + text[at + length :])])
    except SourceError as error:
        shown = str(error)
    assert "hunter2" not in shown


@pytest.mark.parametrize("form", ["json", "yaml"])
@pytest.mark.slow
def test_a_thousand_tpus_of_64_workers_load(inventory, form):
    node = printed("NAME", *range(1, 65))
    one = json.dumps(node, indent=2) if form == "json" else as_yaml(node)
    parts = [one.replace("NAME", f"tpu-{number}") for number in range(1000)]
    tpus = inventory.load(f"[{','.join(parts)}]" if form == "json" else "".join(parts))
    assert [len(tpu.workers) for tpu in tpus] == [64] * 1000
