"""What went wrong, in words for the operator, with the class that gives the exit code."""

import re
from dataclasses import dataclass

from google.api_core import exceptions as api
from google.auth import exceptions as auth

from tpu_discovery._errors import Denied, DiscoveryError, InvalidRequest, NotFound, Unavailable

from ..fleet.stockout import is_stockout
from .place import Place

_RESOURCE_EXHAUSTED = 8  # google.rpc.Code; on REST it is status 429
_LOG_IN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a key file."
# These are the REST classes; the gRPC ones are their subclasses.
_REFUSALS = (api.BadRequest, api.Unauthorized, api.Forbidden, api.NotFound, api.Conflict, api.TooManyRequests)


@dataclass(eq=False)
class Failure(Exception):
    """A call or an operation failed."""

    place: Place
    permission: str
    cause: BaseException | None
    """The library's error; None for an answer that is not this API's."""
    in_operation: bool = False

    @property
    def definite(self) -> bool:
        """Google is known not to be acting on the request. After a timeout or a 5xx, it may be."""
        return self.in_operation or isinstance(self.cause, (*_REFUSALS, auth.GoogleAuthError))

    @property
    def passing(self) -> bool:
        """A read that failed like this is worth another try."""
        return isinstance(self.cause, api.TooManyRequests) or _token_outage(self.cause) or not self.definite

    @property
    def missing(self) -> bool:
        return isinstance(self.cause, api.NotFound)

    @property
    def stockout(self) -> bool:
        exhausted = isinstance(self.cause, api.TooManyRequests)
        return exhausted and is_stockout(_RESOURCE_EXHAUSTED, self.words)

    @property
    def words(self) -> str:
        """Google's message, without the method and URL that the REST transport puts before it."""
        text = re.sub(r"\A(GET|POST|DELETE) http\S+: ", "", str(getattr(self.cause, "message", "")))
        return f"{' '.join(text.split())[:500].rstrip('. ') or 'nothing'}."

    def error(self) -> DiscoveryError:
        if isinstance(self.cause, auth.GoogleAuthError):
            return _from_auth(self.cause)
        if isinstance(self.cause, api.GoogleAPICallError) and (self.definite or not self._outage):
            kind, advice = self._from_api()
            return kind(f"{advice} Google says: {self.words}")
        return Unavailable(
            f"The API at {self.place.endpoint} gave no usable answer about {self.place}: it is down, slow or "
            "out of reach. Check the network and --api-endpoint."
        )

    @property
    def _outage(self) -> bool:
        return isinstance(self.cause, api.ServiceUnavailable | api.GatewayTimeout)

    def _from_api(self) -> tuple[type[DiscoveryError], str]:
        cause, place = self.cause, self.place
        if isinstance(cause, api.Unauthorized):
            return Denied, f"Your credentials are rejected. {_LOG_IN}"
        if isinstance(cause, api.TooManyRequests | api.Forbidden) and _over_quota(self.words):
            return DiscoveryError, (
                f"Project {place.project} is over a quota in {place.zone}. Ask for more, or delete TPUs and "
                "queued resources that hold it."
            )
        if isinstance(cause, api.Forbidden):
            return Denied, self._forbidden(f"{cause.message} {cause.details}")
        if isinstance(cause, api.NotFound):
            return NotFound, f"Something that {place} needs was not found. Check the flags."
        if isinstance(cause, api.BadRequest) and not self.in_operation:
            return InvalidRequest, f"The request for {place} was refused. Check the flags."
        if isinstance(cause, api.ServerError):
            return Unavailable, f"Google failed on {place}. Try again later."
        return DiscoveryError, f"The request for {place} failed."

    def _forbidden(self, evidence: str) -> str:
        project = self.place.project
        if "SERVICE_DISABLED" in evidence or "has not been used in project" in evidence:
            return (
                f"The API is disabled. Run `gcloud services enable tpu.googleapis.com --project {project}`."
            )
        if "ACCESS_TOKEN_SCOPE_INSUFFICIENT" in evidence or "insufficient authentication scopes" in evidence:
            return (
                f"This VM's access scopes leave out the API. Give it the cloud-platform scope. Or: {_LOG_IN}"
            )
        if re.search(r"LOCATION_POLICY|\b[Ll]ocation\b|for accelerator type", evidence) and (
            "IAM_PERMISSION_DENIED" not in evidence
        ):
            return f"Project {project} has no access to {self.place.zone}, or to this type of TPU there."
        return (
            f"Your account is denied {self.permission} in project {project}. "
            "It needs roles/tpu.admin, and roles/iam.serviceAccountUser to create a TPU."
        )


def _over_quota(words: str) -> bool:
    """A denial may name a "quota project", which is about credentials."""
    return "quota" in words.lower() and "quota project" not in words.lower()


def _token_outage(error: BaseException | None) -> bool:
    if not isinstance(error, auth.GoogleAuthError):
        return False
    return error.retryable or any(isinstance(each, auth.TransportError) for each in (error, error.__cause__))


def _from_auth(error: auth.GoogleAuthError) -> DiscoveryError:
    if isinstance(error, auth.DefaultCredentialsError):
        return Denied(f"No usable Google credentials were found. {_LOG_IN}")
    if isinstance(error, auth.InvalidOperation):  # a 401 makes the library try to refresh no credentials
        return Denied("The API wants credentials, which go only to an https:// endpoint.")
    if _token_outage(error):
        return Unavailable("Google's token service cannot be reached. Check the network.")
    return Denied(f"Your Google credentials have expired or were revoked. {_LOG_IN}")
