"""Stand-ins for two of Docker's official images, with the real programs from Debian's packages."""

from tests.support.registry.images import Image, from_debian

_POSTGRES_PACKAGES = [
    *("postgresql-17", "postgresql-client-17", "libpq5", "busybox-static"),
    *("libc6", "libgcc-s1", "libstdc++6", "libssl3t64", "libicu76", "libxml2"),
    *("zlib1g", "libzstd1", "liblz4-1", "liblzma5", "libreadline8t64", "libtinfo6"),
    *("libgssapi-krb5-2", "libkrb5-3", "libk5crypto3", "libkrb5support0", "libcom-err2"),
    *("libkeyutils1", "libldap2", "libsasl2-2", "libpam0g", "libaudit1", "libcap-ng0"),
    *("libsystemd0", "libcap2", "libxxhash0"),
]
_PROGRAMS, _DATA = "/usr/lib/postgresql/17/bin", "/var/lib/postgresql/data"
# The official image runs initdb at its first start, which is slow under emulation.
_POSTGRES = f"""
cd tree
rm -rf usr/share/doc usr/share/locale usr/share/postgresql/17/man usr/lib/x86_64-linux-gnu/gconv
rm -rf usr/lib/postgresql/17/lib/bitcode usr/lib/postgresql/17/lib/llvmjit*
for name in bin lib lib64; do ln -s usr/$name $name; done
chroot . /usr/bin/busybox --install -s /usr/bin
mkdir -p dev etc usr/share/zoneinfo; mknod -m 666 dev/null c 1 3
printf '%s\\n' root:x:0:0::/root:/bin/sh postgres:x:999:999::/:/bin/sh > etc/passwd
install -d -m 1777 tmp; install -d -o 999 -g 999 .{_DATA} var/run/postgresql
chroot --userspec 999:999 . {_PROGRAMS}/initdb --no-sync --no-locale --wal-segsize 1 {_DATA}
echo 'host all all all trust' >> .{_DATA}/pg_hba.conf
rm dev/null; tar -czf ../result .
"""
_BUSYBOX = """
cd tree; rm -rf usr/share; ln -s usr/bin bin
chroot . /usr/bin/busybox --install -s /usr/bin
for name in lib lib64; do ln -s usr/$name $name; done
tar -czf ../result .
"""


def official_images():
    postgres = from_debian("test-postgres", {"tree": _POSTGRES_PACKAGES}, _POSTGRES)
    busybox = from_debian("test-busybox", {"tree": ["busybox-static"]}, _BUSYBOX)
    defaults = {
        "User": "postgres",
        "Env": [f"PATH=/usr/bin:{_PROGRAMS}", f"PGDATA={_DATA}"],
        "Cmd": ["postgres", "-h", "*"],
        "Volumes": {_DATA: {}},
        "StopSignal": "SIGINT",
    }
    return {
        "postgres:17": Image([postgres.read_bytes()], defaults),
        "busybox:musl": Image([busybox.read_bytes()], {"Cmd": ["sh"]}),
    }
