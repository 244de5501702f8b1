# One image for all five services. In a clone: docker build -f deploy/Dockerfile -t caisson .
ARG BASE=docker.io/library/debian:bookworm-slim

FROM $BASE AS system
# PostgreSQL is for `caisson up` and `doctor --trial`, which make their own database. So the package
# makes none, and the TLS key that it brings would only be the same in every container.
RUN mkdir -p /etc/postgresql-common/createcluster.d \
    && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.d/none.conf \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates debian-archive-keyring e2fsprogs fuse3 libseccomp2 mmdebstrap mount nftables \
        postgresql python3 qemu-system-x86 util-linux \
    && rm -rf /var/lib/apt/lists/* /etc/ssl/*/ssl-cert-snakeoil.*

FROM system AS build
# The system's trust store, which is where a company's BASE has its proxy's certificate.
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt PIP_CERT=/etc/ssl/certs/ca-certificates.crt
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install 'uv>=0.13,<0.14'
ENV UV_PROJECT_ENVIRONMENT=/opt/caisson UV_PYTHON=/usr/bin/python3 UV_COMPILE_BYTECODE=1
WORKDIR /source
COPY pyproject.toml uv.lock ./
RUN /opt/uv/bin/uv sync --frozen --no-dev --extra server --no-install-project
COPY . .
RUN /opt/uv/bin/uv sync --frozen --no-dev --extra server --no-editable

FROM system
RUN useradd --uid 8470 --user-group --no-log-init --no-create-home --shell /usr/sbin/nologin caisson \
    && install -d -o caisson -g caisson -m 700 /var/lib/caisson /run/caisson
COPY --from=build /opt/caisson /opt/caisson
ENV PATH=/opt/caisson/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
# The vmm and netgw are run as root instead.
USER 8470:8470
ENTRYPOINT ["caisson"]
CMD ["--help"]
