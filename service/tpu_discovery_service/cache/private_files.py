"""Files that only this user can read, and that are whole or absent whenever the process is killed."""

import contextlib
import os
import stat
import tempfile
import time
from pathlib import Path

_MAX_BYTES = 256 * 2**20
_ABANDONED_AFTER = 60  # seconds; a younger draft may be another replica's


def write(path: Path, data: bytes, *, durable: bool) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.stem}.", suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(draft, path)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise


def read(path: Path) -> bytes:
    """Raises ValueError for a file that another user could have written."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
            raise ValueError("it is not a regular file of a plausible size")
        if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
            raise ValueError("another user could have written it")
        return file.read()


def identity(path: Path) -> tuple[int, int, int] | None:
    """Differs once the file has been replaced or edited."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def destroy(path: Path) -> None:
    try:
        path.unlink()
    except PermissionError:  # the folder is not writable, but the file may be
        os.truncate(path, 0)


def remove_drafts(path: Path) -> None:
    """Those that killed processes left beside this file."""
    with contextlib.suppress(OSError):
        for draft in path.parent.glob(f"{path.stem}.*.tmp"):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()
