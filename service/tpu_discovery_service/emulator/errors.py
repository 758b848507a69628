"""Errors in Google's shape: one `google.rpc.Status`, which each transport then spells its own way."""

import secrets
from dataclasses import dataclass
from typing import Self

from google.rpc import code_pb2, error_details_pb2, status_pb2  # type: ignore[import-untyped]

from .calls import COMPUTE, GKE, TPU, Call

_CODES = {
    400: code_pb2.INVALID_ARGUMENT,
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    404: code_pb2.NOT_FOUND,
    405: code_pb2.UNIMPLEMENTED,
    409: code_pb2.ABORTED,
    413: code_pb2.INVALID_ARGUMENT,
    429: code_pb2.RESOURCE_EXHAUSTED,
    499: code_pb2.CANCELLED,
    500: code_pb2.INTERNAL,
    501: code_pb2.UNIMPLEMENTED,
    502: code_pb2.UNAVAILABLE,
    503: code_pb2.UNAVAILABLE,
    504: code_pb2.DEADLINE_EXCEEDED,
}
_HTTP_STATUSES = {
    code_pb2.INVALID_ARGUMENT: 400,
    code_pb2.NOT_FOUND: 404,
    code_pb2.ALREADY_EXISTS: 409,
    code_pb2.RESOURCE_EXHAUSTED: 429,
    code_pb2.FAILED_PRECONDITION: 400,
    code_pb2.INTERNAL: 500,
}
_TITLES = {TPU: "Cloud TPU API", GKE: "Kubernetes Engine API", COMPUTE: "Compute Engine API"}


@dataclass(frozen=True)
class _Wording:
    message: str
    metadata: tuple[str, ...] = ("consumer", "service")
    domain: str = "googleapis.com"


_DENIED = "Permission '{permission}' denied on '{resource}'"
_BY_REASON = {
    "SERVICE_DISABLED": _Wording("{title} has not been used in project {project} before or it is disabled."),
    "ACCESS_TOKEN_SCOPE_INSUFFICIENT": _Wording(
        "Request had insufficient authentication scopes.", ("service",)
    ),
    "IAM_PERMISSION_DENIED": _Wording(_DENIED, ("permission", "resource"), "iam.googleapis.com"),
    "LOCATION_POLICY_VIOLATED": _Wording(
        "Location {location} is not found or access is unauthorized.", ("consumer", "location", "service")
    ),
    "CONSUMER_INVALID": _Wording("Permission denied on resource project {project}."),
    "USER_PROJECT_DENIED": _Wording("Caller does not have required permission to use project {project}."),
    "BILLING_DISABLED": _Wording("This API method requires billing to be enabled."),
    "SECURITY_POLICY_VIOLATED": _Wording(
        "Request is prohibited by organization's policy. vpcServiceControlsUniqueIdentifier: {uid}",
        ("consumer", "service", "uid"),
    ),
}
_BY_STATUS = {
    401: _Wording("Request had invalid authentication credentials."),
    403: _Wording(_DENIED),
    404: _Wording("Resource '{resource}' was not found"),
    429: _Wording("Quota exceeded for service '{service}' for consumer '{consumer}'."),
    500: _Wording("An internal error has occurred."),
    503: _Wording("The service is currently unavailable."),
    504: _Wording("Deadline expired before operation could complete."),
}
_OTHER = _Wording("The call failed.")


def usual_status(reason: str | None) -> int:
    if reason == "RATE_LIMIT_EXCEEDED":
        return 429
    return 403 if reason in _BY_REASON else 503


class ApiError(Exception):
    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status
        self.status = status_pb2.Status(
            code=_CODES.get(http_status, code_pb2.UNKNOWN),
            message=message.encode(errors="backslashreplace").decode(),
        )

    @classmethod
    def of_code(cls, code: str | int, message: str) -> Self:
        """An error with this `google.rpc.Code`, which HTTP's status alone may not tell."""
        number = code_pb2.Code.Value(code) if isinstance(code, str) else code
        error = cls(_HTTP_STATUSES[number], message)
        error.status.code = number
        return error

    @classmethod
    def of_call(
        cls,
        call: Call,
        http_status: int,
        reason: str | None = None,
        message: str | None = None,
        consumer: str | None = None,
    ) -> Self:
        """An error in the words that go with its reason, or else its status."""
        wording = _BY_REASON.get(reason or "") or _BY_STATUS.get(http_status, _OTHER)
        facts = _facts(call, consumer or call.parent.project)
        error = cls(http_status, message or wording.message.format_map(facts))
        if reason:
            metadata = {key: facts[key] for key in wording.metadata}
            info = error_details_pb2.ErrorInfo(reason=reason, domain=wording.domain, metadata=metadata)
            error.status.details.add().Pack(info)
        return error


def _facts(call: Call, project: str) -> dict[str, str]:
    return {
        "consumer": f"projects/{project}",
        "location": call.parent.zone,
        "permission": call.permission,
        "project": project,
        "resource": call.resource,
        "service": call.service,
        "title": _TITLES[call.service],
        "uid": secrets.token_urlsafe(12),
    }
