"""What the chart renders, as a real kube-apiserver judges it."""

import json
import re
from ipaddress import collapse_addresses, ip_network
from itertools import product

import pytest

from caisson_lib.base.home import Home
from caisson_lib.settings import parse_settings
from tests.support.kubernetes.vpc_cni import Egress
from tests.system.deploy.release import CHART, CONTROL

pytestmark = pytest.mark.download

LEAST = ("--set", "image.repository=caisson,settings.store.url=s3://caisson,secrets.tls=api-tls")
EKS = ("-f", CHART / "values-eks.yaml")
NAMESPACE = "checked"
PRIVATE = ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"]


@pytest.fixture(scope="module", autouse=True)
def _namespace(kube):
    kube.run("kubectl", "create", "namespace", NAMESPACE)
    kube.run("kubectl", "label", "ns", NAMESPACE, "pod-security.kubernetes.io/warn=restricted")


def render(kube, *values, release="caisson", check=True):
    return kube.run("helm", "-n", NAMESPACE, "template", release, CHART, *values, check=check)


def submit(kube, manifests, check=True):
    options = ("--dry-run=server", "--validate=strict", "-o", "jsonpath={@}{'\\n'}", "-f", "-")
    return kube.run("kubectl", "-n", NAMESPACE, "create", *options, input=manifests, check=check)


def accepted(kube, *values):
    """Every object, with the server's defaults."""
    return [*map(json.loads, submit(kube, render(kube, *values).stdout).stdout.splitlines())]


def templates(kube, *values):
    return pods_in(accepted(kube, *values))


def pods_in(held):
    pods = (each["spec"]["template"] for each in held if "template" in each.get("spec", {}))
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in pods}


def secrets_of(pod):
    return {each["secret"]["secretName"] for each in pod["spec"]["volumes"] if "secret" in each}


def settings_of(pod, tmp_path):
    return parse_settings(Home(tmp_path), pod["metadata"]["annotations"]["caisson/settings"], {})


@pytest.mark.parametrize(
    ("release", "values"),
    [
        ("caisson", LEAST),
        ("caisson", ("-f", CHART / "values-kind.yaml")),
        ("prod", EKS),
        ("r" * 53, (*LEAST, "--set", "worker.updateStrategy=OnDelete,networkPolicy.enabled=false")),
    ],
    ids=["least", "kind", "eks", "long-name"],
)
def test_the_server_accepts_it_and_only_workers_are_not_restricted(kube, release, values):
    (warning,) = submit(kube, render(kube, *values, release=release).stdout).stderr.splitlines()
    assert 'privileged (containers "netgw", "vmm"' in warning


def test_the_server_would_refuse_a_misspelt_field(kube):
    manifests = render(kube, *LEAST).stdout.replace("hostPID", "hostPid")
    assert "unknown field" in submit(kube, manifests, check=False).stderr


def test_each_control_service_scales_and_has_a_budget_and_only_its_own_keys(kube):
    held = {(each["kind"], each["metadata"]["name"]): each for each in accepted(kube, *LEAST)}
    for name in (f"caisson-{service}" for service in CONTROL):
        deployment = held["Deployment", name]["spec"]
        assert held["HorizontalPodAutoscaler", name]["spec"]["scaleTargetRef"]["name"] == name
        assert held["PodDisruptionBudget", name]["spec"]["selector"] == deployment["selector"]
        assert secrets_of(deployment["template"]) - {"api-tls"} == {f"{name}-keys"}
        is_headless = held["Service", name]["spec"]["clusterIP"] == "None"
        assert is_headless == (name != "caisson-api")


def test_settings_survive_helms_numbers_and_tables(kube, tmp_path):
    vmm = {"max_disk_mib": 10_000_000, "registry_mirrors": {"docker.io": "mirror.example.com"}}
    values = {"settings": {"log_level": "debug", "vmm": vmm}}
    (tmp_path / "values.json").write_text(json.dumps(values))
    pods = templates(kube, *EKS, "-f", tmp_path / "values.json")
    read = {name: settings_of(pod, tmp_path) for name, pod in pods.items()}
    assert {each.log_level for each in read.values()} == {"debug"}
    assert read["worker"].vmm.model_dump(include=set(vmm)) == vmm
    assert read["api"].api.ingress_url == "https://sandboxes.example.com"


