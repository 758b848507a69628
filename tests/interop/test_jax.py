"""Real JAX on CPU, one process for each worker."""

import json
import re
import sys

import pytest

from tests.interop.cluster import EXAMPLES, PROGRAMS, Cluster, free_ports, variables
from tests.interop.machine import run

ADDRESSES = ["127.0.0.4", "127.0.0.2", "127.0.0.5", "127.0.0.3"]
PSUM = (PROGRAMS / "gloo_on_loopback.py", EXAMPLES / "jax_psum.py")


@pytest.fixture
def cluster(tmp_path):
    with Cluster("jax", tmp_path) as running:
        yield running


def psum(cluster, *flags, steps=1):
    """What follows the name in `exec`, and the variable that keeps the coordinator on loopback."""
    (port,) = free_ports(1)
    arguments = (*flags, "--coordinator-port", port, "--", cluster.python, *PSUM, steps)
    return arguments, {"JAX_COORDINATOR_BIND_ADDRESS": f"{ADDRESSES[0]}:{port}"}


def assert_summed(jobs):
    count, total = len(jobs), sum(range(1, len(jobs) + 1))
    told = [re.findall(r"^process .*", job.ends(), re.MULTILINE) for job in jobs]
    assert told == [[f"process {rank} of {count}: sum {total}"] for rank in range(count)]


def test_four_workers_sum_and_start_again_with_the_service_stopped(cluster):
    cluster.create("train", *ADDRESSES)
    arguments, env = psum(cluster)
    assert_summed(cluster.exec_on_each(4, "train", *arguments, **env))

    cluster.service.stop()
    own = {"TPU_NAME": "train", "TPU_WORKER_HOSTNAMES": ",".join(ADDRESSES)}
    jobs = cluster.exec_on_each(4, "train", *arguments, **env, **own)
    assert_summed(jobs)
    assert all("Using TPU_WORKER_HOSTNAMES" in job.errors for job in jobs)


def test_two_slices_sum_as_one_job(cluster):
    cluster.create("b", *ADDRESSES[:2])
    cluster.create("a", *ADDRESSES[2:])
    arguments, env = psum(cluster)
    slices = [cluster.exec_on_each(2, "b,a", *arguments, **env, MEGASCALE_SLICE_ID=each) for each in "01"]
    assert_summed(slices[0] + slices[1])


def test_two_slices_that_only_their_variables_join_sum_with_the_service_stopped(cluster):
    cluster.service.stop()
    arguments, env = psum(cluster)
    line = (cluster.python, "-m", "tpu_discovery", "exec", "--framework", "jax", *arguments)
    env |= {"MEGASCALE_COORDINATOR_ADDRESS": f"{ADDRESSES[0]}:8080", "MEGASCALE_NUM_SLICES": "2"}
    slices = [
        {"MEGASCALE_SLICE_ID": str(n), "TPU_WORKER_HOSTNAMES": ",".join(ADDRESSES[2 * n :][:2])}
        for n in (0, 1)
    ]
    assert_summed([cluster.start(*line, **env, **own, TPU_WORKER_ID=n) for own in slices for n in "01"])


def test_two_containers_on_each_of_two_workers_sum(cluster):
    cluster.create("train", *ADDRESSES[:2])
    arguments, env = psum(cluster)
    repeated = ",".join(host for host in ADDRESSES[:2] for _ in range(2))
    assert_summed(cluster.exec_on_each(4, "train", *arguments, **env, TPU_WORKER_HOSTNAMES=repeated))


def test_a_preemption_stops_a_running_job(cluster):
    cluster.create("train", *ADDRESSES[:2])
    arguments, env = psum(cluster, "--stop-on-loss", "--grace", 0.5, steps=10**9)  # JAX catches SIGTERM
    jobs = cluster.exec_on_each(2, "train", *arguments, **env)
    for job in jobs:
        job.says("sum 3")
    cluster.preempt("train")
    for job in jobs:
        job.ends(5)
        assert "PREEMPTED" in job.errors


def test_initialize_needs_no_exec_and_passes_keywords_on(cluster):
    cluster.create("b", ADDRESSES[0])
    cluster.create("a", ADDRESSES[1])
    (port,) = free_ports(1)
    code = (
        "import json, os, sys, tpu_discovery.jax\n"
        "from jax._src.distributed import global_state as state\n"
        "tpu_discovery.jax.initialize(['b', 'a'], rank=int(sys.argv[1]), project='p', wait=60,\n"
        f"    coordinator_port={port}, coordinator_bind_address='{ADDRESSES[0]}:{port}', partition_index=7)\n"
        "told = state.coordinator_address, state.num_processes, state.process_id, state.partition_index\n"
        "print(json.dumps([*told, *map(os.getenv, ['MEGASCALE_SLICE_ID', 'CLOUD_TPU_TASK_ID'])]))\n"
    )
    # JAX's own detection would take these for a Slurm job's, and fail on them.
    slurm = {f"SLURM_{name}": "bad" for name in ("JOB_ID", "STEP_NODELIST", "NTASKS", "PROCID", "LOCALID")}
    jobs = [
        cluster.start(cluster.python, "-c", code, rank, **slurm, CLOUD_TPU_TASK_ID="9") for rank in (0, 1)
    ]
    for rank, job in enumerate(jobs):
        assert json.loads(job.ends()) == [f"{ADDRESSES[0]}:{port}", 2, rank, 7, str(rank), None]


def test_initialize_refuses_before_it_starts_jax(cluster):
    cluster.create("train", *ADDRESSES)
    code = (
        "import jax, tpu_discovery.jax\n"
        "for options in [{'name': 'trian'}, {}, {'rank': 4}, {'process_id': 0}]:\n"
        "    try: tpu_discovery.jax.initialize(**{'name': 'train', **options})\n"
        "    except tpu_discovery.DiscoveryError as error: print(error.code)\n"
        "print(jax.distributed.is_initialized())\n"
    )
    told = cluster.start(cluster.python, "-c", code).ends().split()
    assert told == ["not_found", "ambiguous", "invalid_request", "invalid_request", "False"]


def test_only_its_own_module_imports_jax(cluster):
    job = cluster.start(cluster.python, PROGRAMS / "import_the_rest.py")
    assert {"tpu_discovery._cli", "jax"} & set(job.ends().split()) == {"tpu_discovery._cli"}


def test_a_missing_jax_is_named(tmp_path):
    code = "try: import tpu_discovery.jax\nexcept ImportError as error: print(error)"
    assert "pip install jax" in run(sys.executable, "-S", "-c", code, cwd=tmp_path, env=variables())
