"""The variables for each framework, and the inherited ones that have to go."""

import json
import subprocess

import pytest

from tpu_discovery import InvalidRequest
from tpu_discovery._rules.frameworks import FRAMEWORKS, shell, variables

ENDPOINTS = ["192.0.2.9:8470", "192.0.2.3:8470", "192.0.2.7:8471", "192.0.2.5:8470", "192.0.2.4:8470"]
PAIR = ENDPOINTS[:2]
SLICE = {"TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "192.0.2.9,192.0.2.3"}


def test_jax():
    assert variables("jax", PAIR, [2], 1) == {
        "JAX_COORDINATOR_ADDRESS": "192.0.2.9:8482",
        "TPU_DISCOVERY_PROCESS_COUNT": "2",
        "TPU_DISCOVERY_PROCESS_ID": "1",
        **SLICE,
    }


def test_torch():
    assert variables("torch", PAIR, [], 1, coordinator_port=7) == {
        "PET_NNODES": "2",
        "PET_NODE_RANK": "1",
        "PET_RDZV_BACKEND": "static",
        "PET_MASTER_ADDR": "192.0.2.9",
        "PET_MASTER_PORT": "7",
        **SLICE,
    }


def test_tensorflow():
    ((name, config),) = variables("tensorflow", ENDPOINTS, [5], 2).items()
    assert name == "TF_CONFIG"
    assert json.loads(config) == {"cluster": {"worker": ENDPOINTS}, "task": {"type": "worker", "index": 2}}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_several_slices_get_the_megascale_variables(framework):
    found = variables(framework, ENDPOINTS, [2, 3], 3, megascale_port=9)
    assert {name: value for name, value in found.items() if name.startswith("MEGASCALE_")} == {
        "MEGASCALE_COORDINATOR_ADDRESS": "192.0.2.9",
        "MEGASCALE_PORT": "9",
        "MEGASCALE_NUM_SLICES": "2",
        "MEGASCALE_SLICE_ID": "1",
    }


def test_ids_and_hosts_are_per_slice_and_ranks_are_not():
    found = variables("jax", ENDPOINTS, [2, 3], 3)
    assert (found["TPU_WORKER_ID"], found["TPU_WORKER_HOSTNAMES"]) == ("1", "192.0.2.7,192.0.2.5,192.0.2.4")
    assert (found["TPU_DISCOVERY_PROCESS_ID"], found["TPU_DISCOVERY_PROCESS_COUNT"]) == ("3", "5")


def test_ipv6_is_bracketed_only_before_a_port():
    found = variables("jax", ["[2001:db8::1]:8470"], [1], 0)
    assert found["JAX_COORDINATOR_ADDRESS"] == "[2001:db8::1]:8482"
    assert found["TPU_WORKER_HOSTNAMES"] == "2001:db8::1"


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_largest_pod_fits_in_a_variable(framework):
    endpoints = [f"[2001:db8:aaaa:bbbb:cccc:dddd:eeee:{0x1000 + n:x}]:8470" for n in range(2304)]
    assert max(map(len, variables(framework, endpoints, [2304], 2303).values())) < 128 * 1024 - 64


@pytest.mark.parametrize(
    ("framework", "rank", "ports", "fix"),
    [
        ("keras", 0, {}, "Use jax or torch or tensorflow"),
        ("jax", 2, {}, "Give 0 to 1"),
        ("jax", -1, {}, "Give 0 to 1"),
        ("jax", True, {}, "whole number"),
        ("jax", 0, {"coordinator_port": 0}, "coordinator_port is 0"),
        ("jax", 0, {"megascale_port": 65536}, "megascale_port is 65536"),
        ("tensorflow", 0, {"coordinator_port": 1}, "with port"),
    ],
)
def test_errors_name_the_fix(framework, rank, ports, fix):
    with pytest.raises(InvalidRequest, match=fix):
        variables(framework, PAIR, [2], rank, **ports)


@pytest.mark.parametrize("value", ["", "a b", "it's", '"$(echo no)" `echo no` $HOME \\ * ; ~', "a\nb"])
def test_a_shell_reads_back_any_value(value):
    script = shell({"VALUE": value}) + "exec printenv VALUE"
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{value}\n"


@pytest.mark.parametrize(
    ("framework", "name", "value", "unset"),
    [
        ("jax", "MEGASCALE_PORT", "4", True),
        ("jax", "MEGASCALE_TRANSPORT_TYPE", "grpc", False),
        ("torch", "TPU_DISCOVERY_PROCESS_ID", "0", True),
        ("jax", "TPU_DISCOVERY_PROCESS_ID", "0", False),
        ("torch", "PET_RDZV_ENDPOINT", "elsewhere:1", True),
        ("torch", "PET_NPROC_PER_NODE", "4", False),
        ("torch", "CLOUD_TPU_TASK_ID", "0", True),
        ("torch", "CLOUD_TPU_TASK_ID", "1", False),
        ("jax", "TPU_PROCESS_ADDRESSES", "192.0.2.9:8476,192.0.2.9:8477,192.0.2.3:8476", False),
        ("jax", "TPU_PROCESS_ADDRESSES", "job-0.job:8471,job-1.job:8471", False),
        ("jax", "TPU_PROCESS_ADDRESSES", "192.0.2.3:8471,192.0.2.9:8471", True),
        ("jax", "TPU_PROCESS_ADDRESSES", "job-0.job:8471", True),
        ("jax", "TPU_PROCESS_ADDRESSES", "local", True),
    ],
)
def test_which_inherited_variables_are_unset(cli, setenv, framework, name, value, unset):
    setenv({name: value})
    pair = ",".join(f"grpc://{each}" for each in PAIR)
    _, output, errors = cli("env", pair, "--framework", framework, "--rank", "1")
    assert (f"unset {name}\n" in output, "(now unset)" in errors) == (unset, unset)
