"""The response for each cause of a refusal: a problem for programs, and a page for people."""

from typing import NamedTuple

from ..identity.verdict import Cause
from .response import Response, problem
from .sign_in import refusal_page

_SEND = "Send `Authorization: Bearer TOKEN`, or set TPU_DISCOVERY_TOKEN or TPU_DISCOVERY_CLIENT_TOKEN_FILE"
_RETRY = ("Retry-After", "2")
_CODES = {401: "unauthenticated", 403: "forbidden", 429: "too_many_requests", 503: "unavailable"}

# None quotes the token, or tells a stranger what the service would accept.
# fmt: off
_WORDS = {
    Cause.NETWORK: (
        403, "Your address is in no --allow-network. Behind a proxy, the service needs --trusted-proxy too."),
    Cause.NOT_LOCAL: (
        403, "The service has no access control, so it answers no proxy and no host name but localhost. "
             "Give it --identity, --token-file or --allow-network, or else --allow-unauthenticated."),
    Cause.NO_TOKEN: (401, f"The token is missing or wrong. {_SEND}."),
    Cause.WRONG_TOKEN: (401, f"The token is missing or wrong. {_SEND}."),
    Cause.WRONG_ISSUER: (401, "The token's issuer is not an --identity of the service. Use one that is."),
    Cause.UNKNOWN_KEY: (401, "The token was signed with a key that its issuer does not list. Get a new one."),
    Cause.BAD_SIGNATURE: (401, "The token's signature is wrong. Check that the token was copied whole."),
    Cause.SIGNATURE_REMOVED: (
        401, "Cloud Run removed the token's signature. Send the token in X-Serverless-Authorization too."),
    Cause.BAD_CLAIMS: (401, "The token is malformed, or lacks exp, iss, aud or sub. Send an ID token."),
    Cause.EXPIRED: (  # released clients read the first sentence
        401, "The token has expired. "
             "Renew it with TPU_DISCOVERY_CLIENT_TOKEN_FILE or TPU_DISCOVERY_TOKEN_COMMAND."),
    Cause.NOT_YET_VALID: (401, "The token is not valid yet. Check the clocks of its issuer and the service."),
    Cause.WRONG_AUDIENCE: (401, "The token is for another audience. Get one for the service's --audience."),
    Cause.CALLER_NOT_ALLOWED: (
        403, "The token is good, but its verified email, or else its subject, matches no --allow-caller. "
             "A personal Google account matches no wildcard. "
             "Ask whoever runs the service to add you; its log has your name."),
    Cause.KEYS_UNAVAILABLE: (
        503, "The token cannot be checked, because its issuer's keys could not be fetched in time. "
             "Try again. The service's log has the cause."),
    Cause.TOO_MANY_CHECKS: (429, "Too many new tokens are waiting to be checked. Try again in a moment."),
}
# fmt: on


class _Forms(NamedTuple):
    problem: Response
    page: Response


class Refusals:
    def __init__(self, *, passwords: bool) -> None:
        """With `passwords`, a browser is told to ask for a line of the token file."""
        schemes = ("Bearer", "Basic") if passwords else ("Bearer",)
        challenges = [("WWW-Authenticate", f'{scheme} realm="tpu-discovery"') for scheme in schemes]
        self._forms = {}
        for cause, (status, detail) in _WORDS.items():
            headers = challenges if status == 401 else [] if status == 403 else [_RETRY]
            usual = cause is Cause.NETWORK or (passwords and cause in (Cause.NO_TOKEN, Cause.WRONG_TOKEN))
            word = "token_expired" if cause is Cause.EXPIRED else cause  # alone, "expired" might be a listing
            self._forms[cause] = _Forms(
                problem(status, _CODES[status], detail, *headers, cause=word),
                refusal_page(status, *headers, detail=None if usual else detail),
            )

    def response(self, cause: Cause, *, as_page: bool) -> Response:
        forms = self._forms[cause]
        return forms.page if as_page else forms.problem
