"""A token file, a key file or a log that hangs holds up no answer and no refresh."""

import fcntl
import json
import os
import subprocess
import sys
import threading

import trustme

from tests.running import COMMAND, Service, eventually, fetch
from tests.service.rig import PROJECT, cloud_source, node_name
from tpu_discovery import Client
from tpu_discovery_service.front.access import AcceptedTokens, AccessControl


class HangingPath:
    """Opening it blocks while `working` is clear."""

    def __init__(self, path):
        self.path, self.stuck, self.working = path, [], threading.Event()
        self.working.set()

    def __fspath__(self):
        if not self.working.is_set():
            self.stuck.append(threading.current_thread())
            self.working.wait(100)
        return str(self.path)


def test_a_token_file_that_hangs(emulator, start, tmp_path, caplog):
    (file := tmp_path / "tokens").write_text("first")
    path = HangingPath(file)
    access = AccessControl(AcceptedTokens(path))
    rig = start(cloud_source(emulator.grpc_url), access=access).refresh()

    def status(token):
        return rig.get("/tpus", headers={"Authorization": f"Bearer {token}"}).status

    path.working.clear()
    try:
        eventually(lambda: path.stuck)
        file.write_text("second")
        assert (status("first"), status("second")) == (200, 401)
        for _ in range(20):
            access.tick()
        assert (len(path.stuck), caplog.text.count("has stalled")) == (1, 1)
    finally:
        path.working.set()
    eventually(lambda: (status("first"), status("second")) == (401, 200))


def test_a_key_file_that_hangs(tmp_path):
    authority, ca, cert, key = trustme.CA(), tmp_path / "ca", tmp_path / "cert", tmp_path / "key"
    authority.cert_pem.write_to_path(ca)
    leaf = authority.issue_cert("127.0.0.1")
    leaf.cert_chain_pems[0].write_to_path(cert)
    leaf.private_key_pem.write_to_path(key)

    def writer():
        try:
            return os.open(key, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:  # no one is reading yet
            return None

    with Service("--demo", "--tls-cert", cert, "--tls-key", key) as service:
        os.mkfifo(tmp_path / "pipe")
        (tmp_path / "pipe").replace(key)
        with open(eventually(writer), "wb"), Client(service.url, ca_file=ca, timeout=20) as client:
            assert client.master("demo-v4-32")
            assert len(service.events("listening")) == 1


def test_a_log_that_hangs(emulator, cloud):
    flags = ("--project", PROJECT, "--api-endpoint", emulator.url, "--refresh", "0.05", "--log-requests")
    reader, writer = os.pipe()
    room = fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096) if hasattr(fcntl, "F_SETPIPE_SZ") else 65536
    command = [COMMAND, "serve", "--bind", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stderr=writer) as process, open(reader) as log:
        os.close(writer)
        try:
            url = next(line["url"] for line in map(json.loads, log) if line.get("event") == "listening")
            eventually(lambda: fetch(url, "/readyz").status == 200)
            names = [f"tpu-{number}" for number in range(room // 100)]  # each takes two longer lines
            for name in names:
                cloud.create(node_name(name))
            eventually(lambda: len(fetch(url, "/tpus").json["tpus"]) == len(names))
            for name in names[:2]:
                cloud.preempt(node_name(name))
                eventually(lambda name=name: fetch(url, f"/tpus/{name}/master").status == 410)
        finally:
            process.terminate()
        assert [json.loads(line).get("event") for line in log].count("tpu_appeared") == len(names)


def test_a_log_that_cannot_keep_up_says_what_it_lost():
    program = """if True:
        import logging, threading
        from tpu_discovery_service.serve import logs

        logs.configure()
        (stream,) = logging.root.handlers
        logs.write_in_background()
        stream.addFilter(lambda record: record.msg != "filler")
        with stream.lock:
            logging.warning("first")
            for _ in range(60_000):
                logging.warning("filler")
        threading.Event().wait()
    """
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        try:
            first, second = (json.loads(process.stderr.readline()) for _ in range(2))
        finally:
            process.kill()
    assert (first["message"], second["event"]) == ("first", "lines_left_out")
    assert second["count"] in (10_000, 10_001)  # the first line may not have left the queue
