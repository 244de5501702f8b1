"""kube-apiserver and etcd on a network namespace's loopback, with no controller and no node."""

import json
import secrets
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from caisson_bench.harness.namespaces import new_namespace
from tests.support.conda import conda_bin
from tests.support.installation import wait_for

PACKAGES = (
    "kubernetes-helm=4.2.0",
    "kubernetes-server=1.34.3",
    "kubernetes-client=1.34.3",
    "etcd=3.4.16",
)


class ApiServer:
    def __init__(self, stack):
        self._stack = stack
        self._programs = conda_bin(*PACKAGES)
        self._network = stack.enter_context(new_namespace())
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="caisson-k8s-")))

    def start(self):
        token = secrets.token_hex(16)
        cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": "apiserver.crt"}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self._folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        (self._folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        make_key = ["openssl", "genrsa", "-out", self._folder / "accounts.key", "2048"]
        subprocess.run(make_key, capture_output=True, check=True)
        etcd = "http://127.0.0.1:2379"
        self._serve("etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}")
        server = self._serve(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )

        def is_ready():
            assert server.poll() is None, (self._folder / "kube-apiserver.log").read_text()[-3000:]
            return self.run("kubectl", "get", "--raw=/readyz", check=False).returncode == 0

        wait_for(is_ready, "kube-apiserver")

    def begin(self, program, *arguments):
        """Starts helm or kubectl, which know of this server alone."""
        return self._spawn(
            program,
            f"--kubeconfig={self._folder / 'kubeconfig'}",
            *arguments,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, program, *arguments, input="", check=True):
        process = self.begin(program, *arguments)
        output, errors = process.communicate(input)
        assert not check or process.returncode == 0, errors
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def objects(self, namespace, kinds):
        listed = self.run("kubectl", "-n", namespace, "get", kinds, "-o", "json")
        return json.loads(listed.stdout)["items"]

    def _serve(self, program, *arguments):
        with (self._folder / f"{program}.log").open("wb") as log:
            return self._spawn(program, *arguments, stdout=log, stderr=log)

    def _spawn(self, program, *arguments, **options):
        argv = [self._programs / program, *map(str, arguments)]
        with self._network.entered():
            process = subprocess.Popen(
                argv, cwd=self._folder, env={"HOME": str(self._folder)}, **options
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


@contextmanager
def api_server():
    with ExitStack() as stack:
        server = ApiServer(stack)
        server.start()
        yield server
