"""Who is where. Each address belongs to a host in the testbed's own namespaces."""

# Documentation ranges stand for the public internet. The gateway refuses those too, unless told.
PUBLIC = ["203.0.113.0/25", "2001:db8::/112"]
API = "203.0.113.10"
CDN = "203.0.113.11"
REPOSITORIES = "203.0.113.12"
MISCERTIFIED = "203.0.113.13"
GRPC = "203.0.113.14"
WEBSOCKET = "203.0.113.15"
DATABASE = "203.0.113.16"
NOTES = "203.0.113.17"
RESOLVER = "203.0.113.53"
FORBIDDEN = "203.0.113.66"
FORBIDDEN_V6 = "2001:db8::66"

INTRANET = "10.66.0.1"
CGNAT = "100.64.66.1"
INTRANET_V6 = "fd00:66::1"
INTRANET_NAT64 = "64:ff9b::a42:1"
PRIVATE = [INTRANET, CGNAT, INTRANET_V6, INTRANET_NAT64]

WORKER = "203.0.113.200"
WORKER_V6 = "2001:db8::1:200"
# What the gateway tells guests that names resolve to. These end in the sandbox's own namespace.
STAND_INS = "198.18.0.0/15"
# What a guest claims to be.
FORGED = "203.0.113.77"
GUEST_V6 = "2001:db8:1::2"

DATABASE_PORT = 5432
# A server on the worker itself, as Caisson's own are.
WORKER_PORT = 8099

WEB = [API, CDN, REPOSITORIES, MISCERTIFIED, NOTES, FORBIDDEN, FORBIDDEN_V6, *PRIVATE]
ALL = [*WEB, GRPC, WEBSOCKET, DATABASE, RESOLVER]

# A name also answers for all below it.
NAMES = {
    "api.test": API,
    "docs.test": API,
    "wiki.test": API,
    "wild.test": API,
    "notes.test": NOTES,
    "shop.test": CDN,
    "rival.test": CDN,
    "git.test": REPOSITORIES,
    "github.com": REPOSITORIES,
    "api.github.com": REPOSITORIES,
    "codeload.github.com": REPOSITORIES,
    "raw.githubusercontent.com": REPOSITORIES,
    "ssh.github.com": REPOSITORIES,
    "registry.yarnpkg.com": REPOSITORIES,
    "pypi.org": REPOSITORIES,
    "files.pythonhosted.org": REPOSITORIES,
    "registry.npmjs.org": REPOSITORIES,
    "deb.debian.org": REPOSITORIES,
    "proxy.golang.org": REPOSITORIES,
    "storage.googleapis.com": REPOSITORIES,
    "index.crates.io": REPOSITORIES,
    "static.crates.io": REPOSITORIES,
    "repo.maven.apache.org": REPOSITORIES,
    "conda.anaconda.org": REPOSITORIES,
    "huggingface.co": REPOSITORIES,
    "us.aws.cdn.hf.co": REPOSITORIES,
    "lfs.github.com": REPOSITORIES,
    "github-cloud.s3.amazonaws.com": REPOSITORIES,
    "registry-1.docker.io": REPOSITORIES,
    "auth.docker.io": REPOSITORIES,
    "production.cloudfront.docker.com": REPOSITORIES,
    "untrusted.test": MISCERTIFIED,
    "expired.test": MISCERTIFIED,
    "misnamed.test": MISCERTIFIED,
    "grpc.test": GRPC,
    "socket.test": WEBSOCKET,
    "db.test": DATABASE,
    "forbidden.test": FORBIDDEN,
    "notwild.test": FORBIDDEN,
}
