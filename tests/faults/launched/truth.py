"""What a TPU's programs did, by their own record, and the rules that it must keep.

The programs and the suite append to one file, so its order is the order of events, and no clock is needed.
"""

import re
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass

MAIN = "main"  # any other job is a rival


@dataclass
class Program:
    pid: int
    job: str
    rank: int
    address: str
    daemon: int
    lines: int = 0
    ended: bool = False
    cut_off: bool = False
    """Its worker lost power while it ran, and with that what the program had just printed."""
    erased: bool = False
    """Its worker's disk is gone."""


class Truth:
    def __init__(self, path):
        path.touch()
        self.path = path
        self.programs = {}
        self.violations = {}  # the first example of each rule
        self.on_loss_calls = 0
        self._read = 0
        self._lock = threading.Lock()
        self._latest = {}  # by address
        self._starts = Counter()  # by job and rank
        self._allowed = defaultdict(lambda: 1)
        self._may_stop = self._cancelled = False

    def note(self, *words):
        with self.path.open("a") as file:
            print(" ".join(map(str, words)), file=file)
        self.update()

    def update(self):
        with self._lock, self.path.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read += len(line)
                event, *words = line.decode().split()
                getattr(self, f"_on_{event}")(*words)

    def broke(self, rule, example):
        self.violations.setdefault(rule, str(example))

    def of(self, job):
        return [each for each in list(self.programs.values()) if each.job == job]

    def running(self):
        return [each for each in self.of(MAIN) if not (each.ended or each.cut_off)]

    def check_output(self, who, text, whole):
        """Any output has each program's lines from its first, once each. It has all of those in `whole`."""
        shown = lines_in(text)
        for pid, numbers in shown.items():
            if len(set(numbers)) < len(numbers):
                self.broke("line_repeated", f"{who} shows {Counter(numbers).most_common(1)} of {pid}")
            elif numbers != list(range(1, len(numbers) + 1)):
                self.broke("line_lost", f"{who} shows {numbers} of {pid}")
        for each in whole:
            printed = each.lines - (not each.ended)  # a line is recorded before it is printed
            if not (each.cut_off or each.erased) and len(shown[each.pid]) < printed:
                self.broke("line_lost", f"{who} shows {len(shown[each.pid])} lines of {each}")

    # What programs write.

    def _on_start(self, pid, job, rank, address, daemon):
        program = Program(int(pid), job, int(rank), address, int(daemon))
        self.programs[pid] = self._latest[address] = program
        self._starts[job, rank] += 1
        if self._starts[job, rank] > self._allowed[job, rank]:
            self.broke("ran_without_cause", program)
        self._note_life(program)

    def _on_line(self, pid):
        self.programs[pid].lines += 1
        self._note_life(self.programs[pid])

    def _on_term(self, pid):
        if not (self._may_stop and self.programs[pid].job == MAIN):
            self.broke("stopped_without_cause", self.programs[pid])

    def _on_end(self, pid):
        self.programs[pid].ended = True
        self._note_life(self.programs[pid])

    def _on_asked(self):
        self.on_loss_calls += 1

    def _note_life(self, program):
        if (latest := self._latest[program.address]) is not program:
            self.broke("two_at_once", f"{program} and {latest}")
        if self._cancelled and program.job == MAIN:
            self.broke("outlived_cancel", program)

    # What the suite writes.

    def _on_cause(self, restarts, workers):
        """The job may now be stopped, and each worker may start it this many times more."""
        self._may_stop = True
        for rank in range(int(workers)):
            self._allowed[MAIN, str(rank)] += int(restarts)

    def _on_steady(self):
        """The job runs on every worker, so the causes so far excuse nothing more."""
        self._may_stop = False
        self._allowed.update(self._starts)

    def _on_off(self, address):
        for each in self.programs.values():
            each.cut_off |= each.address == address and not each.ended

    def _on_erased(self):
        for each in self.programs.values():
            each.erased = True

    def _on_cancelled(self):
        self._cancelled = True

    def _on_fault(self, _name):
        """It is there for whoever reads a failed run's record."""


def lines_in(text):
    """Return the numbers of the whole lines, by process."""
    shown = defaultdict(list)
    for pid, number in re.findall(r"^\S+: +(\d+) (\d+)\.$", text, re.M):
        shown[int(pid)].append(int(number))
    return shown
