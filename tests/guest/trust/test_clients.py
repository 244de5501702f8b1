"""Real JDKs, Chromium and Debian's tools, in a copy of the host's files as the image."""

import os
import subprocess

import pytest

from caisson_guest.containers import root_files
from caisson_guest.trust import JAVA_STORE, adding, variables
from caisson_guest.trust.tree import inside
from tests.support.conda import conda_bin
from tests.support.host_copy import host_copy
from tests.support.size import only_full

pytestmark = pytest.mark.root

OWN_JDK = "/opt/java/openjdk"
NO_JDK = "rm -rf /usr/lib/jvm /usr/bin/java /etc/ssl/certs/java"
IMPORT = "keytool -importcert -noprompt -alias own -file /own.crt"
REACH = """
class Reach {
    public static void main(String[] urls) throws Exception {
        for (var url : urls) {
            try {
                java.net.URI.create(url).toURL().openStream().close();
                System.out.println(url);
            } catch (javax.net.ssl.SSLHandshakeException refused) {}
        }
    }
}"""


@pytest.fixture(scope="module")
def own_jdk(needs_download):
    """conda-forge's, whose store is its own, and PKCS #12."""
    return conda_bin("openjdk=21").parent / "lib/jvm"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("java")
    (folder / "Reach.java").write_text(REACH)
    subprocess.run(["javac", folder / "Reach.java"], check=True)
    return (folder / "Reach.class").read_bytes()


@pytest.fixture
def image(sites, program):
    with host_copy() as image:
        (image / "Reach.class").write_bytes(program)
        for name, site in sites.items():
            (image / f"{name}.crt").write_bytes(site.pem)
        yield image


@pytest.fixture
def add(image, trust):
    def add(env=None):
        with inside(image.root):
            return variables.merged(adding.add(trust, env or {}), env or {})

    return add


@pytest.fixture
def java(image, sites):
    """The sites that it reaches, and what it says on stderr."""

    def java(program, env=None):
        done = image.run(f"{program} -cp / Reach {' '.join(s.url for s in sites.values())}", env)
        return {name for name, site in sites.items() if site.url in done.stdout}, done.stderr

    return java


def count(image, store):
    return image.run(f"keytool -list -storepass changeit {store}").stdout.count("trustedCertEntry")


def test_debians_jdk_keeps_its_roots_and_says_nothing(image, add, java):
    image.run(f"{IMPORT} -cacerts -storepass changeit")
    before = count(image, "-cacerts")
    assert java("java") == ({"own"}, "")
    assert java("java", add()) == ({"own", "gateway"}, "")
    assert count(image, "-cacerts") == before + 1 > 100


def test_so_does_a_jdk_with_its_own_store(own_jdk, image, add, java):
    image.lay(own_jdk, OWN_JDK)
    image.run(f"{NO_JDK}; {OWN_JDK}/bin/{IMPORT} -cacerts -storepass changeit")
    assert java(f"{OWN_JDK}/bin/java") == ({"own"}, "")
    env = add()
    assert java(f"{OWN_JDK}/bin/java", env) == ({"own", "gateway"}, "")
    later = IMPORT.replace("own", "public")
    image.run(f"{OWN_JDK}/bin/{later} -cacerts -storepass changeit")
    assert java(f"{OWN_JDK}/bin/java", env)[0] == {"own", "gateway", "public"}


def test_a_jdk_that_is_unpacked_later(own_jdk, image, add, java):
    image.run(f"{NO_JDK}; cat /public.crt >> /etc/ssl/certs/ca-certificates.crt")
    env = add({variables.JAVA: "-Dmine=1"})
    image.lay(own_jdk, "/home/jdk")
    assert java("/home/jdk/bin/java")[0] == set()
    reached, said = java("/home/jdk/bin/java", env)
    assert reached == {"gateway", "public"} and f"{JAVA_STORE} -Dmine=1" in said


@only_full
@pytest.mark.parametrize("kind", ["JKS", "PKCS12"])
def test_a_store_that_the_image_names_and_has_a_password_for(image, add, java, kind):
    store = f"-keystore /store -storetype {kind} -storepass secret"
    image.run(f"keytool -genkeypair -keyalg EC -dname CN=me -keypass secret {store}")
    image.run(f"{IMPORT} {store}")
    own = "-Djavax.net.ssl.trustStore=/store -Djavax.net.ssl.trustStorePassword=secret"
    assert java("java", {variables.JAVA: own})[0] == {"own"}
    env = add({variables.JAVA: own})
    assert env[variables.JAVA] == own and java("java", env)[0] == {"own", "gateway"}
    assert "PrivateKeyEntry" in image.run(f"keytool -list {store}").stdout


@pytest.mark.browser
def test_chromium_as_any_user(image, add, sites):
    def reaches(user, name, program="chromium-headless-shell"):
        # None of these concerns trust. It cannot use its own sandbox under chroot.
        flags = "--headless --no-sandbox --disable-gpu --disable-background-networking"
        script = f"runuser -l {user} -c '{program} {flags} --dump-dom {sites[name].url}'"
        done = image.run(script, check=False)
        assert "reached" in done.stdout or "ERR_CERT_AUTHORITY_INVALID" in done.stdout + done.stderr
        return "reached" in done.stdout

    database = "/home/early/.local/share/pki/nssdb"
    image.run(f"""useradd early; mkdir -p {database}; certutil -N --empty-password -d {database}
        certutil -A -n own -t C,, -i /own.crt -d {database}; chown -R early /home/early""")
    assert not reaches("early", "gateway")
    add()
    assert reaches("early", "gateway") and reaches("early", "own")
    image.run("useradd -m later; useradd bare; install -d -o bare /home/bare")
    assert reaches("later", "gateway") and not reaches("later", "own")
    assert reaches("bare", "gateway", "chromium")


@pytest.fixture
def step(image, trust, tmp_path, monkeypatch):
    """Runs a script as BuildKit's steps are run."""
    monkeypatch.setattr(adding, "installed", lambda: trust)

    def step(script):
        journal = str(tmp_path / "journal")
        env = root_files.lend(str(image.root), {}, script, journal, is_step=True)
        image.run(script, env)
        root_files.take_back(journal)

    return step


def layer(image):
    paths = (path for path in image.upper.rglob("*") if path.is_symlink() or path.is_file())
    return {
        f"/{path.relative_to(image.upper)}": os.readlink(path).encode()
        if path.is_symlink()
        else path.read_bytes()
        for path in paths
    }


def test_a_step_that_changes_nothing_leaves_an_empty_layer(image, step, sites):
    before = set(image.upper.rglob("*"))
    step(f"env -i curl -fsS {sites['gateway'].url}")
    assert set(image.upper.rglob("*")) == before


def test_a_step_that_rebuilds_and_copies_stores_keeps_nothing_of_it(image, step, sites):
    (image / "gateway.crt").unlink()
    step(f"""cp /own.crt /usr/local/share/ca-certificates; update-ca-certificates
        env -i curl -fsS {sites["gateway"].url}
        useradd -m made; mkdir /out; cp -L $SSL_CERT_FILE /etc/ssl/certs/java/cacerts /out""")
    files, gateway = layer(image), sites["gateway"]
    traces = (gateway.der, gateway.pem.split(b"\n")[2], b"caisson", b"Caisson")
    assert not [name for name in files if any(t in name.encode() + files[name] for t in traces)]
    assert not (image / "home/made/.pki").exists()
    assert sites["own"].pem in files["/out/bundle.crt"]
    assert sites["own"].der in files["/etc/ssl/certs/java/cacerts"]
    assert count(image, "-keystore /out/cacerts") > 100
