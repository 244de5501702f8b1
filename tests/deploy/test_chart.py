"""What the chart renders, as a real kube-apiserver judges it."""

import json

import pytest

from caisson_lib.home import Home
from caisson_lib.settings import parse_settings
from tests.deploy.release import CHART, CONTROL

LEAST = ("--set", "image.repository=caisson", "--set", "settings.store.url=s3://caisson")
NAMESPACE = "checked"


@pytest.fixture(scope="module", autouse=True)
def _namespace(kube):
    kube.run("kubectl", "create", "namespace", NAMESPACE)
    kube.run("kubectl", "label", "ns", NAMESPACE, "pod-security.kubernetes.io/warn=restricted")


def render(kube, *values, release="caisson", check=True):
    return kube.run("helm", "-n", NAMESPACE, "template", release, CHART, *values, check=check)


def submit(kube, manifests, check=True):
    options = ("--dry-run=server", "--validate=strict", "-o", "jsonpath={@}{'\\n'}", "-f", "-")
    return kube.run("kubectl", "-n", NAMESPACE, "create", *options, input=manifests, check=check)


def templates(kube, *values):
    """Each component's pod, with the server's defaults."""
    accepted = map(json.loads, submit(kube, render(kube, *values).stdout).stdout.splitlines())
    pods = (each["spec"]["template"] for each in accepted if "template" in each.get("spec", {}))
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in pods}


def settings_of(pod, tmp_path):
    return parse_settings(Home(tmp_path), pod["metadata"]["annotations"]["caisson/settings"], {})


@pytest.mark.parametrize(
    ("release", "values"),
    [
        ("caisson", LEAST),
        ("caisson", ("-f", CHART / "values-kind.yaml")),
        ("prod", ("-f", CHART / "values-eks.yaml")),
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
    lines = submit(kube, render(kube, *LEAST).stdout).stdout.splitlines()
    held = {(each["kind"], each["metadata"]["name"]): each for each in map(json.loads, lines)}
    for name in (f"caisson-{service}" for service in CONTROL):
        deployment = held["Deployment", name]["spec"]
        assert held["HorizontalPodAutoscaler", name]["spec"]["scaleTargetRef"]["name"] == name
        assert held["PodDisruptionBudget", name]["spec"]["selector"] == deployment["selector"]
        volumes = deployment["template"]["spec"]["volumes"]
        assert [v["secret"]["secretName"] for v in volumes if "secret" in v] == [f"{name}-keys"]
        is_headless = held["Service", name]["spec"]["clusterIP"] == "None"
        assert is_headless == (name != "caisson-api")


def test_settings_survive_helms_numbers_and_tables(kube, tmp_path):
    vmm = {"max_disk_mib": 10_000_000, "registry_mirrors": {"docker.io": "mirror.example.com"}}
    values = {"settings": {"log_level": "debug", "vmm": vmm}}
    (tmp_path / "values.json").write_text(json.dumps(values))
    pods = templates(kube, "-f", CHART / "values-eks.yaml", "-f", tmp_path / "values.json")
    read = {name: settings_of(pod, tmp_path) for name, pod in pods.items()}
    assert {each.log_level for each in read.values()} == {"debug"}
    assert read["worker"].vmm.model_dump(include=set(vmm)) == vmm
    assert read["api"].api.ingress_url == "https://sandboxes.example.com"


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
        ("settings.vmm.worker_id=same", "worker_id"),
        ("api.replica=3", "replica"),
        ("vault.replicas=9", "maxReplicas"),
        ("ingress.enabled=true", "hosts"),
    ],
)
def test_a_bad_value_is_named(kube, value, named):
    refused = render(kube, *LEAST, "--set", value, check=False)
    assert refused.returncode and named in refused.stderr
