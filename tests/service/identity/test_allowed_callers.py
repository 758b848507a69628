"""--allow-caller: the patterns that are refused, and whom the others let in. Nothing here is started."""

import pytest

from tests.service.identity.test_identity import settings
from tpu_discovery import InvalidRequest

URL = "https://id.example.com"
GITHUB = "https://token.actions.githubusercontent.com"
GOOGLE = "https://accounts.google.com"
EMAIL = "ada@example.com"
OURS = "*@my-project.iam.gserviceaccount.com"


def allowed_by(names, patterns, claims):
    flags = [*(f"--identity {name}" for name in names), *(f"--allow-caller {each}" for each in patterns)]
    return [
        row.name for row in settings(" ".join(flags)).access.issuers if row.caller({"sub": "1", **claims})[1]
    ]


@pytest.mark.parametrize("issuer", ["google", "iap", GOOGLE, URL])
@pytest.mark.parametrize(
    ("fix", "patterns"),
    [
        ("or name each caller", "* ** ?* [!x]* *.gserviceaccount.com *example.com *.example.com *:*"),
        (
            "no wildcard after the @",
            "*@* ada@* *@*.com *@*example.com *@example.* *@example.com* *@exampl?.com *@[ex]xample.com "
            "*[@]example.com *@*.example.com *@*.iam.gserviceaccount.com trainer@*.iam.gserviceaccount.com "
            "*@my-project*.iam.gserviceaccount.com *@my-project-?.iam.gserviceaccount.com sub:*@*",
        ),
        ("each person in full", "*@gmail.com ada*@gmail.com ad?@GMail.com *@googlemail.com *@yahoo.co.uk"),
        (
            "each of yours in full",
            "*@developer.gserviceaccount.com *-compute@developer.gserviceaccount.com *@gserviceaccount.com "
            "123*@cloudbuild.gserviceaccount.com my-*@appspot.gserviceaccount.com *@iam.gserviceaccount.com "
            "*@cloudservices.gserviceaccount.com service-*@gcp-sa-tpu.iam.gserviceaccount.com "
            "*@cloud-tpu.iam.gserviceaccount.com *@compute-system.iam.gserviceaccount.com",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_pattern_that_strangers_can_match_is_refused(issuer, fix, patterns):
    for pattern in patterns.split():
        for names, text in (([issuer], pattern), ([issuer, "kubernetes", "iap"], f"{issuer}={pattern}")):
            with pytest.raises(InvalidRequest, match=f"would let in strangers: .*{fix}"):
                allowed_by(names, [EMAIL, text], {})


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["google"], "1*"),
        (["google"], "ada*"),
        (["google", "iap"], "*"),
        (["google", "kubernetes"], "*@*"),
        (["iap"], "securetoken.google.com/*"),
        (["iap"], "securetoken.google.com/my-project*"),
        ([GITHUB], "repo:*"),
        ([GITHUB], "r*"),
        ([GITHUB], "repo:my-org*"),
        ([GITHUB], "repo:*/trainer:*"),
        (["https://gitlab.com"], "project_path:my-group*"),
        ([URL], "sub:*"),
    ],
)
def test_a_wildcard_must_come_after_the_owner(names, pattern):
    with pytest.raises(InvalidRequest, match="would let in strangers"):
        allowed_by(names, [pattern], {})


