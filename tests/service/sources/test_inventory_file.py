"""Files as people save them, and the files that are refused."""

import json
import os

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tpu_discovery_service.sources import SourceError
from tpu_discovery_service.sources.inventory.entries import MAX_TPUS, MAX_VALUES, read_entries
from tpu_discovery_service.sources.inventory.text import MAX_BYTES, MAX_LINES

SECRET = "hunter2"
NODES = [
    {
        "createTime": "2026-01-02T03:04:05.123456789Z",
        "labels": {"team": "équipe"},
        "metadata": {"startup-script": f"#!/bin/sh\nERROR: {SECRET}\nWARNING: kept\n"},
        "name": name,
        "networkEndpoints": [{"ipAddress": "192.0.2.2", "port": 8470}],
        "schedulingConfig": {"spot": True},
    }
    for name in ("a", "b")
]
FORMS = {
    "json": json.dumps(NODES, indent=2, ensure_ascii=False) + "\n",
    "json-appended": "".join(json.dumps(node, indent=2) + "\n" for node in NODES),
    "json-lists-appended": "[]\n" + "".join(json.dumps([node]) for node in NODES) + "\n",
    "json-api": json.dumps({"nodes": NODES, "nextPageToken": "", "unreachable": []}) + "\n",
    "json-trailing-commas": json.dumps(NODES, indent=2).replace("\n  }", ",\n  }").replace("\n]", ",\n]\n"),
    "json-no-break-spaces": json.dumps(NODES, indent="\xa0") + "\n",
    "yaml": yaml.safe_dump_all(NODES, explicit_start=True, allow_unicode=True),
    "yaml-list": yaml.safe_dump(NODES),
    "yaml-flow": yaml.safe_dump(NODES, default_flow_style=True),
    "yaml-api": yaml.safe_dump({"nodes": NODES}),
}
UPDATES = (
    "\n\nUpdates are available for some Google Cloud CLI components.  To install them,\n"
    "please run:\n  $ gcloud components update\n\n"
)
POWERSHELL = (
    "gcloud : WARNING: This command is using service account impersonation. All calls are made as\n"
    "[robot@example.invalid].\nAt line:1 char:1\n+ gcloud compute tpus tpu-vm list 2>&1 > fleet\n+ ~~~~~~\n"
    "    + CategoryInfo          : NotSpecified: (WARNING: This...:String)\n   [], RemoteException\n"
    "    + FullyQualifiedErrorId : NativeCommandError\n \n"
)
SAVES = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: (POWERSHELL + text).replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-final-newline": lambda text: text.rstrip().encode(),
    "notice-above": lambda text: f"WARNING: Python 3.8 is old.\n\nSet CLOUDSDK_PYTHON.\n{text}".encode(),
    "notices-around": lambda text: f"Listed 0 items.\n{UPDATES}{text}{UPDATES}".encode(),
    "pasted": lambda text: f"```json\n// my fleet\n{text}```\n".encode(),
    "colour": lambda text: f"\x1b[1;33mWARNING:\x1b[0m old\n\x1b[1m{text}\x1b[0m".encode(),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("inventory") / "fleet"

    def read(content):
        path.unlink(missing_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_entries(path)

    return read


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("form", FORMS)
def test_a_saved_file_reads_like_a_clean_one(read, form, save):
    assert [entry.fields for entry in read(SAVES[save](FORMS[form]))] == NODES


@pytest.mark.parametrize(
    "text",
    [
        'WARNING: x\n[\n{"name": "a"}]\n\n{"name": "projects/p/locations/z/nodes/b"}',
        '{"nodes": [\n{"name": "a"},\n{"name": "b"}]}',
        "WARNING: x\n---\nname: a\nWARNING: y\nmore\n---\nname: b\n---\n",
        "nodes:\n- name: a\n- name: b\n",
    ],
)
def test_entries_are_numbered_through_the_whole_file(read, text):
    assert [entry.where for entry in read(text)] == ["entry 1 (a)", "entry 2 (b)"]


@pytest.mark.parametrize("text", ["[]", "{}\n", "nodes: []", "Listed 0 items.\n", "# none\n[]\n"])
def test_the_empty_fleet(read, text):
    assert read(text) == []


@pytest.mark.parametrize(
    "word",
    ["no", "on", "010", "1e3", "1:2:3", "0x1F", "1.10", "2026-01-02", "12", "true", "2x2", "1:20", "="],
)
def test_yaml_does_not_retype_words(read, word):
    [entry] = read(f"name: {word}\nid: {word}\nlabels:\n  {word}: {word}\n  empty:\n  none: null\n")
    assert entry.fields == {"name": word, "id": word, "labels": {word: word, "empty": "", "none": "null"}}


def test_aliases_and_merges_are_followed(read):
    entries = read("- &a {name: a, state: READY}\n- <<: *a\n  name: b\n")
    assert [entry.fields for entry in entries] == [{"name": name, "state": "READY"} for name in "ab"]


def test_the_first_of_several_merged_mappings_wins(read):
    text = "- &c {port: 1}\n- &a {<<: *c}\n- &b {<<: *c, port: 2}\n- <<: [*a, *b]\n- <<: [*b, *a]\n"
    assert [entry.fields["port"] for entry in read(text)] == [1, 1, 2, 1, 2]


def test_an_anchor_may_be_defined_again(read):
    assert [entry.fields["name"] for entry in read("[&a {name: a}, &a {<<: *a, name: b}, *a]")] == list("abb")


def test_a_json_string_keeps_its_commas_and_spaces(read):
    assert read('[{"id": "\\",]\xa0"},]')[0].fields == {"id": '",]\xa0'}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(9))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))
