"""The chart, installed with the values for Kind as the manual says, and its pods run.

The api and the database have TLS, each from an authority of its own.
"""

import base64
import json
import os
import subprocess
import tempfile
from ipaddress import ip_address
from pathlib import Path

from caisson import Client
from caisson_bench.harness.namespaces import new_namespace
from tests.support import seaweedfs
from tests.support.cluster.database import Database
from tests.support.conda import conda_bin
from tests.support.installation import CACHE, CAISSON, PATIENCE, wait_for
from tests.support.kubernetes.node import Node
from tests.support.kubernetes.pod import Pod
from tests.support.kubernetes.policies import ruleset, selects
from tests.support.openssl import certificate

ROOT = Path(__file__).parents[3]
CHART = ROOT / "deploy/chart"
NAMESPACE = "sandboxes"
OUTSIDE = "10.78.0.1"
NODE_NAME = "ip-10-0-1-5.ec2.internal"
CONTROL = ("api", "scheduler", "vault")
_NODE_CACHE = "/var/cache/images"
_VALUES = {
    "scheduler": {"replicas": 2},
    "secrets": {"tls": "caisson-tls", "databaseTls": "caisson-database-tls"},
    "settings": {
        "api": {"behind_tls_proxy": False},
        "scheduler": {
            "pool_size": 0,
            "default_memory_mib": 256,
            "reconcile_seconds": 0.5,
            "worker_timeout_seconds": 10,
            "worker_lost_seconds": 15,
        },
        "vmm": {
            "cache_dir": "/images",
            "boot_timeout_seconds": PATIENCE,
            "aslr_in_emulation": False,
        },
    },
    "worker": {
        "extraVolumes": [{"name": "images", "hostPath": {"path": _NODE_CACHE, "type": ""}}],
        "extraVolumeMounts": [{"name": "images", "mountPath": "/images"}],
    },
    "networkPolicy": {"metricsFrom": [{"ipBlock": {"cidr": f"{OUTSIDE}/32"}}]},
}
# Every pod that may run has its address from the start, as names resolve through /etc/hosts.
_PLACES = ("seaweedfs", "migrate", "api", "scheduler", "scheduler-2", "vault", "worker")
ADDRESSES = {name: str(ip_address(OUTSIDE) + 1 + n) for n, name in enumerate(_PLACES)}


