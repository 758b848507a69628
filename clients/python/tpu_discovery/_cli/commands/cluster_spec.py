"""`cluster-spec`: a TPU's TensorFlow ClusterSpec."""

from __future__ import annotations

import argparse

from ..._rules import terminal
from ..._rules.cluster_spec import cluster_spec
from .. import flags, lookup


def add_command(subparsers: flags.Subparsers) -> None:
    summary = "print a TPU's TensorFlow ClusterSpec as JSON"
    group = lookup.add_command(subparsers, "cluster-spec", summary, _run).add_argument_group("jobs")
    group.add_argument(
        "--job-name", default="worker", metavar="JOB", help="the workers' job (default: worker)"
    )
    group.add_argument("--coordinator-name", metavar="JOB", help="add a job of this name for a coordinator")
    group.add_argument("--coordinator-address", metavar="HOST:PORT", help="where that coordinator listens")


def _run(args: argparse.Namespace) -> int:
    coordinator = {"coordinator_name": args.coordinator_name, "coordinator_address": args.coordinator_address}
    cluster_spec((), args.job_name, **coordinator)  # an outage must not hide a bad flag
    terminal.show_json(lookup.resolve(args).cluster_spec(args.job_name, **coordinator))
    return 0
