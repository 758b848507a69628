"""Command lines for the system's ssh. It takes the first value of an option, so the user's come first."""

import math
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tpu_discovery import DiscoveryError, InvalidRequest
from tpu_discovery._jobs import FoundJob, JobWorker
from tpu_discovery._rules.ssh import check_user

FAILED = 255  # the exit status of ssh itself

_HANDSHAKE_SECONDS = 20
_LOGIN_RETRIES = {"ConnectionAttempts": 10, "ConnectTimeout": 5}  # attempts are a second apart
_UNSET = {"HostKeyAlias": None, "ConnectTimeout": "none", "ConnectionAttempts": "1"}  # as `ssh -G` shows it
_UNATTENDED = (
    "BatchMode=yes",
    "LogLevel=ERROR",  # a failure's cause is read from what ssh says
    "RequestTTY=no",
    "RemoteCommand=none",
    "UpdateHostKeys=no",  # it rewrites known_hosts, to which other workers' ssh are appending
)


@dataclass(frozen=True)
class SshFailure:
    """Why a try to log in failed, with the likely cause and the fix. If `final`, trying again cannot help."""

    message: str
    final: bool = False


class Access:
    """The way in to one TPU's workers. Each worker's methods are called by a thread of its own."""

    def __init__(self, ssh: "Ssh") -> None:
        self._ssh = ssh

    def line(self, worker: JobWorker, command: str, silence: float) -> list[str]:
        """Return the line for the next try. ssh gives up on a link that is silent for `silence` seconds."""
        return [*self._ssh.shell(worker, silence)[:-1], command]

    def explain(self, worker: JobWorker, said: str) -> SshFailure:
        """Learn from a try that ended with ssh's own status, before the command had answered."""
        return SshFailure(said, final="Host key verification failed" in said)


class Ssh:
    """Each line takes a run of `ssh -G`, since each worker has its own settings. Threads may share this."""

    def __init__(self, user: str | None, options: Sequence[str]) -> None:
        program = shutil.which("ssh")
        if program is None:
            raise DiscoveryError("There is no ssh on PATH. Install OpenSSH's client.")
        self._start = [program, *(["-l", user] if check_user(user) and user else []), *_flags(options)]

    def access(self, job: FoundJob) -> Access:
        return Access(self)

    def login(self, worker: JobWorker, command: Sequence[str]) -> list[str]:
        """Return the line for a person's session. ssh retries only the connection, never the command."""
        start = [*self._start, *_flags(["RemoteCommand=none"] if command else [])]
        end = ["--", worker.address, *([shlex.join(command)] if command else [])]
        theirs = _settings(start, end)
        # ssh does not retry through a jump host, where the timeout would cut short a prompt.
        retries = {} if theirs.keys() & {"proxyjump", "proxycommand"} else _LOGIN_RETRIES
        return [*start, *_flags(_options(worker, theirs, retries)), *end]

    def shell(self, worker: JobWorker, heartbeat_timeout: float) -> list[str]:
        """Return the line for a POSIX shell that reads a script, whatever the user's login shell is."""
        start, end = [*self._start, *_flags(_UNATTENDED)], ["--", worker.address, "exec sh -s"]
        theirs = _settings(start, end)
        options = _options(worker, theirs, {"ConnectTimeout": _HANDSHAKE_SECONDS})
        return [*start, *_flags([*options, *_keep_alive(theirs, heartbeat_timeout)]), *end]


def _settings(start: Sequence[str], end: Sequence[str]) -> dict[str, str]:
    """Return what the user's config says for this command line, by lower-case keyword. This dials nothing."""
    line = [*start, "-G", *end]
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)
    if done.returncode:
        raise InvalidRequest(
            f"ssh rejects its options ({done.stderr.strip()}). Check -o and your ssh config."
        )
    return dict(each.partition(" ")[::2] for each in done.stdout.splitlines())


def _options(worker: JobWorker, theirs: Mapping[str, str], timeouts: Mapping[str, int]) -> list[str]:
    """Return our defaults for what the user has not set. Of their settings, only unsafe ones are replaced."""
    defaults = {"HostKeyAlias": worker.host_key_alias, **timeouts}
    options = [f"{key}={value}" for key, value in defaults.items() if theirs.get(key.lower()) == _UNSET[key]]
    if theirs.get("stricthostkeychecking") != "true":  # `ask` is ssh's default, and `no` takes a changed key
        options += ["StrictHostKeyChecking=accept-new", "CheckHostIP=no"]
    return [*options, "ControlPath=none"]  # a shared connection is found by address: the last TPU's, maybe


def _keep_alive(theirs: Mapping[str, str], heartbeat_timeout: float) -> list[str]:
    """The user may probe more often, as a NAT may need. How long a silence may last is the job's setting."""
    longest = math.ceil(heartbeat_timeout / 4)
    interval = min(int(theirs.get("serveraliveinterval", 0)) or longest, longest)
    return [f"ServerAliveInterval={interval}", f"ServerAliveCountMax={math.ceil(4 * longest / interval) - 1}"]


def _flags(options: Sequence[str]) -> list[str]:
    return [word for option in options for word in ("-o", option)]
