"""Java's stores: the system's, that of each JDK, and one for a JDK that comes later.

Only JAVA_TOOL_OPTIONS reaches a JDK that is not there yet. Java then says so on stderr at each
start, which breaks scripts that read `java -version`, and it overlooks the JDK's own store. So the
variable is only for a tree that has no JDK.
"""

import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

from caisson_guest.trust import BUNDLE, JAVA_STORE, variables
from caisson_guest.trust.formats import jks, pem, pkcs12
from caisson_guest.trust.homes import homes
from caisson_guest.trust.tree import Editor, read

_ALIAS = b"caisson"
_PUBLIC_ALIAS = b"caisson-public-"
_DEBIAN_STORE = "/etc/ssl/certs/java/cacerts"
_SYSTEM_STORES = (
    "/etc/pki/ca-trust/extracted/java/cacerts",
    "/var/lib/ca-certificates/java-cacerts",
    _DEBIAN_STORE,
)
# Where packages and installers put JDKs. A search of a whole image would take too long.
_JDKS = (
    *("/usr/lib/jvm/*", "/usr/lib64/jvm/*", "/usr/java/*", "/usr/local/*", "/usr/share/*/jdk"),
    *("/opt/*", "/opt/java/*", "/opt/*/jdk", "/opt/*/lib/jvm", "/opt/*/envs/*/lib/jvm"),
    "/usr/local/sdkman/candidates/java/*",
)
_JDKS_IN_HOME = (
    *(".sdkman/candidates/java/*", ".jdks/*", ".gradle/jdks/*", ".asdf/installs/java/*"),
    *(".local/share/mise/installs/java/*", "*conda*/lib/jvm", "*conda*/envs/*/lib/jvm"),
)
_PATH = "/usr/local/bin:/usr/bin"
_PASSWORD_OPTION = "-Djavax.net.ssl.trustStorePassword="
_OPTION_VARIABLES = (variables.JAVA, "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS", "MAVEN_OPTS")


def add(editor: Editor, root: bytes, stale: bytes, env: Mapping[str, str]) -> bool:
    """Says whether Java needs the variable."""
    options = [word for name in _OPTION_VARIABLES for word in env.get(name, "").split()]
    passwords = [jks.DEFAULT_PASSWORD, *_values(options, _PASSWORD_OPTION)]
    done: dict[str, bool] = {}

    def add_to(path: str) -> bool:
        if (path := os.path.realpath(path)) not in done:
            done[path] = False
            for password in passwords:
                with suppress(OSError, ValueError):
                    editor.write(path, _with_root(read(path), root, stale, password))
                    done[path] = True
                    break
        return done[path]

    system = [path for path in _SYSTEM_STORES if os.path.isfile(path) and add_to(path)]
    if not system and not os.path.lexists(_DEBIAN_STORE):
        # Debian's JDK, if it comes, takes this store for its own, so later imports count.
        with suppress(OSError):
            editor.write(_DEBIAN_STORE, _new_store(root))
            system.append(_DEBIAN_STORE)
    editor.replace(JAVA_STORE, system[0] if system else _new_store(root))
    for path in _values(options, variables.JAVA_STORE_OPTION):
        if os.path.isfile(path):
            add_to(path)
    reached = [add_to(path) for path in _jdk_stores(env)]
    return not any(reached)


def without_root(content: bytes, root: bytes) -> bytes:
    """Nor any public root that came with it. Empty if nothing else is left of a JKS."""
    if not content.startswith(jks.MAGIC):
        return pkcs12.without_root(content, root)
    rest = jks.edited(
        content, lambda alias, der: der == root or alias.startswith(_PUBLIC_ALIAS), {}
    )
    return b"" if rest != content and rest == jks.new({}) else rest


def _with_root(content: bytes, root: bytes, stale: bytes, password: str) -> bytes:
    if not content.startswith(jks.MAGIC):
        content = pkcs12.without_root(content, stale) if stale else content
        return pkcs12.with_root(content, root, _ALIAS)
    rest = jks.edited(content, lambda _, der: der in (root, stale), {}, password)
    # An earlier release left a store with the gateway's root alone.
    if rest != content and rest == jks.new({}):
        return _new_store(root)
    if root in content:
        return content
    return jks.edited(rest, lambda alias, _: alias == _ALIAS, {_ALIAS: root}, password)


def _new_store(root: bytes) -> bytes:
    others = (each for each in pem.certificates(read(BUNDLE)) if each != root)
    public = {b"%s%d" % (_PUBLIC_ALIAS, number): each for number, each in enumerate(others)}
    return jks.new(public | {_ALIAS: root})


def _jdk_stores(env: Mapping[str, str]) -> Iterator[str]:
    in_homes = (f"{glob.escape(home)}/{pattern}" for home in homes() for pattern in _JDKS_IN_HOME)
    jdks = [jdk for pattern in (*_JDKS, *in_homes) for jdk in glob.glob(pattern)]
    programs = (f"{folder}/java" for folder in f"{env.get('PATH', '')}:{_PATH}".split(":"))
    jdks += [f"{os.path.dirname(os.path.realpath(p))}/.." for p in programs if os.path.isfile(p)]
    jdks += [env[name] for name in env if name.startswith("JAVA_HOME")]
    for jdk in jdks:
        for folder in (f"{jdk}/lib/security", f"{jdk}/jre/lib/security"):
            if os.path.isdir(folder):
                # Java prefers the first, if it is there.
                stores = (f"{folder}/jssecacerts", f"{folder}/cacerts")
                yield from filter(os.path.isfile, stores)


def _values(options: list[str], prefix: str) -> list[str]:
    return [word.removeprefix(prefix).strip("'\"") for word in options if word.startswith(prefix)]
