"""The real nginx, with the configuration and the service's flags that docs/deployment.md shows."""

import getpass
import grp
import os
import re
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.interop.machine import ROOT, run, tool
from tests.running import eventually

_PAGE = (ROOT / "docs/deployment.md").read_text()
FLAGS = re.search(r"^tpu-discovery serve .* (--path-prefix .*)", _PAGE, re.MULTILINE)[1].split()
PREFIX = FLAGS[1]


@dataclass
class Proxy:
    url: str
    """With the prefix."""
    certificate: Path


@contextmanager
def nginx(service, folder, changes=None):
    """`changes` maps text of the documented configuration to what replaces it."""
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key"
    subject = "-subj /CN=proxy -addext subjectAltName=IP:127.0.0.1"
    run(*f"openssl req -x509 {key} {subject} -out tls.crt".split(), cwd=folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shown = re.search(r"```nginx\n(.*?)```", _PAGE, re.DOTALL)[1]
    local = {
        "127.0.0.1:8400": service.url.removeprefix("http://"),
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/nginx": str(folder),
    }
    for old, new in (local | (changes or {})).items():
        assert old in shown
        shown = shown.replace(old, new)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};"
        f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        f"http {{ access_log off; {paths} proxy_cache_path {folder}/cache keys_zone=site:1m; {shown} }}"
    )
    with subprocess.Popen(
        [tool("nginx"), "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf"]
    ) as server:
        try:
            eventually(
                lambda: (folder / "pid").exists() or server.poll() is not None
            )  # written once it listens
            assert server.poll() is None
            yield Proxy(f"https://127.0.0.1:{port}{PREFIX}", folder / "tls.crt")
        finally:
            server.kill()
