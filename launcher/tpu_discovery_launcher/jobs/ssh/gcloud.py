"""What gcloud has that plain ssh lacks: its key, the OS Login name, and tunnels through IAP."""

import getpass
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tpu_discovery import DiscoveryError, InvalidRequest
from tpu_discovery._rules import terminal
from tpu_discovery._rules.ssh import check_user

from .client import Client

_PROFILE_SECONDS = 20
_PRODUCT_NAME = Path("/sys/class/dmi/id/product_name")


def key_file() -> Path:
    return Path(os.path.expanduser("~/.ssh/google_compute_engine"))


def metadata_line(user: str | None, *, make_key: bool) -> str | None:
    """Return the line of `ssh-keys` that lets `run` in. Return None if there is no key, and none is made."""
    user, key = user or _default_user(), key_file()
    public = key.with_suffix(".pub")
    try:
        if not key.exists():
            if not make_key:
                return None
            _make_key(key, user)
        text = public.read_text("latin-1") if public.exists() else _keygen("-y", "-P", "", "-f", key)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.stderr.strip()
        raise InvalidRequest(
            f"Cannot get the public key of {key} ({cause}). Check it and ssh-keygen, or give --no-ssh-key."
        ) from error
    if not (found := re.match(r"\s*((?:ssh|ecdsa|sk)-[\w@.-]+) +(AAAA[A-Za-z0-9+/=]+)", text)):
        raise InvalidRequest(f"{public} is not a public key. Remove it, or give --no-ssh-key.")
    return f"{user}:{found[1]} {found[2]} {user}"  # gcloud looks for exactly this, before it adds its own


def has_default_credentials() -> bool:
    """Whether Google's libraries are likely to find any. Their own search waits for the metadata server."""
    return bool(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")) or _has(
        "application_default_credentials.json"
    )


def os_login_name(project: str) -> str | None:
    """Return the name that gcloud would log in with, if its account has one. This changes nothing."""
    program = shutil.which("gcloud")
    if not (
        program and (_has("credentials.db") or any(name.startswith("CLOUDSDK_AUTH_") for name in os.environ))
    ):
        return None
    line = [
        program,
        "compute",
        "os-login",
        "describe-profile",
        f"--project={project}",
        "--format=json",
        "--quiet",
    ]
    with suppress(OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError, InvalidRequest):
        printed = subprocess.check_output(
            line,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "CLOUDSDK_CORE_SHOULD_PROMPT_TO_ENABLE_API": "false"},
            timeout=_PROFILE_SECONDS,
        )
        accounts = json.loads(printed)["posixAccounts"]
        return check_user(next((each for each in accounts if each.get("primary")), accounts[0])["username"])
    return None


def tunnel_program() -> str:
    if not (program := shutil.which("gcloud")):
        raise DiscoveryError("--iap needs gcloud, which is not on PATH. Install the Google Cloud CLI.")
    return program


def tunnel(program: str, instance: str, project: str, zone: str) -> str:
    """Return a ProxyCommand. ssh expands `%` in it, and gives it to the user's shell, whichever that is."""
    for name in (instance, project, zone):
        if not re.fullmatch(r"[a-z0-9][a-z0-9.:-]*", name):
            raise InvalidRequest(
                f"{name!r:.80} is not a name of Google's, so IAP cannot reach it. Leave out --iap."
            )
    return (
        f"{shlex.quote(program).replace('%', '%%')} compute start-iap-tunnel {instance} %p --listen-on-stdin "
        f"--project={project} --zone={zone} --verbosity=error --quiet"
    )


def _default_user() -> str:
    """Return the user that ssh would log in as. A new TPU's address is not known, so `Host *` decides."""
    with suppress(DiscoveryError, KeyError, OSError):
        theirs = Client(None, ()).general_settings() if shutil.which("ssh") else {}
        if user := check_user(theirs.get("user") or getpass.getuser()):
            return user
    raise InvalidRequest("Cannot tell which user ssh would log in as. Give --ssh-user, or --no-ssh-key.")


def _make_key(key: Path, user: str) -> None:
    key.parent.mkdir(0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=key.parent) as folder, suppress(FileExistsError):
        _keygen("-q", "-t", "ed25519", "-N", "", "-C", user, "-f", f"{folder}/key")
        os.link(f"{folder}/key", key)  # this fails if another command has just made one
        os.replace(f"{folder}/key.pub", key.with_suffix(".pub"))
        terminal.tell(f"Made the ssh key {key}, with no passphrase. gcloud uses it too.")


def _keygen(*words: str | Path) -> str:
    line = ["ssh-keygen", *words]
    return subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout


def _has(credentials: str) -> bool:
    """Whether gcloud has saved this file, or this is a VM of Google's, which needs none."""
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    if os.path.exists(os.path.join(folder, credentials)):
        return True
    with suppress(OSError):
        return os.environ.get("NO_GCE_CHECK") != "true" and _PRODUCT_NAME.read_bytes().startswith(b"Google")
    return False
