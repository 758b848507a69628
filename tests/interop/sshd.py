"""Workers that are real sshd servers on loopback addresses, and an ssh that knows how to log in to them.

Each worker has its own user, mount and process namespaces. So it has its own account, sees only its own
processes, and loses them all when it is switched off.
"""

import contextlib
import os
import shlex
import socket
import subprocess
from pathlib import Path

from tests.interop.machine import run, tool
from tests.running import eventually

USER = "trainer"
_NAMESPACES = ("unshare", "--map-root-user", "--mount-proc", "--pid", "--kill-child")
# sshd needs no privileges to let in the user that it runs as. This shell stays, to reap orphans.
_BOOT = 'mount --bind "$1" /etc/passwd; shift; unshare --map-user=1000 --map-group=1000 "$@"; exit'
_ISOLATED = ("NO_GCE_CHECK", "GCE_METADATA_HOST", "GCE_METADATA_IP")


def new_key(path):
    run(tool("openssh", "ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", path, cwd=path.parent)
    return path


class Host:
    """One sshd, with a host key of its own."""

    def __init__(self, folder, addresses, port, user_key, shell, variables):
        self.home = folder / "home"
        self.home.mkdir(parents=True)
        (folder / "passwd").write_text(f"{USER}:x:1000:1000::{self.home}:{shell}\n")
        self.host_key = new_key(folder / "key").with_suffix(".pub").read_text().split()[1]
        settings = [
            *(f"ListenAddress {address}:{port}" for address in addresses),
            f"HostKey {folder / 'key'}",
            f"AuthorizedKeysFile {user_key}.pub",
            "StrictModes no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "PidFile none",
            "MaxStartups 100",
            "PerSourcePenalties no",
            "SetEnv " + " ".join(f"{name}={value}" for name, value in variables.items()),
        ]
        (folder / "config").write_text("\n".join(settings))
        self._log = folder / "log"
        sshd = (tool("sshd"), "-D", "-e", "-f", folder / "config")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*_NAMESPACES, "sh", "-ec", _BOOT, "sh", folder / "passwd", *sshd],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        eventually(lambda: self.log.count("listening") == len(addresses) or self._process.poll() is not None)
        assert self._process.poll() is None, self.log

    @property
    def log(self):
        return self._log.read_text()

    def processes(self):
        """The name of each live process of a login, by its id outside the namespace."""
        namespace = os.readlink(f"/proc/{self._process.pid}/ns/pid_for_children")
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                line = (folder / "cmdline").read_bytes()
                if os.readlink(folder / "ns/pid") == namespace and line and b"/config" not in line:
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return found

    def switch_off(self):
        self._process.kill()
        self._process.wait()


class Hosts(contextlib.ExitStack):
    """Hosts that share a port, for a `with` block. Put `path` in PATH to get an ssh that reads `config`."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._started = folder, 0
        (folder / "bin").mkdir(parents=True)
        self.key = new_key(folder / "key")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.known_hosts, self.config = folder / "known_hosts", folder / "config"
        self.configure()
        # ssh finds its config by the account's home, whatever HOME says.
        line = shlex.join(map(str, (tool("openssh", "ssh"), "-F", self.config)))
        (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        (folder / "bin/ssh").chmod(0o755)
        self.path = f"{folder / 'bin'}:{os.environ['PATH']}"

    def configure(self, *lines, without=()):
        """Write the user's ssh config, with these lines first, and without those keywords."""
        own = (
            f"User {USER}",
            f"Port {self.port}",
            f"IdentityFile {self.key}",
            "IdentityAgent none",
            f"UserKnownHostsFile {self.known_hosts}",
            "GlobalKnownHostsFile /dev/null",
        )
        kept = (line for line in own if not line.startswith(without))
        self.config.write_text("\n".join([*lines, "Host *", *kept, ""]))

    def start(self, *addresses, shell="/bin/bash", **variables):
        assert all(address.startswith("127.0.0.") for address in addresses)
        self._started += 1
        variables = {name: os.environ[name] for name in _ISOLATED} | variables
        host = Host(self._folder / f"host-{self._started}", addresses, self.port, self.key, shell, variables)
        self.callback(host.switch_off)
        return host

    def is_off(self, address):
        with socket.socket() as probe:
            return probe.connect_ex((address, self.port)) != 0