@pytest.mark.parametrize(
    ("values", "controller", "scheme"),
    [
        ("secrets.tls=", "alb", "HTTP"),
        ("secrets.tls=api-tls", "alb", "HTTPS"),
        ("secrets.tls=api-tls,ingress.className=nginx", "nginx", "HTTPS"),
    ],
)
def test_all_that_calls_the_api_agrees_on_tls(kube, tmp_path, values, controller, scheme):
    held = accepted(kube, *EKS, "--set", values)
    pods = pods_in(held)
    api = settings_of(pods["api"], tmp_path).api
    assert api.exposure is None and api.scheme == scheme.lower()
    (container,) = pods["api"]["spec"]["containers"]
    for probe in ("startupProbe", "livenessProbe"):
        assert container[probe]["httpGet"]["scheme"] == scheme
    (notes,) = (each["metadata"]["annotations"] for each in held if each["kind"] == "Ingress")
    assert notes[f"{controller}.ingress.kubernetes.io/backend-protocol"] == scheme

    def holders(secret):
        return {name for name, pod in pods.items() if secret in secrets_of(pod)}

    assert holders("api-tls") == ({"api"} if scheme == "HTTPS" else set())
    assert holders("caisson-database-tls") == {"scheduler", "vault", "migrate"}


def test_an_ingress_needs_tls_of_its_own(kube):
    plain = (*LEAST, "--set", "ingress.enabled=true,ingress.hosts={caisson.example.com}")
    assert "Set ingress.tls" in render(kube, *plain, check=False).stderr
    for cure in ("ingress.tls[0].secretName=front", "settings.api.behind_tls_proxy=true"):
        assert "kind: Ingress" in render(kube, *plain, "--set", cure).stdout
    alb = (*EKS, "--set", "secrets.tls=api-tls,settings.api.behind_tls_proxy=false")
    assert "kind: Ingress" in render(kube, *alb).stdout


def test_on_eks_a_worker_stops_filling_its_disk_before_the_kubelet_evicts(kube, tmp_path):
    worker = settings_of(templates(kube, *EKS)["worker"], tmp_path)
    disk_mib = int(re.search(r"disk of (\d+) GiB", EKS[1].read_text())[1]) << 10
    caches = worker.vmm.build_cache_mib + worker.store.cache_mib
    assert disk_mib / 10 < worker.vmm.disk_reserve_mib < disk_mib / 2 - caches


