"""Turns the errors of Google's libraries into a cause and a fix.

An error is classified by its `ErrorInfo`, or by its message if it has none. One that is not recognised gets
no advice, and Google's message is passed on.
"""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto

import requests
from google.api_core import exceptions as api
from google.auth import exceptions as auth
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import ErrorInfo  # type: ignore[import-untyped]

from .. import SourceError
from .endpoint import Endpoint
from .network import grpc_proxy, unusable_authority_variables

MALFORMED = "The API's answer was cut off or malformed. If it lasts, check the API endpoint."
TIMED_OUT = "The API did not answer in time. If it lasts, raise --upstream-timeout."

_LOG_IN = (
    "Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS to a key file, "
    "or run with a service account attached."
)
_SET_QUOTA_PROJECT = (
    "run `gcloud auth application-default set-quota-project {0}`, or set GOOGLE_CLOUD_QUOTA_PROJECT={0}."
)
_ROLES = {
    "tpu.nodes.list": "roles/tpu.viewer",
    "tpu.nodes.get": "roles/tpu.viewer",
    "tpu.operations.get": "roles/tpu.viewer",
    "tpu.nodes.create": "roles/tpu.admin",
    "tpu.nodes.delete": "roles/tpu.admin",
    "iam.serviceAccounts.actAs": "roles/iam.serviceAccountUser",
    "container.clusters.get": "roles/container.clusterViewer",
}
_PERMISSION = r"[a-z]+\.[A-Za-z]+\.[A-Za-z]+"
# Patterns that give the reason of an error that has no ErrorInfo. The first match wins.
_REASON_PATTERNS = {
    "RATE_LIMIT_EXCEEDED": r"(?i)rate ?limit|too many requests|per (minute|second|100 seconds)"
    r"|\AResource has been exhausted \(e\.g\. check quota\)\.\Z",  # a bare 429, which names no quota
    "SERVICE_DISABLED": r"has not been used in project",
    "ACCESS_TOKEN_SCOPE_INSUFFICIENT": r"insufficient authentication scopes",
    "USER_PROJECT_DENIED": r"permission to use project|requires a quota project",
    "SECURITY_POLICY_VIOLATED": r"vpcServiceControls",
    "CONSUMER_INVALID": r"Permission denied on resource project",
    "BILLING_DISABLED": r"requires billing to be enabled",
    "IAM_PERMISSION_DENIED": rf"""(Permission|Required) ['"]{_PERMISSION}['"]""",
    "LOCATION_POLICY_VIOLATED": r"Location \S+ is not found or access is|denied on 'locations/",
    "RESOURCE_QUOTA_EXCEEDED": r"(?i)quota(?! project).*(exceeded|exhausted)|(exceed|insufficient).*quota",
}
# Ids that differ from call to call.
_VARYING = re.compile(r" ?(\[EID: \w+\]|vpcServiceControlsUniqueIdentifier: [\w=-]+)")
_NOT_CONNECTED = re.compile("failed to connect|errors resolving|resolution failed", re.IGNORECASE)


class ErrorKind(Enum):
    DENIED = auto()
    """No credentials, or Google refuses them. Retrying will not help until that is fixed."""
    NETWORK = auto()
    """The problem is a proxy, a certificate or the token service."""
    RATE_LIMIT = auto()
    QUOTA = auto()
    NOT_FOUND = auto()
    BAD_REQUEST = auto()
    DOWN = auto()
    TIMEOUT = auto()
    MALFORMED = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Diagnosis:
    cause: ErrorKind
    advice: str = ""
    """The fix, for DENIED and NETWORK. For other causes it depends on the caller."""
    message: str = ""
    """Google's own message."""


@dataclass(frozen=True)
class Call:
    """The call that failed, as far as the advice depends on it."""

    project: str
    permission: str
    zone: str | None = None
    grpc_endpoint: Endpoint | None = None

    @property
    def api(self) -> str:
        return self.permission.partition(".")[0]

    @property
    def flags(self) -> str:
        for_node_pools = self.permission.startswith(("container.", "compute.machineTypes."))
        return "--gke-cluster" if for_node_pools else "--project"