MERGES = "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(99))
REFUSED = {
    "empty": ("", None, "is empty"),
    "notice-alone": (UPDATES, None, "is empty"),
    "separator-alone": ("---\n# nothing\n", None, "is empty"),
    "table": ("WARNING: x\nNAME  ZONE  STATUS\na  z  READY\n", 2, "--format=json"),
    "names-after-none": ("Listed 0 items.\ntpu-1\n", 2, "neither"),
    "cloud-shell-table": ("NAME: a\nZONE: z\nSTATUS: READY\n", 1, "--format=json"),
    "error": (f"ERROR: (gcloud.compute) PERMISSION_DENIED: {SECRET}\n", 1, "gcloud (PERMISSION_DENIED)"),
    "error-after-empty": ("[]\nERROR: (gcloud.compute) failed\n", 2, "error from gcloud"),
    "error-after-notice": ("Listed 0 items.\n\x1b[31mERROR:\x1b[0m (gcloud) x\n", 2, "error from gcloud"),
    "error-in-powershell": ("gcloud.cmd : ERROR: (gcloud.compute) x\n[]\n", 1, "error from gcloud"),
    "no-gcloud": ("[]\nbash: gcloud: command not found\n", 2, "error from gcloud"),
    "api-error": (f'{{"error": {{"message": "{SECRET}"}}}}', 1, "error from the API"),
    "partial": ("WARNING: Some locations are unreachable.\n[]\n", 1, "incomplete"),
    "page": ('{"nodes": [], "nextPageToken": "x"}', 1, "one page"),
    "unreachable": ("unreachable: [z]\n", 1, "unreachable"),
    "bare-nodes": ("nodes:\n", 1, "not a list"),
    "cut-json": ('[\n{"name": "a"},\n', 3, "cut off"),
    "cut-json-string": ('[\n{"name": "a', 2, "cut off"),
    "comma-alone": ('{"nodes": [,]}', 1, "not valid JSON"),
    "bad-json": (f'[\n{{"a": 1\n"b": "{SECRET}"}}]', 3, "not valid JSON"),
    "commented-json": ('{"name": "a", /* x */ "state": "STOPPED"}', 1, "not valid JSON"),
    "bad-yaml": (f"name: a\n\tkey: {SECRET}\n", 2, "a tab"),
    "no-break-space": ("name: a\nstate:\xa0STOPPED\nid: 1\n", 2, "no-break space"),
    "open-quote": (f"name: a\nkey: '{SECRET}\n\nmore\n", 2, "not valid YAML"),
    "two-describes": ("name: a\nstate: READY\nname: b\nstate: READY\n", 3, "---"),
    "json-key-twice": ('{"name": "a",\n"name": "b"}', 1, "twice"),
    "json-inner-key-twice": ('[\n{"name": "a", "name": "b"}]', "entry 1 (b)", "twice"),
    "prose": (f"{SECRET} {SECRET}\n", 1, "neither"),
    "names-alone": (f'["{SECRET}"]', "entry 1", "not a TPU"),
    "tag": (f"name: !{SECRET} a\n", 1, "tag"),
    "template": ("name: {{ name }}\n", 1, "not text"),
    "number-alias-as-key": ("name: a\nport: &p 1\nlabels: {*p : x}\n", 2, "not text"),
    "control": ("name: a\nid: \x07\n", 2, "control character"),
    "mixed-encodings": (b"[]\n" + "[]".encode("utf-16-le"), 2, "mixes encodings"),
    "long-number": (f'{{"id": {"1" * 5000}}}', 1, "digits"),
    "deep-json": ('{"a":' * 100_000, 1, "nested"),
    "deep-valid-json": ('{"a":' + "[" * 50 + "]" * 50 + "}", "entry 1", "nested"),
    "deep-yaml": ("a: " + "[" * 100_000, 1, "nested"),
    "deep-yaml-blocks": ("- " * 100_000, 1, "nested"),
    "deep-aliases": (TOWER, "entry 1", "nested"),
    "alias-bomb": (BOMB, 7, "aliases expand"),
    "merge-bomb": (MERGES, 18, "aliases expand"),
    "merge-of-text": ("name: a\n<<: b\n", 1, "`<<`"),
    "alias-loop": (f"a: &{SECRET} [*{SECRET}]", 1, "alias"),
    "many-values": ("[" + "{}," * MAX_VALUES, None, "keys and values"),
    "many-lines": ("\n" * (MAX_LINES + 1), None, "lines"),
    "long-yaml-list": ("- {}\n" * 2 * MAX_TPUS, MAX_TPUS + 1, "TPUs"),
    "many-tpus": ('{"name": "a"}\n' * (MAX_TPUS + 1), MAX_TPUS + 1, "TPUs"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_file_place_and_cause_and_no_secret(read, case):
    content, place, cause = REFUSED[case]
    place = f"line {place}" if isinstance(place, int) else place
    with pytest.raises(SourceError) as caught:
        read(content)
    where, _, words = str(caught.value).partition(": ")
    assert where.endswith(f"fleet, {place}" if place else "fleet")
    assert cause in words
    assert SECRET not in words


def test_only_a_regular_file_within_the_limit_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    with (tmp_path / "big").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    causes = {
        "pipe": "a pipe",
        ".": "a folder",
        "big": "32 MiB",
        "absent": "no such",
        "loop": "cannot be read",
    }
    for name, cause in causes.items():
        with pytest.raises(SourceError, match=cause):
            read_entries(tmp_path / name)


@given(
    st.dictionaries(st.text("abno01:.e-", min_size=1), st.text(st.characters(codec="utf-8"))),
    st.sampled_from([json.dumps, yaml.safe_dump]),
)
def test_any_labels_survive(read, labels, dump):
    node = {"name": "a", "labels": labels}
    assert [entry.fields for entry in read(dump(node))] == [node]