def test_on_eks_the_policies_allow_what_they_say(kube, tmp_path):
    mirror = {"to": [{"ipBlock": {"cidr": "10.0.9.0/24"}}], "ports": [{"port": 443}]}
    more = {"workerEgress": [mirror, {"ports": [{"port": 3128}]}]}
    more["extraEgress"] = [{"ports": [{"port": 4317}]}]
    more["vaultEgress"] = [{"ports": [{"port": 3128}]}]
    (tmp_path / "values.json").write_text(json.dumps({"networkPolicy": more}))
    held = accepted(kube, *EKS, "-f", tmp_path / "values.json")
    pods = pods_in(held)
    names = (*CONTROL, "worker")
    labels = {f"10.0.1.{n}": pods[name]["metadata"]["labels"] for n, name in enumerate(names, 1)}
    policies = [each for each in held if each["kind"] == "NetworkPolicy"]
    _, scheduler, vault, worker = egress = [
        Egress(policies, each, labels) for each in labels.values()
    ]

    # kube-dns in either range that EKS picks, NodeLocal DNSCache, and the VPC's resolver.
    resolvers = ("172.20.0.10", "10.100.0.10", "169.254.20.10", "10.0.0.2")
    for pod, resolver, protocol in product(egress, resolvers, ("UDP", "TCP")):
        assert pod.allows(resolver, 53, protocol)
    assert all(pod.allows("10.0.7.7", 4317) for pod in egress)
    assert scheduler.allows("10.0.7.7", 5432) and vault.allows("10.0.7.7", 5432)
    assert vault.allows("10.0.7.7", 3128) and not scheduler.allows("10.0.7.7", 3128)
    assert vault.allows("203.0.113.1", 443) and not scheduler.allows("203.0.113.1", 443)
    assert not vault.allows("203.0.113.1", 80) and not vault.allows("10.0.9.9", 443)
    for allowed in (("10.0.1.2", 8472), ("10.0.1.3", 8473), ("10.0.9.9", 443), ("10.0.7.7", 3128)):
        assert worker.allows(*allowed)
    for refused in (("10.0.7.7", 5432), ("10.0.1.1", 8470), ("169.254.169.254", 80)):
        assert not worker.allows(*refused)

    (own,) = (each for each in policies if each["metadata"]["name"] == "caisson-worker")
    (public,) = (rule for rule in own["spec"]["egress"] if "ports" not in rule)
    ranges = [
        ip_network(each) for each in (*PRIVATE, *(p["ipBlock"]["cidr"] for p in public["to"]))
    ]
    assert sum(each.num_addresses for each in ranges) == 1 << 32
    assert [*collapse_addresses(ranges)] == [ip_network("0.0.0.0/0")]

    # The same addresses, written the short way, cost the worker its DNS.
    public["to"] = [{"ipBlock": {"cidr": "0.0.0.0/0", "except": PRIVATE}}]
    worker = Egress(policies, labels["10.0.1.4"], labels)
    assert worker.allows("203.0.113.1", 443) and worker.allows("10.0.1.2", 8472)
    assert not any(worker.allows(resolver, 53, "UDP") for resolver in resolvers)
    assert not worker.allows("10.0.7.7", 4317)


def test_the_vault_reaches_token_servers_as_the_gateway_reaches_hosts(kube, tmp_path):
    roots = {"name": "roots", "configMap": {"name": "roots"}}
    mount = {"name": "roots", "mountPath": "/roots"}
    values = {
        "settings": {"netgw": {"upstream_ca": "/roots/ca.pem"}},
        "secrets": {"vaultEnv": "proxy-login"},
        "vault": {"extraVolumes": [roots], "extraVolumeMounts": [mount]},
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    pods = templates(kube, *LEAST, "-f", tmp_path / "values.json")
    told = {name for name, pod in pods.items() if settings_of(pod, tmp_path).netgw.upstream_ca}
    assert told == {"vault", "worker", "migrate"}
    (container,) = pods["vault"]["spec"]["containers"]
    assert mount in container["volumeMounts"]
    assert "roots" in [each["name"] for each in pods["vault"]["spec"]["volumes"]]
    assert container["envFrom"] == [{"secretRef": {"name": "proxy-login"}}]


def test_a_control_services_setting_replaces_no_worker(kube):
    before = templates(kube, *LEAST)
    after = templates(kube, *LEAST, "--set", "settings.scheduler.pool_size=5")
    assert {name for name in before if before[name] != after[name]} == {"scheduler", "migrate"}


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("image.repository=", "repository"),
        ("settings.store.url=", "store/url"),
        ("settings.database_url=postgres://db", "database_url"),
        ("settings.vmm.registry_mirror_logins.localhost=me:secret", "registry_mirror_logins"),
        ("settings.vmm.worker_id=same", "worker_id"),
        ("secrets.tls=", "settings.api.behind_tls_proxy=true"),
        ("settings.api.tls_cert=/mine.crt", "tls_cert"),
        ("settings.api.behind_tls_proxy=no", "behind_tls_proxy"),
        ("api.replica=3", "replica"),
        ("vault.replicas=9", "maxReplicas"),
        ("ingress.enabled=true", "hosts"),
    ],
)
def test_a_bad_value_is_named(kube, value, named):
    refused = render(kube, *LEAST, "--set", value, check=False)
    assert refused.returncode and named in refused.stderr