def diagnose(error: BaseException | None, call: Call) -> Diagnosis:
    if isinstance(error, api.GoogleAPICallError):
        return _from_api(error, call)
    if advice := network_advice(error):
        return Diagnosis(ErrorKind.NETWORK, advice)
    if isinstance(error, auth.GoogleAuthError):
        return _from_auth(error)
    if isinstance(error, requests.Timeout):
        return Diagnosis(ErrorKind.TIMEOUT)
    return Diagnosis(ErrorKind.DOWN if isinstance(error, requests.ConnectionError) else ErrorKind.MALFORMED)


@contextmanager
def translated(call: Call) -> Iterator[None]:
    """Turn the libraries' errors into SourceError, with a message for the service's operator."""
    try:
        yield
    except (
        api.GoogleAPICallError,
        auth.GoogleAuthError,
        OSError,  # as all of requests' errors are
        json_format.ParseError,
        DecodeError,
        UnicodeDecodeError,
        # The library raises these on an error body that is not Google's.
        AttributeError,
        TypeError,
    ) as error:
        found = diagnose(error, call)
        raise SourceError(_service_message(found, call), denied=found.cause is ErrorKind.DENIED) from error


def time_left(deadline: float) -> float:
    """Return the seconds until a deadline on the monotonic clock, or raise SourceError if it has passed."""
    if (left := deadline - time.monotonic()) <= 0:
        raise SourceError(TIMED_OUT)
    return left


def lost_connection(error: BaseException | None) -> bool:
    """Return whether the whole gRPC channel may be broken, and not just one call on it."""
    unconnected = isinstance(error, api.ServiceUnavailable) and _NOT_CONNECTED.search(str(error.message))
    return bool(unconnected) or isinstance(error, api.DeadlineExceeded)


def network_advice(error: BaseException | None) -> str | None:
    """Return the fix for a proxy or TLS error of requests, whose own message may hold a password."""
    while error and not isinstance(error, OSError):
        error = error.__cause__
    kinds = requests.exceptions
    if isinstance(error, kinds.InvalidProxyURL | kinds.InvalidSchema):
        return (
            "The proxy's URL is unusable. Set HTTPS_PROXY to http://HOST:PORT, or put the host in NO_PROXY."
        )
    if isinstance(error, kinds.ProxyError):
        return _proxy_advice(str(error))
    if isinstance(error, kinds.SSLError) or "CA certificate bundle" in str(error):
        return _certificate_advice(str(error))
    return None


def _service_message(found: Diagnosis, call: Call) -> str:
    """Return a message that is the same for every call, as responses repeat it and each change is logged."""
    where = "--project, --zone" if call.api == "tpu" else call.flags
    over_quota = f"Project {call.project} is over its API quota. Raise --refresh, or run fewer replicas."
    advice = found.advice or {
        ErrorKind.RATE_LIMIT: over_quota,
        ErrorKind.QUOTA: over_quota,
        ErrorKind.NOT_FOUND: f"The API has no such resource. Check {where} and the API endpoint.",
        ErrorKind.BAD_REQUEST: f"The API refuses the request. Check {where} and the API endpoint.",
        ErrorKind.DOWN: "The API is down or cannot be reached. Check the network and API endpoint.",
        ErrorKind.TIMEOUT: TIMED_OUT,
        ErrorKind.MALFORMED: MALFORMED,
    }.get(found.cause, "The API fails. Try again later.")
    if not found.message or found.cause in (ErrorKind.DOWN, ErrorKind.TIMEOUT):
        return advice
    return f"{advice} Google says: {_VARYING.sub('', found.message).rstrip('. ')}."


