"""A program on a pseudo-terminal."""

import contextlib
import os
import pty
import re
import subprocess


class Terminal:
    def __init__(self, *command, **settings):
        self._end, other = pty.openpty()
        streams = {"stdin": other, "stdout": other, "stderr": other, **settings}
        self._process = subprocess.Popen(command, start_new_session=True, **streams)
        os.close(other)
        self._seen = ""

    def type(self, keys):
        os.write(self._end, keys.encode())

    def expect(self, pattern):
        while not (match := re.search(pattern, self._seen)):
            self._seen += os.read(self._end, 4096).decode(errors="replace")
        self._seen = self._seen[match.end() :]
        return match

    def rest(self):
        with contextlib.suppress(OSError):  # how Linux says that the program has ended
            while data := os.read(self._end, 4096):
                self._seen += data.decode()
        return self._seen.replace("\r\n", "\n")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._end)
