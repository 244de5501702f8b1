"""One installation on the small internet, watched by a real collector and a real Prometheus."""

import asyncio
import json
import re
import secrets
import shutil
import sys
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest

from caisson import Sandbox
from caisson_bench.harness.processes import listens, serving
from caisson_lib.base.home import Home
from caisson_lib.cluster.certificates import ClusterAuthority, new_key, public_key_of
from caisson_lib.cluster.credentials import Credentials
from caisson_lib.cluster.identity import Identity, Kind
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import Images
from tests.support.collector import collector_program, real_collector, tap
from tests.support.installation import CACHE, Installation
from tests.support.prometheus import MONITORING, Prometheus, program
from tests.support.testbed.internet import small_internet
from tests.support.testbed.product import Product

# The namespace is the tests' own, so every port is free.
METRICS_PORT, CLUSTERED_PORT = 9470, 9480


@contextmanager
def prometheus_in(namespace, folder):
    """With the shipped configuration, made quicker and given one more target."""
    shipped = (MONITORING / "prometheus.yml").read_text()
    text = shipped.replace("15s", "2s")
    text = re.sub(r"\w+\.yml", lambda name: str(MONITORING / name[0]), text)
    more = {"job_name": "cluster", "static_configs": [{"targets": [f"127.0.0.1:{CLUSTERED_PORT}"]}]}
    (folder / "prometheus.yml").write_text(f"{text}  - {json.dumps(more)}\n")
    command = [
        program("prometheus"),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/series",
        "--web.listen-address=127.0.0.1:9090",
    ]
    log = folder / "prometheus.log"
    with serving(namespace, command, log=log, ready=lambda: "Server is ready" in log.read_text()):
        yield Prometheus("http://127.0.0.1:9090")


@contextmanager
def clustered_api(namespace, folder):
    """An api with no peers, for the series that only a cluster has."""
    authority, key = ClusterAuthority.new(), new_key()
    certificate = authority.certify(Identity(Kind.API), public_key_of(key), timedelta(days=10))
    Credentials(authority.certificate, certificate, key).write(folder / "tls")
    home = Home(folder / "home")
    env = {
        "CAISSON_HOME": str(home.path),
        "CAISSON_CLUSTER_SCHEDULER": "127.0.0.1",
        "CAISSON_CLUSTER_VAULT": "127.0.0.1",
        "CAISSON_CLUSTER_TLS_DIR": str(folder / "tls"),
        "CAISSON_METRICS_HOST": "0.0.0.0",
        "CAISSON_METRICS_PORT": str(CLUSTERED_PORT),
    }
    try:
        with serving(
            namespace,
            [sys.executable, "-P", "-m", "caisson_api"],
            log=folder / "api.log",
            # Not the default address, which shows that the setting took effect.
            ready=lambda: listens(namespace, "127.0.0.2", CLUSTERED_PORT),
            env=env,
        ):
            yield
    finally:
        shutil.rmtree(home.runtime, ignore_errors=True)


def do_a_job(product):
    """Creates a sandbox, uses a secret in it, is refused a host, and sends the api nonsense."""
    http, private = product.installation.http, f"private{secrets.token_hex(8)}"
    value = secrets.token_hex(16)
    product.client.secrets.set("WATCHED", value, hosts=["api.test"])
    asked = {
        "policy": {"allow": [{"host": "api.test"}]},
        "secrets": ["WATCHED"],
        "env": {"A": private},
    }
    reply = http.post("/v1/sandboxes", json=asked | {"labels": {private: private}})
    assert reply.is_success, reply.text
    box = Sandbox.connect(reply.json()["sandbox"]["id"], client=product.client)
    script = f'curl -fsS -H "Authorization: Bearer $WATCHED" https://api.test/{private}'
    assert box.run(f"{script}; curl -s https://{private}.test/").stdout == "hello from api.test"
    box.files.write(f"/tmp/{private}", private)
    refusals = [
        http.get(f"/v1/sandboxes/{private}"),
        http.get(f"/sandboxes/{private}"),
        http.get(f"/v1/{private}"),
        http.get("/v1/sandboxes", headers={"authorization": f"Bearer {private}"}),
        http.get(f"/v1/sandboxes/{box.id}/files/content?path=/{private}"),
        http.get(f"/{private}", headers={"host": f"80-{box.id}.localhost"}),
    ]
    assert not any(refusal.is_success for refusal in refusals)
    # The errors quote it, so it would be wherever their messages went.
    assert private in refusals[0].text
    assert private in refusals[4].text
    return SimpleNamespace(
        box=box,
        create=reply.headers["x-trace-id"],
        refused=refusals[4].headers["x-trace-id"],
        secrets=[private, value, product.installation.api_key.rpartition("_")[2]],
    )


@pytest.fixture(scope="package")
def stage(tmp_path_factory, needs_vm):
    # The namespace has no way to any archive.
    asyncio.run(Images(CACHE, VmmSettings()).build("base", print))
    collector_program(), program("prometheus"), program("promtool")
    folder, token = tmp_path_factory.mktemp("observed"), secrets.token_hex(16)
    with ExitStack() as stack:
        enter = stack.enter_context
        screen = enter(real_collector(token))
        # A Unix socket leads out of the namespace.
        sent = enter(tap(screen.address, socket_path=folder / "tap"))
        # Only now, since it can leave gRPC's threads in a namespace.
        internet = enter(small_internet())
        settings = {
            "otlp_endpoint": sent.endpoint,
            "metrics": {"port": METRICS_PORT},
            "netgw": internet.netgw_settings,
            "scheduler": {"pool_size": 1, "patience_seconds": 1},
        }
        env = {
            "OTEL_EXPORTER_OTLP_INSECURE": "true",
            "OTEL_BSP_SCHEDULE_DELAY": "200",
            "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer%20{token}",
        }
        installation = enter(Installation(settings, namespace=internet.worker.path, env=env))
        product = Product(internet, installation)
        enter(product.client)
        enter(clustered_api(internet.worker, folder))
        prometheus = enter(prometheus_in(internet.worker, folder))
        with internet.worker.entered():
            job = do_a_job(product)
        job.secrets.append(token)
        yield SimpleNamespace(
            product=product, screen=screen, sent=sent, prometheus=prometheus, job=job
        )


@pytest.fixture(autouse=True)
def in_the_namespace(stage):
    with stage.product.internet.worker.entered():
        yield
