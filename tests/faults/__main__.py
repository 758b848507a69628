"""Run the fault suite: two replicas, their clients and their jobs through one fault after another, and then
launched jobs through several at once.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from . import report
from .bugs import BUGS
from .kinds import KINDS
from .launched import run as launched
from .run import run

_TARGET = 1_000_000  # answers in a full run
_SHORT = (
    "cut_off_page",
    "preempt_while_cut_off",
    "preempt_slice_in_queue_outage",
    "add_external_addresses",
    "delete_between_pages",
    "repair_hosts",
    "rotate_token",
    "kill_worker",
    "restart_in_outage",
)
_LONG = ("outage_past_max_stale", "one_replica_expires", "lose_slice_past_max_stale")
_SHORT_BUG = "failure_resets_age"
_SHORT_JOB_BUGS = ("takes_a_drop_for_a_reboot", "resumes_from_the_start", "stops_only_descendants")
_ROUNDS = 5  # of launched jobs in a full run
_SCRUBBED = ("TPU_", "KUBE", "CLOUD_TPU_", "MEGASCALE_", "GOOGLE_", "GCLOUD_", "CLOUDSDK_")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--short", action="store_true", help="a few faults and one planted bug")
    choice.add_argument(
        "--kind", action="append", choices=KINDS, metavar="KIND", help="only this; may repeat"
    )
    choice.add_argument("--launched", type=int, metavar="ROUNDS", help="only launched jobs, 12 in a round")
    choice.add_argument(
        "--plant", choices=[*BUGS, *launched.BUGS, "all"], help="pass only if this planted bug is caught"
    )
    args = parser.parse_args()
    _close_the_world()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the replicas are stopped too
    sys.stdout.reconfigure(line_buffering=True)
    folder = Path(tempfile.mkdtemp(prefix="tpu-discovery-faults-"))
    print(f"Seed {args.seed}")
    if args.plant:
        passed = [_catches(bug, args.seed, folder) for bug in BUGS if args.plant in (bug, "all")]
        if bugs := [bug for bug in launched.BUGS if args.plant in (bug, "all")]:
            passed.append(launched.catches(bugs, args.seed, folder))
    elif args.launched:
        passed = [launched.holds(args.seed, args.launched, folder)]
    elif args.short:
        passed = [_holds(_shuffled(_SHORT, args.seed), args.seed, folder)]
        passed.append(_catches(_SHORT_BUG, args.seed, folder))
        passed.append(launched.holds(args.seed, 1, folder))
        passed.append(launched.catches(_SHORT_JOB_BUGS, args.seed, folder))
    elif args.kind:
        passed = [_holds(args.kind, args.seed, folder)]
    else:
        kinds = [*KINDS, *(name for name, kind in KINDS.items() if not kind.restarts and name not in _LONG)]
        passed = [_holds(_shuffled(kinds, args.seed), args.seed, folder, _TARGET)]
        passed.append(launched.holds(args.seed, _ROUNDS, folder))
    if not all(passed):
        sys.exit(f"Failed with seed {args.seed}. The logs and answers are in {folder}.")
    shutil.rmtree(folder)


def _shuffled(kinds, seed):
    """Restarts come last, so that both first workers live long enough to show a leak."""
    return sorted(random.Random(seed).sample(list(kinds), len(kinds)), key=lambda kind: KINDS[kind].restarts)


def _holds(kinds, seed, folder, target=1):
    outcome = run(seed, kinds, folder)
    report.print_figures(outcome)
    report.print_violations(outcome)
    for kind in outcome.without_effect:
        print(f"{kind} had no visible effect.")
    if unserved := [asked for asked, count in outcome.symptoms.served.items() if not count]:
        print(f"No call got a 200 for: {', '.join(unserved)}.")
    if too_few := report.answers_in(outcome) < target:
        print(f"That is short of the target of {target:,} answers.")
    return not (outcome.violations or outcome.without_effect or unserved or too_few)


def _catches(name, seed, folder):
    bug = BUGS[name]
    (folder / name).mkdir()
    found = run(seed, bug.kinds, folder / name, name).violations
    print(f"Planted {name}: {'caught' if found[bug.rule] else 'NOT caught'} by {bug.rule}; {dict(found)}")
    return bug.rule in found


def _close_the_world():
    """Hide the machine's TPU variables and credentials from every process of the run."""
    for name in [name for name in os.environ if name.startswith(_SCRUBBED)]:
        del os.environ[name]
    os.environ.update(NO_GCE_CHECK="true", GCE_METADATA_HOST="127.0.0.1:9", GCE_METADATA_IP="127.0.0.1:9")


if __name__ == "__main__":
    main()
