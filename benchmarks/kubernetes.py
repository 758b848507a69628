"""10,000 TPU pods in a real API server: memory, and the time from a change to its answer."""

import http.client
import json
import ssl
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from tests.interop import kube_objects as kube
from tests.interop.kube import ApiServer
from tests.running import eventually, fetch

from .processes import service
from .rounds import Figures

_JOBS, _WORKERS, _CHANGES = 625, 16, 40
_PODS = "/api/v1/namespaces/default/pods"
# With the server's own additions, these bring a pod to the size of a real one.
_VARIABLES = {f"TRAINING_SETTING_{number}": "v" * 80 for number in range(40)}


def measure() -> Figures:
    with tempfile.TemporaryDirectory() as folder, ApiServer(Path(folder)) as apiserver:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(partial(_run_job, apiserver), range(_JOBS)))
        kubeconfig = apiserver.kubeconfig(Path(folder, "config"), {"token": kube.reader_token(apiserver)})
        with service("--kubeconfig", kubeconfig, "--state-dir", Path(folder, "state")) as replica:
            paths = [f"/tpus/job-{number}/endpoints" for number in range(_JOBS)]
            assert {fetch(replica.url, path).status for path in ["/tpus", *paths]} == {200}
            delays = [_delay(apiserver, replica.url, number) for number in range(_CHANGES)]
            return {
                "one pod's JSON, kB": len(apiserver.request("GET", f"{_PODS}/job-0-0-a").body) / 1000,
                "start to ready, s": replica.seconds_to_ready,
                "change to answer, median ms": 1000 * statistics.median(delays),
                "change to answer, longest ms": 1000 * max(delays),
                "peak MB": replica.peak_megabytes(),
            }


def _run_job(apiserver: ApiServer, number: int) -> None:
    """On one connection, since a handshake costs more than a pod."""
    tls = ssl.create_default_context(cafile=apiserver.ca_file)
    with closing(http.client.HTTPSConnection("127.0.0.1", apiserver.port, context=tls)) as connection:

        def send(method: str, path: str, body: object, kind: str = "json") -> dict:
            headers = {
                "Authorization": f"Bearer {apiserver.admin_token}",
                "Content-Type": f"application/{kind}",
            }
            connection.request(method, path, json.dumps(body), headers)
            response = connection.getresponse()
            assert response.status < 300, response.read()
            return json.load(response)

        job = send("POST", "/apis/batch/v1/namespaces/default/jobs", kube.job(f"job-{number}", _WORKERS))
        for index in range(_WORKERS):
            pod = send("POST", _PODS, kube.job_pod(job, index, env=_VARIABLES))
            pod["status"] |= {"phase": "Running", "podIP": f"192.0.2.{index + 1}"}
            send("PUT", f"{_PODS}/{pod['metadata']['name']}/status", pod)


def _delay(apiserver: ApiServer, url: str, number: int) -> float:
    """From before the write is sent, so the API server's own time counts."""
    began = time.monotonic()
    apiserver.call("PATCH", f"{_PODS}/job-{number}-0-a/status", {"status": {"phase": "Failed"}})
    eventually(lambda: fetch(url, f"/tpus/job-{number}/endpoints").status == 409)
    return time.monotonic() - began
