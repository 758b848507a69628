"""The command's flags. Importing this is cheap, since the command line loads it for its help."""

from __future__ import annotations

import argparse
from typing import NamedTuple


class Flag(NamedTuple):
    name: str
    metavar: str | None
    """None for a switch."""
    help: str
    default: str | None = None
    repeats: bool = False

    @property
    def variable(self) -> str:
        return f"TPU_DISCOVERY_{self.name.upper().replace('-', '_')}"


FLAGS = (
    Flag("project", "PROJECT", "list this project's TPUs through the Cloud TPU API", repeats=True),
    Flag("zone", "ZONE", "list only this zone of each project (default: every zone)", repeats=True),
    Flag("inventory", "FILE", "serve what gcloud's list or describe printed, as JSON or YAML", repeats=True),
    Flag("kubeconfig", "FILE", "watch the TPU pods of this file's current cluster", repeats=True),
    Flag("in-cluster", None, "watch the TPU pods of the cluster that the service runs in"),
    Flag("namespace", "NAMESPACE", "watch only this namespace (default: every namespace)", repeats=True),
    Flag("gke-cluster", "[PROJECT/]LOCATION/NAME", "list this cluster's node pools", repeats=True),
    Flag("demo", None, "serve a sample fleet from the built-in emulator"),
    Flag("bind", "HOST:PORT", "where to listen", "127.0.0.1:8400"),
    Flag("token-file", "FILE", "let in callers with one of these bearer tokens, one a line"),
    Flag("allow-network", "CIDR", "let in callers from this network, with no token", repeats=True),
    Flag("trusted-proxy", "CIDR", "believe X-Forwarded-For from this network", repeats=True),
    Flag("tls-cert", "FILE", "serve HTTPS with this PEM certificate chain"),
    Flag("tls-key", "FILE", "the certificate's private key"),
    Flag("allow-unauthenticated", None, "let anyone who can reach a non-loopback --bind read the fleet"),
    Flag("refresh", "SECONDS", "time between listings", "5"),
    Flag("max-stale", "SECONDS", "age past which a listing is no longer served", "300"),
    Flag("upstream-timeout", "SECONDS", "deadline for one whole listing", "20"),
    Flag("state-dir", "DIR", "where listings are saved for a restart (default: ~/.cache/tpu-discovery)"),
    Flag("max-waiters", "N", "most requests that ?wait= may hold at once", "20000"),
    Flag("api-endpoint", "URL", "the Cloud TPU API; http:// (REST) and grpc:// get no credentials"),
    Flag("api-discovery-url", "TEMPLATE", "take the API endpoint from this discovery document"),
)

_EPILOG = """\
Each flag has a variable, such as TPU_DISCOVERY_MAX_STALE. A flag that repeats takes a comma list there.

examples:
  tpu-discovery serve --demo
  tpu-discovery serve --project my-project --zone us-central2-b
  tpu-discovery serve --inventory tpus.yaml
"""


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "serve",
        help="run the service",
        description="Run the service. Give at least one source, such as --project or --demo.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for flag in FLAGS:
        text = (
            flag.help + ("; repeats" * flag.repeats) + (f" (default: {flag.default})" if flag.default else "")
        )
        if flag.metavar:
            parser.add_argument(f"--{flag.name}", action="append", metavar=flag.metavar, help=text)
        else:
            parser.add_argument(f"--{flag.name}", action="append_const", const="true", help=text)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    import os

    from .process import run
    from .settings import read_settings

    run(read_settings(args, os.environ))
    return 0
