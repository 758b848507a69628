"""The chart, against Helm, a real kube-apiserver and the service. These tests play the kubelet's part."""

import base64
import http.client
import json
import os
import ssl
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trustme
import yaml

from tests.interop.machine import ROOT, environment, tool
from tests.issuer import AUDIENCE, EMAIL, StandInIssuer
from tests.running import COMMAND, Reply, Service, eventually
from tests.service.rig import PROJECT, ZONE, node_name
from tpu_discovery._cli.main import build_parser
from tpu_discovery._version import __version__
from tpu_discovery_service.emulator.server import Emulator
from tpu_discovery_service.serve.command import read_flags
from tpu_discovery_service.serve.settings import read_settings

CHART = ROOT / "deploy/helm/tpu-discovery"
NAME = "tpu-discovery"
TOKENS = ["012345", "*true:$(x){y}\\"]  # neither survives as bare YAML
LEAST = {
    "image": {"repository": "registry.example/tpu-discovery"},
    "sources": {"projects": [PROJECT]},
    "access": {"tokens": TOKENS},
}


def node(name, address, project=PROJECT):
    endpoints = [{"ipAddress": address, "port": 8470}]
    return {"name": node_name(name, project=project), "state": "READY", "networkEndpoints": endpoints}


MONITORS = {
    "serviceMonitor": {"enabled": True, "labels": {"a": "1"}},
    "podMonitoring": {"enabled": True},
    "alerts": {"enabled": True},
}
SIGNED = {"identities": ["kubernetes"], "audiences": ["123"], "allowCallers": ["*: a, #b"]}
MOST = {
    "image": {"repository": "registry.example/x", "digest": f"sha256:{'0' * 64}", "pullSecrets": ["123"]},
    "sources": {
        "projects": ["123456789012"],
        "zones": [ZONE],
        "compute": {"enabled": True, "order": "name"},
        "gkeClusters": ["us-central2/training"],
        "kubernetes": {"enabled": True},
        "inventory": json.dumps([node("filed", "192.0.2.9")]),
    },
    "access": {
        "existingSecret": "123",
        "allowNetworks": ["192.0.2.0/25", "2001:db8::1"],
        "trustedProxies": ["192.0.2.200"],
        **SIGNED,
    },
    "pathPrefix": "/tpu",
    "idleTimeoutSeconds": 620,
    "logRequests": True,
    "tls": {"existingSecret": "true"},
    "history": {"days": 90.5, "storageClass": "123", "size": "1Ti"},
    "serviceAccount": {"name": "null", "googleServiceAccount": "a@b.example", "annotations": {"a": "no"}},
    "service": {"type": "LoadBalancer", "port": 443, "annotations": {"a": "b: c"}},
    "autoscaling": {"enabled": False},
    "networkPolicy": {"egress": [{"ports": [{"port": 443}]}]},
    "monitoring": MONITORS,
    "extraEnv": [{"name": "A", "value": "1"}],
    "extraVolumes": [{"name": "extra", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
    "podLabels": {"a": "1", "app.kubernetes.io/name": "would-break-the-selector"},
    "podAnnotations": {"a": "{{ b }}\n"},
    "nodeSelector": {"a": "true"},
    "tolerations": [{"operator": "Exists"}],
    "priorityClassName": "system-cluster-critical",
}


@pytest.fixture
def helm(tmp_path):
    def run(*arguments, values, succeeds=True):
        (tmp_path / "values.json").write_text(json.dumps(values))
        env = {name: value for name, value in environment().items() if not name.startswith("HELM_")}
        env |= {f"HELM_{kind}_HOME": str(tmp_path / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
        env |= {"KUBECONFIG": str(tmp_path / "kubeconfig"), "KUBECACHEDIR": str(tmp_path / "helm")}
        command = [tool("helm"), *arguments, CHART, "--values", tmp_path / "values.json"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done.stdout if succeeds else done.stderr

    return run


@pytest.fixture
def render(helm):
    def run(values, namespace="default"):
        text = helm("template", "--namespace", namespace, NAME, values=values)
        return list(filter(None, yaml.safe_load_all(text)))

    return run


@pytest.fixture(scope="module")
def monitor_kinds(apiserver):
    """Definitions with no schema, so these kinds' fields go unchecked."""
    makers = {
        "ServiceMonitor": "coreos",
        "PrometheusRule": "coreos",
        "PodMonitoring": "googleapis",
        "Rules": "googleapis",
    }
    for kind, maker in makers.items():
        group, plural = f"monitoring.{maker}.com", f"{kind.lower().removesuffix('s')}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        apiserver.apply(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{plural}.{group}"},
                "spec": {
                    "group": group,
                    "scope": "Namespaced",
                    "names": {"kind": kind, "plural": plural},
                    "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
                },
            }
        )
        eventually(
            lambda group=group, kind=kind: f'"{kind}"' in apiserver.request("GET", f"/apis/{group}/v1").text
        )


@pytest.fixture
def restricted(apiserver):
    metadata = {"generateName": "chart-", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    return apiserver.call("POST", "/api/v1/namespaces", {"metadata": metadata})["metadata"]["name"]


def only(objects, kind):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


def template(objects):
    return only(objects, "Deployment")["spec"]["template"]


def container(objects):
    (found,) = template(objects)["spec"]["containers"]
    return found


def secrets(objects):
    return {
        each["metadata"]["name"]: {key: base64.b64decode(data) for key, data in each["data"].items()}
        for each in objects
        if each["kind"] == "Secret"
    }


def mount(objects, root, existing):
    """Lay the pod's volumes out under `root`, and its claim beside that. Return its arguments, mapped."""
    volumes = {volume["name"]: volume for volume in template(objects)["spec"]["volumes"]}
    arguments = list(container(objects)["args"])
    arguments[arguments.index("--bind=0.0.0.0:8400")] = "--bind=127.0.0.1:0"
    places = {}
    for each in container(objects)["volumeMounts"]:
        claim = volumes[each["name"]].get("persistentVolumeClaim")
        folder = root.parent / claim["claimName"] if claim else root / "volumes" / each["name"]
        places[Path(each["mountPath"])] = folder
        folder.mkdir(parents=True, exist_ok=True)
        if secret := volumes[each["name"]].get("secret"):
            data = (secrets(objects) | existing)[secret["secretName"]]
            for item in secret.get("items", [{"key": key, "path": key} for key in data]):
                (folder / item["path"]).write_bytes(data[item["key"]])

    def mapped(argument):
        flag, _, value = argument.partition("=")
        if flag == "--path-prefix" or not value.startswith("/"):
            return argument
        (place,) = (place for place in places if Path(value).is_relative_to(place))
        return f"{flag}={places[place] / Path(value).relative_to(place)}"

    return list(map(mapped, arguments))


def start(objects, root, existing=None):
    variables = {each["name"]: each["value"] for each in container(objects).get("env", [])}
    command = [COMMAND, *mount(objects, root, existing or {})]
    return Service(command=command, env=os.environ | variables, bind=None)


def get(service, path, scheme="http", token=None, context=None):
    address = urlsplit(service.url).netloc
    if scheme.lower() == "https":
        connection = http.client.HTTPSConnection(address, timeout=30, context=context)
    else:
        connection = http.client.HTTPConnection(address, timeout=30)
    try:
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


def probes(objects, service, context=None):
    """The statuses of the startup, liveness and readiness probes."""
    ports = {port["name"]: port["containerPort"] for port in container(objects)["ports"]}
    asked = [container(objects)[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    assert {ports[probe["port"]] for probe in asked} == {8400}
    return [get(service, probe["path"], probe["scheme"], context=context).status for probe in asked]


@pytest.mark.parametrize("values", [LEAST, MOST], ids=["least", "most"])
def test_lint(helm, values):
    assert "0 chart(s) failed" in helm("lint", "--strict", values=values)


def test_the_default_tag_is_this_version(render):
    assert container(render(LEAST))["image"] == f"{LEAST['image']['repository']}:{__version__}"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"image": {}}, "publishes no image"),
        ({"sources": {}}, "no source"),
        ({"access": {}}, "No caller could be authenticated"),
        ({"access": {"trustedProxies": ["192.0.2.1"]}}, "No caller could be authenticated"),
        ({"access": {"tokens": ["a"], "allowUnauthenticated": True}}, "contradicts"),
        ({"access": {"tokens": ["a"], "existingSecret": "b"}}, "both give the tokens"),
        ({"access": SIGNED | {"allowUnauthenticated": True}}, "contradicts"),
        ({"access": SIGNED | {"audiences": []}}, "Set access.audiences and access.allowCallers"),
        ({"access": SIGNED | {"allowCallers": []}}, "Set access.audiences and access.allowCallers"),
        ({"access": {"tokens": ["a"], "audiences": ["a"]}}, "Set access.identities, or leave"),
        ({"access": SIGNED | {"identities": ["gke"]}}, "/access/identities/0"),
        ({"access": SIGNED, "monitoring": MONITORS}, "every scrape would be refused"),
        ({"monitoring": {"alerts": {"enabled": True}}}, "needs the pods scraped"),
        ({"pathPrefix": "tpu"}, "/pathPrefix"),
        ({"idleTimeoutSeconds": 0}, "/idleTimeoutSeconds"),
        ({"networkPolicy": {"admitHostNetwork": "false"}}, "/networkPolicy/admitHostNetwork"),
        ({"access": {"tokens": [""]}}, "/access/tokens/0"),
        ({"access": {"tokens": ["a,b"]}}, "/access/tokens/0"),
        ({"access": {"allowUnauthenticated": "false"}}, "/access/allowUnauthenticated"),
        ({"access": {"allowNetworks": ["office"]}}, "/access/allowNetworks/0"),
        ({"sources": {"projects": [123456789012]}}, "/sources/projects/0"),
        ({"sources": {"demo": True, "zones": [ZONE]}}, "narrows the listing"),
        ({"sources": {"demo": True, "kubernetes": {"namespaces": ["a"]}}}, "narrows a cluster"),
        ({"sources": {"compute": {"enabled": True}}}, "lists each project in Compute Engine"),
        ({"sources": {"projects": [PROJECT], "compute": {"order": "name"}}}, "Set sources.compute.enabled"),
        ({"sources": {"projects": [PROJECT], "compute": {"order": "id"}}}, "/sources/compute/order"),
        ({"sources": {"projects": [PROJECT], "compute": True}}, "/sources/compute"),
        ({"sources": {"gkeClusters": ["us-central2/a"]}}, "PROJECT/LOCATION/NAME"),
        ({"maxStaleSeconds": 5}, "expire between refreshes"),
        ({"history": {"existingClaim": "a", "storageClass": "b"}}, "both give the volume"),
        ({"history": {"existingClaim": "a"}, "sources": {"demo": True}}, "saves nothing"),
        ({"history": {"days": 0}}, "/history/days"),
        ({"history": {"size": "2 GB"}}, "/history/size"),
        ({"replicas": 1}, "/replicas"),
        ({"replicas": 7}, "maxReplicas"),
        ({"serviceAccount": {"create": False}}, "serviceAccount.name"),
        ({"replicaCount": 3}, "replicaCount"),
    ],
)
def test_values_that_cannot_work_are_refused(helm, change, complaint):
    assert complaint in helm("template", values=LEAST | change, succeeds=False)


@pytest.mark.usefixtures("monitor_kinds")
@pytest.mark.parametrize("values", [LEAST, MOST], ids=["least", "most"])
def test_a_restricted_namespace_accepts_every_object_and_the_pod(apiserver, restricted, render, values):
    objects = render(values, restricted)
    for each in objects:
        apiserver.apply(each)
    pod, pods = template(objects), f"/api/v1/namespaces/{restricted}/pods?dryRun=All&fieldValidation=Strict"
    pod["metadata"]["name"] = NAME
    accepted = apiserver.call("POST", pods, pod)["spec"]
    assert accepted["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    assert accepted["enableServiceLinks"] is False
    assert accepted["serviceAccountName"] == only(objects, "ServiceAccount")["metadata"]["name"]
    sleep = accepted["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert accepted["terminationGracePeriodSeconds"] > sleep + 10
    for selector in (
        only(objects, "Service")["spec"]["selector"],
        only(objects, "PodDisruptionBudget")["spec"]["selector"]["matchLabels"],
        only(objects, "NetworkPolicy")["spec"]["podSelector"]["matchLabels"],
    ):
        assert selector.items() <= pod["metadata"]["labels"].items()

    del pod["spec"]["securityContext"]["seccompProfile"]
    refused = apiserver.request("POST", pods, pod)
    assert (refused.status, "violates PodSecurity" in refused.text) == (403, True)


def test_an_upgrade_keeps_the_tokens_and_the_autoscalers_count(apiserver, restricted, helm, tmp_path):
    apiserver.kubeconfig(tmp_path / "kubeconfig").chmod(0o600)
    notes = helm("install", "--namespace", restricted, NAME, values=LEAST)
    assert f"TPU_DISCOVERY_URL=http://{NAME}.{restricted}.svc:8400" in notes
    assert not any(token in notes for token in TOKENS)
    secret = f"/api/v1/namespaces/{restricted}/secrets/{NAME}-tokens"
    deployment = f"/apis/apps/v1/namespaces/{restricted}/deployments/{NAME}"
    before = apiserver.call("GET", secret)["data"]
    apiserver.call("PATCH", f"{deployment}/scale", {"spec": {"replicas": 5}})

    helm("upgrade", "--namespace", restricted, NAME, values=LEAST | {"refreshSeconds": 7})
    upgraded = apiserver.call("GET", deployment)
    assert "--refresh=7" in container([upgraded])["args"]
    assert upgraded["spec"]["replicas"] == 5
    assert apiserver.call("GET", secret)["data"] == before


def test_a_claim_outlives_its_release_and_must_suit_several_nodes(apiserver, restricted, helm, tmp_path):
    apiserver.kubeconfig(tmp_path / "kubeconfig").chmod(0o600)
    claims = f"/api/v1/namespaces/{restricted}/persistentvolumeclaims"

    def install(history, **options):
        values = LEAST | {"history": history}
        return helm("upgrade", "--install", "--namespace", restricted, NAME, values=values, **options)

    assert "history ends with it" not in install({"storageClass": "shared"})
    assert "history ends with it" in install(None)
    kept = apiserver.call("GET", f"{claims}/{NAME}-history")
    assert "deletionTimestamp" not in kept["metadata"]
    install({"existingClaim": f"{NAME}-history"})
    spec = kept["spec"] | {"accessModes": ["ReadWriteOnce"]}
    apiserver.call("POST", claims, {"metadata": {"name": "disk"}, "spec": spec})
    assert "not ReadWriteMany" in install({"existingClaim": "disk"}, succeeds=False)


def test_a_rolling_update_keeps_the_history_and_records_each_event_once(render, tmp_path):
    def seen(service):
        return [each["type"] for each in get(service, "/events", token=TOKENS[0]).json["events"]]

    with Emulator() as emulator:
        emulator.cloud.create(node_name("trainer"))
        values = {"history": {"storageClass": "shared"}, "refreshSeconds": 0.2}
        objects = render(LEAST | values | {"extraArgs": [f"--api-endpoint={emulator.url}"]})
        with start(objects, tmp_path / "old") as old:
            old.await_ready()
            emulator.cloud.update(node_name("trainer"), health="TIMEOUT")
            eventually(lambda: seen(old))
            with start(objects, tmp_path / "new") as new:
                new.await_ready()
                emulator.cloud.update(node_name("trainer"), state="PREEMPTED")
                eventually(lambda: len(old.events("tpu_event")) == 2 and new.events("tpu_event"))
                assert old.stop() == 0
                assert seen(new) == ["unhealthy", "preempted"]


@pytest.mark.parametrize("narrowed", [False, True])
def test_the_role_is_the_plain_manifests_and_reaches_no_further(apiserver, restricted, render, narrowed):
    watched = apiserver.new_namespace()
    source = {"enabled": True, "namespaces": [watched] * narrowed}
    objects = render(LEAST | {"sources": {"kubernetes": source}}, restricted)
    plain = yaml.safe_load_all((ROOT / "deploy/kubernetes/rbac.yaml").read_text())
    assert (
        only(objects, "Role" if narrowed else "ClusterRole")["rules"] == only(plain, "ClusterRole")["rules"]
    )
    assert template(objects)["spec"]["automountServiceAccountToken"]
    for each in objects:
        apiserver.apply(each)
    token = apiserver.token(restricted, template(objects)["spec"]["serviceAccountName"])

    def status(path):
        return apiserver.request("GET", f"/api/v1/{path}", token=token).status

    eventually(lambda: status(f"namespaces/{watched}/pods") == 200)
    assert status("pods") == (403 if narrowed else 200)
    assert status(f"namespaces/{watched}/secrets") == 403


def test_without_the_kubernetes_source_the_pod_has_no_rights(render):
    objects = render(LEAST)
    assert not [each for each in objects if "Role" in each["kind"]]
    assert template(objects)["spec"]["automountServiceAccountToken"] is False
    assert only(objects, "HorizontalPodAutoscaler")["spec"]["minReplicas"] == 2


def test_the_network_policy_admits_those_named_and_no_one_else(render):
    (rule,) = only(render(MOST | {"networkPolicy": {"from": []}}), "NetworkPolicy")["spec"]["ingress"]
    networks = [peer["ipBlock"]["cidr"] for peer in rule["from"]]
    assert networks == ["192.0.2.0/25", "2001:db8::1/128", "192.0.2.200/32"]
    assert "ingress" not in only(render(LEAST | {"networkPolicy": {"from": []}}), "NetworkPolicy")["spec"]


@pytest.mark.parametrize(
    ("change", "admitted"),
    [
        ({}, False),
        ({"networkPolicy": {"admitHostNetwork": None}}, False),  # as with the values of an older chart
        ({"networkPolicy": {"admitHostNetwork": True}}, True),
    ],
)
def test_host_network_pods_are_admitted_or_else_helm_warns(helm, render, change, admitted):
    (rule,) = only(render(LEAST | change), "NetworkPolicy")["spec"]["ingress"]
    assert rule["ports"] == [{"protocol": "TCP", "port": 8400}]
    assert ("from" not in rule) == admitted
    notes = helm("install", "--dry-run=client", NAME, values=LEAST | change).partition("NOTES:")[2]
    assert ("admitHostNetwork=true" in notes) != admitted


def test_the_alert_rules_are_prometheus_own_for_this_releases_job(render):
    source = (ROOT / "deploy/prometheus/alerts.yml").read_text()
    assert (ROOT / "deploy/prometheus/alerts.yml").resolve() == (CHART / "alerts.yml").resolve()
    objects = render(LEAST | {"monitoring": MONITORS, "fullnameOverride": "tpus"})
    assert {only(objects, kind)["metadata"]["name"] for kind in ("Service", "PodMonitoring")} == {"tpus"}
    expected = yaml.safe_load(source)
    expected["groups"][0]["rules"][0]["expr"] = (
        'max by (job) (up{job="tpus"}) == 0\nor absent(up{job="tpus"})\n'
    )
    assert only(objects, "PrometheusRule")["spec"] == expected
    timed = [group | {"interval": "1m"} for group in expected["groups"]]
    assert only(objects, "Rules")["spec"] == {"groups": timed}
    assert only(objects, "PrometheusRule")["metadata"] == only(objects, "ServiceMonitor")["metadata"]


@pytest.mark.parametrize(
    ("off", "kinds"), [("alerts", []), ("serviceMonitor", ["Rules"]), ("podMonitoring", ["PrometheusRule"])]
)
def test_rules_come_only_on_request_and_for_a_scraper_in_use(render, off, kinds):
    objects = render(LEAST | {"monitoring": MONITORS | {off: {"enabled": False}}})
    assert [each["kind"] for each in objects if "Rule" in each["kind"]] == kinds


def test_every_source_reaches_the_settings_as_given(render, tmp_path):
    """--in-cluster reads fixed paths of a real pod, so these arguments are parsed and not run."""
    sources = MOST["sources"] | {"kubernetes": {"enabled": True, "namespaces": ["123", "no"]}}
    objects = render(MOST | {"sources": sources, "maxStaleSeconds": 2_000_000, "maxWaiters": 1_000_000})
    existing = {"123": {"tokens": b"a"}, "true": {"tls.crt": b"", "tls.key": b""}}
    parser, _ = build_parser("serve")
    settings = read_settings(
        read_flags(parser.parse_args(mount(objects, tmp_path / "pod", existing)), {}), {}
    )
    sources = settings.sources
    assert (sources["project"], sources["zone"]) == (("123456789012",), (ZONE,))
    assert (sources["in-cluster"], sources["namespace"]) == (True, ("123", "no"))
    assert (sources["compute"], sources["order"]) == (True, "name")
    assert sources["gke-cluster"] == ((None, "us-central2", "training"),)
    assert (settings.timing.max_stale, settings.max_waiters) == (2_000_000, 1_000_000)
    assert (settings.history_days, settings.idle_timeout) == (90.5, 620)
    assert [(each.name, each.subjects) for each in settings.access.issuers] == [("kubernetes", ("*: a, #b",))]
    assert list(map(str, settings.access.proxies)) == ["192.0.2.200/32"]
    annotations = only(objects, "ServiceAccount")["metadata"]["annotations"]
    assert annotations == {"a": "no", "iam.gke.io/gcp-service-account": "a@b.example"}


def test_the_rendered_command_passes_its_probes_and_wants_a_token(render, tmp_path):
    with Emulator() as emulator:
        emulator.cloud.put(node("trainer", "192.0.2.2"))
        objects = render(LEAST | {"extraArgs": [f"--api-endpoint={emulator.url}"]})
        with start(objects, tmp_path) as service:
            eventually(lambda: probes(objects, service) == [200, 200, 200])
            for token in TOKENS:
                assert get(service, "/tpus/trainer/master", token=token).text == "grpc://192.0.2.2:8470\n"
            assert get(service, "/tpus/trainer/master").status == 401
            assert get(service, "/tpus/trainer/master", token="12345").status == 401
            saved = (tmp_path / "volumes/state").rglob
            eventually(lambda: any(b"192.0.2.2" in file.read_bytes() for file in saved("*.json")))
            assert service.stop() == 0

    # In the outage, a restarted container has its volume. A new pod is alive, but takes no traffic.
    with start(objects, tmp_path) as service:
        eventually(lambda: probes(objects, service) == [200, 200, 200])
        assert get(service, "/tpus/trainer/master", token=TOKENS[0]).stale
    with start(objects, tmp_path / "new") as service:
        assert probes(objects, service) == [200, 200, 503]


@pytest.mark.parametrize(
    ("compute", "status", "said"),
    [
        ({}, 404, "not_found"),
        (None, 404, "not_found"),  # as after `helm upgrade --reuse-values` from a chart without it
        ({"enabled": True}, 409, "unordered"),
        ({"enabled": True, "order": "name"}, 200, "grpc://192.0.2.3:8470"),
    ],
)
def test_compute_engine_is_listed_and_ordered_only_on_request(render, tmp_path, compute, status, said):
    with Emulator() as emulator:
        group = f"projects/{PROJECT}/zones/{ZONE}/instanceGroupManagers/train"
        hosts = {"instance_names": ["train-z", "train-a"], "addresses": ["192.0.2.2", "192.0.2.3"]}
        emulator.cloud.create_group(group, topology="2x4", **hosts)
        sources = {"projects": [PROJECT], "compute": compute}
        objects = render(LEAST | {"sources": sources, "extraArgs": [f"--api-endpoint={emulator.url}"]})
        with start(objects, tmp_path) as service:
            eventually(lambda: get(service, "/tpus/train/master", token=TOKENS[0]).status != 503)
            reply = get(service, "/tpus/train/master", token=TOKENS[0])
            assert (reply.status, said in reply.text) == (status, True)


def test_probes_and_both_scrapers_get_through_tls(render, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    pair = {"tls.crt": issued.cert_chain_pems[0].bytes(), "tls.key": issued.private_key_pem.bytes()}
    existing = {"pair": pair | {"ca.crt": authority.cert_pem.bytes()}}
    sources = {"inventory": MOST["sources"]["inventory"]}
    objects = render(LEAST | {"sources": sources, "tls": {"existingSecret": "pair"}, "monitoring": MONITORS})

    def read(reference):
        return (secrets(objects) | existing)[reference["name"]][reference["key"]].decode()

    (operator,) = only(objects, "ServiceMonitor")["spec"]["endpoints"]
    (google,) = only(objects, "PodMonitoring")["spec"]["endpoints"]
    assert only(objects, "Role")["rules"][0]["resourceNames"] == [f"{NAME}-tokens", "pair"]
    with start(objects, tmp_path, existing) as service:
        for scrape, token, tls in (
            (operator, operator["authorization"]["credentials"], operator["tlsConfig"]),
            (google, google["authorization"]["credentials"]["secret"], google["tls"]),
        ):
            assert tls["serverName"] == f"{NAME}.default.svc"
            context = ssl.create_default_context(cadata=read(tls["ca"]["secret"]))
            eventually(lambda context=context: probes(objects, service, context) == [200, 200, 200])
            assert get(service, scrape["path"], scrape["scheme"], None, context).status == 401
            reply = get(service, scrape["path"], scrape["scheme"], read(token), context)
            assert "tpu_discovery_tpus{" in reply.text


@pytest.mark.parametrize(
    ("access", "status"),
    [
        ({"allowNetworks": ["127.0.0.0/8"]}, 200),
        ({"allowNetworks": ["192.0.2.0/24"]}, 403),
        ({"allowUnauthenticated": True}, 200),
    ],
)
def test_the_other_ways_in(render, tmp_path, access, status):
    objects = render(LEAST | {"sources": {"demo": True}, "access": access})
    with start(objects, tmp_path) as service:
        eventually(lambda: probes(objects, service) == [200, 200, 200])
        assert get(service, "/tpus/demo-v4-32/master").status == status


def test_a_signed_caller_gets_in_under_the_prefix_and_is_logged(render, tmp_path):
    with StandInIssuer() as issuer:
        access = {"identities": [issuer.url], "audiences": [AUDIENCE], "allowCallers": ["*@example.com"]}
        values = {
            "sources": {"demo": True},
            "pathPrefix": "/tpu",
            "logRequests": True,
            "monitoring": MONITORS,
        }
        objects = render(LEAST | values | {"access": access | {"tokens": TOKENS}})
        assert template(objects)["spec"]["automountServiceAccountToken"] is False
        with start(objects, tmp_path) as service:
            eventually(lambda: probes(objects, service) == [200, 200, 200])
            path = "/tpu/tpus/demo-v4-32/master"
            eventually(lambda: get(service, path, token=issuer.token()).status == 200)
            assert get(service, path, token=issuer.token(email="ada@example.org")).status == 403
            (scrape,) = only(objects, "ServiceMonitor")["spec"]["endpoints"]
            assert get(service, scrape["path"], token=TOKENS[0]).status == 200
            eventually(lambda: EMAIL in str(service.events("request")))


def documented():
    blocks = (ROOT / "docs/deployment.md").read_text().split("```yaml\n")[1:]
    return [yaml.safe_load(block.partition("```")[0]) for block in blocks]


def test_the_documented_values_render(render):
    values, _, _, outside, history = documented()
    assert only(render(values), "Service")["spec"]["type"] == "ClusterIP"
    assert only(render(values | history), "PersistentVolumeClaim")["spec"]["accessModes"] == ["ReadWriteMany"]
    assert only(render(values | outside), "Service")["spec"]["externalTrafficPolicy"] == "Local"


def test_the_documented_pod_gets_in_by_its_service_account(apiserver, restricted, render, tmp_path):
    """The service gets a /var/run of its own, with the token that a kubelet would mount for its pod."""
    _, signed, pod, _, _ = documented()
    objects = render(LEAST | signed | {"sources": {"demo": True}}, restricted)
    assert template(objects)["spec"]["automountServiceAccountToken"]
    apiserver.apply(only(objects, "ServiceAccount"))  # and no role
    account = tmp_path / "run/secrets/kubernetes.io/serviceaccount"
    account.mkdir(parents=True)
    (account / "token").write_text(apiserver.token(restricted, NAME))
    (account / "namespace").write_text(restricted)
    (account / "ca.crt").write_text(apiserver.ca_file.read_text())

    namespace, name = pod["metadata"]["namespace"], pod["spec"]["serviceAccountName"]
    for kind, called in (("Namespace", namespace), ("ServiceAccount", name)):
        apiserver.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": called}}, namespace)
    (source,) = apiserver.apply(pod)["spec"]["volumes"][0]["projected"]["sources"]
    asked = {"spec": {"audiences": [source["serviceAccountToken"]["audience"]]}}
    issued = apiserver.call("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token", asked)

    env = os.environ | {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(apiserver.port),
    }
    script = 'mount -n --bind "$0" /var/run && exec "$@"'
    own_run = "unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "run"
    with Service(command=(*own_run, COMMAND, *mount(objects, tmp_path, {})), env=env, bind=None) as service:
        eventually(lambda: get(service, "/tpus", token=issued["status"]["token"]).status == 200)
        assert get(service, "/tpus", token=apiserver.token(namespace, name)).status == 401