def _from_api(error: api.GoogleAPICallError, call: Call) -> Diagnosis:
    # The REST transport puts the method and URL first.
    text = re.sub(r"\A(GET|POST|DELETE) http\S+: ", "", str(error.message))
    message = f"{' '.join(text.split())[:500].rstrip('. ') or 'nothing'}."
    reason, metadata = _error_info(error)
    if not reason and isinstance(error, api.Forbidden | api.TooManyRequests):
        reason = next((name for name, pattern in _REASON_PATTERNS.items() if re.search(pattern, message)), "")
    # With no quota project, Google names a project that the user does not control.
    if reason == "SERVICE_DISABLED" and "requires a quota project" in message:
        reason = "USER_PROJECT_DENIED"
    # Compute Engine has an older list of reasons, and answers a rate limit with 403.
    if reason == "RATE_LIMIT_EXCEEDED" or "ateLimitExceeded" in str(error.errors):
        return Diagnosis(ErrorKind.RATE_LIMIT, message=message)
    if reason == "RESOURCE_QUOTA_EXCEEDED":
        return Diagnosis(ErrorKind.QUOTA, message=message)
    if advice := _denial(reason, metadata, message, call):
        return Diagnosis(ErrorKind.DENIED, advice, message)
    if isinstance(error, api.ServiceUnavailable) and (advice := _grpc_advice(text, call)):
        return Diagnosis(ErrorKind.NETWORK, advice)
    # These are the REST classes; the gRPC ones are their subclasses.
    causes = {
        api.Unauthorized: (ErrorKind.DENIED, f"Google rejects the credentials. {_LOG_IN}"),
        api.Forbidden: (ErrorKind.DENIED, f"Google denies the request in project {call.project}."),
        api.TooManyRequests: (ErrorKind.QUOTA if "quota" in message.lower() else ErrorKind.OTHER, ""),
        api.NotFound: (ErrorKind.NOT_FOUND, ""),
        api.BadRequest: (ErrorKind.BAD_REQUEST, ""),
        api.GatewayTimeout: (ErrorKind.TIMEOUT, ""),
        api.ServiceUnavailable: (ErrorKind.DOWN, ""),
        api.BadGateway: (ErrorKind.DOWN, ""),
    }
    cause, advice = next(
        (each for kind, each in causes.items() if isinstance(error, kind)), (ErrorKind.OTHER, "")
    )
    return Diagnosis(cause, advice, message)


def _error_info(error: api.GoogleAPICallError) -> tuple[str, Mapping[str, str]]:
    """Return the error's reason, and those of its metadata that are safe to put in a shell command."""
    for detail in error.details:
        fields = json_format.MessageToDict(detail) if isinstance(detail, ErrorInfo) else detail
        if isinstance(fields, dict) and isinstance(reason := fields.get("reason"), str):
            pairs = metadata.items() if isinstance(metadata := fields.get("metadata"), dict) else ()
            ids = {key: str(value).rpartition("/")[2] for key, value in pairs}
            return reason, {
                key: value for key, value in ids.items() if re.fullmatch(r"\w[\w.:-]{0,99}", value)
            }
    return "", {}


def _denial(reason: str, metadata: Mapping[str, str], message: str, call: Call) -> str | None:
    project = call.project
    # The project that Google charges the call to: the one asked about, or the credentials' quota project.
    named = re.search(r"(?:used in|to use|on resource) project (\w[\w.:-]*\w)", message)
    consumer = metadata.get("consumer") or (named[1] if named else project)
    if consumer.isdigit():
        consumer = metadata.get("containerInfo", consumer)
    other = _other_consumer(consumer, project)
    service = metadata.get("service", f"{call.api}.googleapis.com")
    zone = call.zone or metadata.get("location", "this zone")
    unknown = f"Google knows no project {consumer}: its id is wrong, or it was deleted."
    closed = f"Project {project} has no access to {zone}. Choose another zone, or ask for access to it."
    return {
        "SERVICE_DISABLED": f"The API is disabled in project {consumer}. "
        f"Run `gcloud services enable {service} --project {consumer}`.{other}",
        "BILLING_DISABLED": f"Billing is off in project {consumer}. Link a billing account to it.{other}",
        "CONSUMER_INVALID": f"{unknown}{other or f' Check {call.flags}.'}",
        "RESOURCE_PROJECT_INVALID": f"The project's id, {project}, is wrong. Check {call.flags}.",
        "USER_PROJECT_DENIED": "The credentials have no quota project that they may use. "
        f"To use {project}, {_SET_QUOTA_PROJECT.format(project)} "
        "The account needs serviceusage.services.use there.",
        "SECURITY_POLICY_VIOLATED": "A VPC Service Controls perimeter blocks the request. "
        "Call from inside the perimeter, or ask its administrator for an ingress rule.",
        "ACCESS_TOKEN_SCOPE_INSUFFICIENT": "The credentials lack the cloud-platform scope. On a VM, run "
        "`gcloud compute instances set-service-account VM --scopes cloud-platform`.",
        "LOCATION_POLICY_VIOLATED": closed,
        "LOCATION_ORG_POLICY_VIOLATED": closed,
        "IAM_PERMISSION_DENIED": _missing_permission(metadata, message, call),
    }.get(reason)


