"""A build's steps, and the template's sandboxes, trust the gateway besides the image's roots."""

from caisson_proto.api.v1 import build_pb2
from tests.support.registry.images import Image, entry, link, tar
from tests.support.registry.server import LOGIN
from tests.support.size import only_full

BUNDLE = "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
FACTS = """
grep -c BEGIN $SSL_CERT_FILE /etc/pki/tls/certs/ca-bundle.crt $PIP_CERT
grep -c "$(sed -n 3p $NODE_EXTRA_CA_CERTS)" $SSL_CERT_FILE $PIP_CERT /etc/pki/ca-trust/source/*/*
echo $JAVA_TOOL_OPTIONS
"""
WANTED = """\
/etc/caisson/trust/bundle.crt:2
/etc/pki/tls/certs/ca-bundle.crt:2
/own.pem:2
/etc/caisson/trust/bundle.crt:1
/own.pem:1
/etc/pki/ca-trust/source/anchors/caisson.crt:1
-Djavax.net.ssl.trustStore=/etc/caisson/trust/cacerts -Xmx64m
"""


@only_full
def test_an_image_of_red_hats_family(product, registry, musl):
    own = product.internet.web.authority.root.read_bytes()
    links = (
        link("etc/ssl/certs", "../pki/tls/certs"),
        link("etc/pki/tls/certs/ca-bundle.crt", f"/{BUNDLE}"),
    )
    layer = tar(entry(BUNDLE, own), entry("own.pem", own), *links)
    env = ["PIP_CERT=/own.pem", "JAVA_TOOL_OPTIONS=-Xmx64m"]
    recipe = build_pb2.Recipe(image=registry.push("rocky:1", Image([musl, layer], {"Env": env})))
    recipe.login.username, recipe.login.password = LOGIN
    recipe.steps.add().run.argv.extend(["sh", "-c", f"({FACTS}) > /in-step"])
    # The SDK describes no steps by itself.
    call = product.client._transport.call
    build = call(
        build_pb2.CreateBuildRequest(template="rocky"), build_pb2.CreateBuildResponse
    ).build
    call(
        build_pb2.StartBuildRequest(build_id=build.id, recipe=recipe), build_pb2.StartBuildResponse
    )
    product.client.builds.wait(build.id, on_log=print)
    with product.sandbox("rocky") as box:
        assert box.files.read_text("/in-step") == box.run(FACTS).stdout == WANTED