@pytest.mark.parametrize("issuer", ["google", "iap", GOOGLE, f"{GOOGLE}/"])
@pytest.mark.parametrize(
    ("patterns", "email", "hd", "allowed"),
    [
        ("*@example.com", EMAIL, "example.com", True),
        ("*@example.com", EMAIL, None, False),
        ("a?a@example.com", EMAIL, None, False),
        ("*@example.com", EMAIL, "", False),
        ("*@example.com", EMAIL, ["example.com"], False),
        ("*@example.com", EMAIL, "ample.com", False),
        ("*@example.com", EMAIL, "example.org", False),
        ("*@example.com *@example.org", EMAIL, "example.org", True),
        ("*@eng.example.com", "ada@eng.example.com", "example.com", True),
        ("*@example.com", "ada@example.org", "example.com", False),
        (EMAIL, EMAIL, None, True),
        ("ada@gmail.com", "ada@gmail.com", None, True),
        (OURS, "trainer@my-project.iam.gserviceaccount.com", None, True),
        (OURS, "trainer@not-my-project.iam.gserviceaccount.com", None, False),
        ("1-compute@developer.gserviceaccount.com", "1-compute@developer.gserviceaccount.com", None, True),
    ],
)
def test_a_wildcard_takes_only_google_accounts_that_the_domain_manages(issuer, patterns, email, hd, allowed):
    claims = {"email": email, "email_verified": True, "hd": hd}
    assert bool(allowed_by([issuer], patterns.split(), claims)) is allowed


ACCOUNT = "system:serviceaccount:ml:train"
VERIFIED = {"email": EMAIL, "email_verified": True}
WORKFLOW = "repo:my-org/trainer:job_workflow_ref:my-org/ci/run.yml@main"
TENANT = "securetoken.google.com/my-project/staff"


@pytest.mark.parametrize(
    ("names", "patterns", "claims", "allowed"),
    [
        # A subject is never taken for an email, nor an email for a subject.
        ([URL], ["*@example.com", EMAIL, "ada*"], {"sub": EMAIL}, []),
        ([URL], [f"{URL}=*@example.com"], {"sub": EMAIL, "email": EMAIL, "email_verified": False}, []),
        ([URL], ["*@example.com"], {"sub": f"partner:{EMAIL}"}, []),
        (["iap"], ["*@example.com"], {"sub": f"{TENANT}:{EMAIL}", "gcip": {}}, []),
        ([URL, "google"], ["*@example.com"], {"sub": EMAIL}, []),
        ([URL], ["job-*"], {"sub": "job-1", **VERIFIED}, []),
        ([URL], ["job-*"], {"email": "job-1@example.org", "email_verified": True}, []),
        ([URL], ["sub:*@example.com"], VERIFIED, []),
        ([URL], ["sub:*@example.com"], {"sub": EMAIL}, [URL]),
        # Each of these names only the operator's own.
        ([URL], ["*@example.com"], VERIFIED, [URL]),
        (["iap"], ["*@example.com"], {"email": EMAIL, "workforce_identity": {}}, ["iap"]),
        (["iap"], [f"{TENANT}:*"], {"sub": f"{TENANT}:1", "gcip": {}}, ["iap"]),
        (["google"], ["1"], {}, ["google"]),
        (["kubernetes"], ["system:serviceaccount:*"], {"sub": ACCOUNT}, ["kubernetes"]),
        ([GITHUB], ["repo:my-org/*"], {"sub": WORKFLOW}, [GITHUB]),
        ([GITHUB, "google"], [WORKFLOW, EMAIL], {"sub": WORKFLOW}, [GITHUB]),
        # With several issuers.
        ([URL, "google"], [f"google={EMAIL}", "job-*"], VERIFIED, ["google"]),
        (["google", GOOGLE], ["google=2", f"{GOOGLE}={EMAIL}"], VERIFIED, ["google"]),
        ([URL, "google"], [EMAIL, "job-*"], {"sub": "job-1"}, [URL]),
        ([URL, "kubernetes"], ["system:serviceaccount:ml:*", EMAIL], {"sub": ACCOUNT}, ["kubernetes"]),
        ([URL, "kubernetes"], [ACCOUNT, EMAIL], {"email": EMAIL, "email_verified": "true"}, [URL]),
        ([URL, "iap"], [ACCOUNT, EMAIL], {"sub": ACCOUNT}, [URL]),
        ([f"{URL}/", "iap"], [f"{URL}/=a=b", EMAIL], {"sub": "a=b"}, [URL]),
    ],
)
def test_whose_callers_a_pattern_allows(names, patterns, claims, allowed):
    assert allowed_by(names, patterns, claims) == allowed