class Release:
    """Use it from a thread that has entered `outside`, where the operator and PostgreSQL are."""

    def __init__(self, kube, stack):
        self.kube, self._stack, enter = kube, stack, stack.enter_context
        self.folder = Path(enter(tempfile.TemporaryDirectory(prefix="caisson-operator-")))
        self.outside = enter(new_namespace())
        self.outside.ip(
            "link add name pods type bridge",
            f"address add {OUTSIDE}/24 dev pods",
            "link set dev pods up",
        )
        self._networks = {name: self._plug_in(name) for name in _PLACES}
        self.database = enter(Database(self.outside, OUTSIDE))
        self.pods, self._nodes = {}, []
        self._control_node = self.new_node("control")
        self.url, self.api_key = f"https://{ADDRESSES['api']}:8470", ""
        self.authority = self.folder / "api-ca.crt"
        stack.callback(self._end)

    def kubectl(self, *arguments, **options):
        return self.kube.run("kubectl", "-n", NAMESPACE, *arguments, **options).stdout

    def caisson(self, *arguments):
        env = {"CAISSON_URL": self.url, "CAISSON_API_KEY": self.api_key, "PATH": os.defpath}
        env["CAISSON_CA_CERT"] = str(self.authority)
        done = subprocess.run(
            [CAISSON, *arguments], cwd=self.folder, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def install(self):
        self.kubectl("create", "namespace", NAMESPACE)
        self.kubectl("create", "serviceaccount", "default")
        self.kubectl("apply", "-f", ROOT / "deploy/kind/backing.yaml")
        self.start("seaweedfs")
        self._give_certificates()
        self.caisson("cluster", "init", "keys")
        self.give_keys(self.folder / "keys")
        (self.folder / "url").write_text(f"postgresql://caisson@{OUTSIDE}/postgres\n")
        self.put_secret("caisson-database", f"--from-file={self.folder / 'url'}")
        assert self.upgrade().returncode == 0, self.complaints()
        self.start_control()
        self.api_key = self.pods["vault"].exec("vault", "caisson", "cluster", "admin-key").strip()
        client = Client(self.url, self.api_key, ca_cert=self.authority)
        self.client = self._stack.enter_context(client)
        self.give_token()
        self.pods["seaweedfs"].wait_ready()
        self.start_worker(self.new_node())

    def put_secret(self, name, source):
        self.kubectl("delete", "secret", name, "--ignore-not-found")
        self.kubectl("create", "secret", "generic", name, source)

    def give_keys(self, folder):
        for name in CONTROL:
            self.put_secret(f"caisson-{name}-keys", f"--from-file={folder / name}")

    def give_token(self):
        token = self.caisson("worker", "token", "--uses", "1000", "--expires-in", "90d")
        (self.folder / "token").write_text(token)
        self.put_secret("caisson-join", f"--from-file={self.folder / 'token'}")

    def upgrade(self, *more):
        """Runs helm, and the hook that it waits for."""
        (self.folder / "values.json").write_text(json.dumps(_VALUES))
        values = ("-f", CHART / "values-kind.yaml", "-f", self.folder / "values.json", *more)
        helm = self.kube.begin(
            "helm", "-n", NAMESPACE, "upgrade", "--install", "caisson", CHART, *values
        )

        def has_hook():
            assert helm.poll() is None, helm.communicate()
            return self.kube.objects(NAMESPACE, "jobs")

        (job,) = wait_for(has_hook, "the hook")
        (pod,) = self.start("migrate")
        self._end_job(job, failed=pod.processes["migrate"].wait() != 0)
        helm.communicate()
        return helm

    def start_control(self):
        for pod in self.start("vault", "scheduler", "scheduler-2", "api"):
            pod.wait_ready()

    def start_worker(self, node):
        """Gives its name, once it can take sandboxes."""
        (pod,) = self.start("worker", node=node)
        pod.wait_ready()
        name = node.host_path("/var/lib/caisson/identity/name").read_text().strip()

        def has_joined():
            return any(w.id == name and w.platform for w in self.client.workers.list())

        wait_for(has_joined, "the worker")
        return name

    def new_node(self, name=NODE_NAME):
        self._nodes.append(node := Node(name))
        node.host_path(_NODE_CACHE).parent.mkdir(parents=True)
        node.host_path(_NODE_CACHE).symlink_to(CACHE)
        return node

    def start(self, *places, node=None):
        """From what the apiserver now holds."""
        kinds = "pods,jobs,deployments,daemonsets,services,secrets,networkpolicies"
        held = self.kube.objects(NAMESPACE, kinds)
        templates, secrets = _templates(held), _secrets(held)
        labels = {ADDRESSES[place]: each["metadata"]["labels"] for place, each in templates.items()}
        policies = [each for each in held if each["kind"] == "NetworkPolicy"]
        for place in places:
            network, address = self._networks[place], ADDRESSES[place]
            network.run("nft", "-f", "-", script=ruleset(policies, labels[address], labels))
            programs = conda_bin(seaweedfs.PACKAGE) if place == "seaweedfs" else None
            self.pods[place] = Pod(
                *(templates[place], node or self._control_node, network, address),
                *(secrets, _hosts(held, labels), programs),
            )
            self.pods[place].start()
        return [self.pods[place] for place in places]

    def complaints(self):
        return "\n".join(line for pod in self.pods.values() for line in pod.odd_lines())

    def _give_certificates(self):
        folder = self.folder
        for name, address in (("api", ADDRESSES["api"]), ("database", OUTSIDE)):
            certificate(
                folder, name, signer=certificate(folder, f"{name}-ca"), names=f"IP:{address}"
            )
        self.database.serve_tls(folder / "database.pem")
        self.put_secret("caisson-database-tls", f"--from-file=ca.crt={folder}/database-ca.crt")
        pair = (f"--cert={folder}/api.crt", f"--key={folder}/api.key")
        self.kubectl("create", "secret", "tls", "caisson-tls", *pair)

    def _plug_in(self, place):
        network = self._stack.enter_context(new_namespace())
        self.outside.connect(place, network, "eth0")
        self.outside.ip(f"link set dev {place} master pods")
        network.ip(f"address add {ADDRESSES[place]}/24 dev eth0")
        return network

    def _end_job(self, job, failed):
        kinds = ("FailureTarget", "Failed") if failed else ("SuccessCriteriaMet", "Complete")
        time = job["metadata"]["creationTimestamp"]
        status = {"conditions": [{"type": kind, "status": "True"} for kind in kinds]}
        status |= {"startTime": time} | ({} if failed else {"completionTime": time})
        patch = ("--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))
        self.kubectl("patch", "job", job["metadata"]["name"], *patch)

    def _end(self):
        for pod in self.pods.values():
            pod.kill()
        for node in self._nodes:
            node.destroy()


def _templates(held):
    found = {}
    for each in held:
        name, spec = each["metadata"]["name"].removeprefix("caisson-"), each.get("spec", {})
        if each["kind"] == "Pod" or "template" in spec:
            for number in range(1, spec.get("replicas", 1) + 1):
                found[name if number == 1 else f"{name}-{number}"] = spec.get("template", each)
    return {place: template for place, template in found.items() if place in ADDRESSES}


def _secrets(held):
    return {
        each["metadata"]["name"]: {k: base64.b64decode(v).decode() for k, v in each["data"].items()}
        for each in held
        if each["kind"] == "Secret"
    }


def _hosts(held, labels):
    """A Service's names stand for its pods' addresses, as those of a headless one do."""
    lines = ["127.0.0.1 localhost"]
    for service in (each for each in held if each["kind"] == "Service"):
        name, selector = service["metadata"]["name"], {"matchLabels": service["spec"]["selector"]}
        chosen = (address for address, its in labels.items() if selects(selector, its))
        lines += [f"{address} {name}.{NAMESPACE}.svc {name}" for address in chosen]
    return "\n".join([*lines, ""])