def _other_consumer(consumer: str, project: str) -> str:
    if consumer == project:
        return ""
    fix = _SET_QUOTA_PROJECT.format(project)
    if consumer.isdigit() != project.isdigit():  # they may be one project's number and id
        return f" If {consumer} is not project {project}, it is the credentials' quota project: {fix}"
    return f" {consumer} is the credentials' quota project. To use {project} instead, {fix}"


def _missing_permission(metadata: Mapping[str, str], message: str, call: Call) -> str:
    quoted = re.search(rf"""['"]({_PERMISSION})['"]""", message)
    permission = metadata.get("permission") or (quoted[1] if quoted else call.permission)
    role = _ROLES.get(permission, "roles/compute.viewer" if call.api == "compute" else "a role that has it")
    return (
        f"The account lacks {permission} in project {call.project}. Grant it {role}, and check {call.flags}."
    )


def _from_auth(error: auth.GoogleAuthError) -> Diagnosis:
    # After a 401, the library fails to refresh anonymous credentials. This error is a subclass of the next.
    if isinstance(error, auth.InvalidOperation):
        advice = f"The API wants credentials, which go only to an https:// endpoint. Use one. {_LOG_IN}"
        return Diagnosis(ErrorKind.DENIED, advice)
    if isinstance(error, auth.DefaultCredentialsError):
        return Diagnosis(ErrorKind.DENIED, f"No usable Google credentials were found. {_LOG_IN}")
    if error.retryable or any(isinstance(each, auth.TransportError) for each in (error, error.__cause__)):
        return Diagnosis(ErrorKind.NETWORK, "Google's token service cannot be reached. Check the network.")
    return Diagnosis(ErrorKind.DENIED, f"The Google credentials have expired or were revoked. {_LOG_IN}")


def _grpc_advice(text: str, call: Call) -> str | None:
    """Return the fix for a failure to connect. gRPC has one code for them all, so read its message."""
    if not (call.grpc_endpoint and _NOT_CONNECTED.search(text)):
        return None
    if re.search("CERTIFICATE_VERIFY|handshaker|verification check|not in peer cert", text, re.IGNORECASE):
        return _certificate_advice(text)
    if "ALPN" in text:
        return (
            "The server, or a proxy that opens TLS, does not offer HTTP/2, which gRPC needs. Check the proxy."
        )
    return _proxy_advice(text) if grpc_proxy(call.grpc_endpoint) else None


def _proxy_advice(text: str) -> str:
    status = re.search(r"(?:response code|Tunnel connection failed:) ([0-9]{3})", text)
    if status and status[1] == "407":
        return "The proxy wants a login (407). Set HTTPS_PROXY to http://USER:PASSWORD@HOST:PORT."
    cause = f"refuses the connection to Google ({status[1]})" if status else "cannot be reached, or hangs up"
    return f"The proxy {cause}. Check the proxy, HTTPS_PROXY and NO_PROXY."


def _certificate_advice(text: str) -> str:
    if re.search("hostname|mismatch|not in peer cert", text, re.IGNORECASE):
        return "The server's TLS certificate is for another host. Check the API endpoint, and any proxy."
    if re.search("has expired|not yet valid", text):
        return "The server's TLS certificate has expired or is not yet valid. Check this machine's clock."
    if unusable := unusable_authority_variables():
        return f"{unusable[0]} names no readable PEM certificate, so TLS cannot be checked. Correct it."
    if "CERTIFICATE_VERIFY" not in text:
        return "The TLS handshake failed. Check the API endpoint, and any proxy."
    return (
        "The server's TLS certificate is from an authority that is not trusted. "
        "If your network has its own, set SSL_CERT_FILE to that authority's PEM file."
    )
