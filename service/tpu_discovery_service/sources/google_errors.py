"""Errors of Google's libraries, each turned into a cause and a fix."""

from collections.abc import Iterator
from contextlib import contextmanager

import requests
from google.api_core import exceptions as api
from google.auth import exceptions as auth
from google.protobuf import json_format, message

from . import SourceError

_LOG_IN = (
    "Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS to a key file, "
    "or run the service with a service account attached."
)
_RETRIED = "The service keeps trying."
MALFORMED = f"The API's answer was cut off or malformed. {_RETRIED} If it lasts, check the API endpoint."
TIMED_OUT = f"The API did not answer in time. {_RETRIED} If it lasts, raise --upstream-timeout."

# For each API: the role that lets the service read it, and the flags that say what to read.
_ADVICE = {
    "tpu": ("roles/tpu.viewer", "--project and --zone"),
    "container": ("roles/container.clusterViewer", "--gke-cluster"),
    "compute": ("roles/compute.viewer", "--gke-cluster"),
}


@contextmanager
def translated(project: str, permission: str) -> Iterator[None]:
    """Let out only SourceError. Its words must not vary from call to call, as answers repeat them."""
    try:
        yield
    except api.GoogleAPICallError as error:
        raise _from_api(error, project, permission) from error
    except auth.GoogleAuthError as error:
        raise _from_auth(error) from error
    except requests.Timeout as error:
        raise SourceError(TIMED_OUT) from error
    except requests.ConnectionError as error:
        raise _unreachable() from error
    # The library raises AttributeError or TypeError on an error body that is not Google's.
    except (
        requests.RequestException,
        json_format.ParseError,
        message.DecodeError,
        UnicodeDecodeError,
        AttributeError,
        TypeError,
    ) as error:
        raise SourceError(MALFORMED) from error


def _from_api(error: api.GoogleAPICallError, project: str, permission: str) -> SourceError:
    # These are the REST classes; the gRPC ones are their subclasses.
    # Compute Engine refuses a caller that is over its quota with 403.
    if isinstance(error, api.TooManyRequests) or "rateLimitExceeded" in str(error.errors):
        return SourceError(
            f"Project {project} is over its API quota. Raise --refresh, or run fewer replicas."
        )
    if isinstance(error, api.Forbidden):
        return SourceError(_forbidden(error, project, permission), denied=True)
    if isinstance(error, api.Unauthorized):
        return SourceError(f"Google rejects the service's credentials. {_LOG_IN}", denied=True)
    if isinstance(error, api.GatewayTimeout):
        return SourceError(TIMED_OUT)
    if isinstance(error, api.ServiceUnavailable):
        return _unreachable()
    if isinstance(error, api.NotFound | api.BadRequest):
        flags = _ADVICE[permission.partition(".")[0]][1].replace(" and ", ", ")
        return SourceError(f"The API answers: {_words(error)} Check {flags} and the API endpoint.")
    return SourceError(f"The API fails with status {error.code or 'unknown'}: {_words(error)} {_RETRIED}")


def _forbidden(error: api.GoogleAPICallError, project: str, permission: str) -> str:
    service = permission.partition(".")[0]
    role, flags = _ADVICE[service]
    evidence = f"{error.message} {error.details}"
    if "SERVICE_DISABLED" in evidence or "has not been used in project" in evidence:
        # Google's words name the project at fault, which is the credentials' quota project at times.
        return (
            "The API is disabled. "
            f"Run `gcloud services enable {service}.googleapis.com --project {project}`. "
            f"Google says: {_words(error)}"
        )
    if "ACCESS_TOKEN_SCOPE_INSUFFICIENT" in evidence or "insufficient authentication scopes" in evidence:
        return (
            "The VM's access scopes leave out this API. Give the VM the cloud-platform scope: "
            "`gcloud compute instances set-service-account VM --scopes cloud-platform`."
        )
    about_zone = "location" in error.message.lower().replace("locations/", "")
    if service == "tpu" and about_zone and "IAM_PERMISSION_DENIED" not in evidence:
        return f"Project {project} has no access to this zone. Check --zone. Google says: {_words(error)}"
    return (
        f"The service's account lacks {permission} in project {project}. "
        f"Grant it {role}, and check {flags}. "
        f"Google says: {_words(error)}"
    )


def _from_auth(error: auth.GoogleAuthError) -> SourceError:
    if isinstance(error, auth.DefaultCredentialsError):
        return SourceError(f"No usable Google credentials were found. {_LOG_IN}", denied=True)
    if isinstance(error, auth.InvalidOperation):  # a 401 makes the library try to refresh no credentials
        return SourceError("The API wants credentials, which go only to an https:// endpoint.", denied=True)
    if error.retryable or any(isinstance(each, auth.TransportError) for each in (error, error.__cause__)):
        return SourceError(f"Google's token service cannot be reached. {_RETRIED} Check the network.")
    return SourceError(
        f"The service's Google credentials have expired or were revoked. {_LOG_IN}", denied=True
    )


def _unreachable() -> SourceError:
    return SourceError(
        f"The API is down or cannot be reached. {_RETRIED} Check the network and API endpoint."
    )


def _words(error: api.GoogleAPICallError) -> str:
    """Google's message, short, and without the method and URL that the REST transport puts before it."""
    text = str(error.message)
    if text.startswith(("GET http", "POST http", "DELETE http")):
        text = text.partition(": ")[2]
    return f"{text[:300].rstrip('. ')}."
