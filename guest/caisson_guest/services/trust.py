"""Makes the sandbox, and its containers, trust the gateway."""

from pathlib import Path

from caisson_guest import containers
from caisson_guest.model import errors
from caisson_guest.trust import Trust, adding
from caisson_proto.guest.v1 import agent_pb2 as pb


def add(request: pb.AddTrustRequest) -> pb.AddTrustResponse:
    given = request.trust
    database = dict(given.nss_database)
    trust = Trust(given.root_pem, given.subject_hash, database, given.public_roots_pem)
    try:
        adding.add(trust, dict(request.env))
    except OSError as error:
        raise errors.from_os_error(
            error, f"write {error.filename} for the gateway's root"
        ) from error
    return pb.AddTrustResponse()


def install_runc_wrapper() -> None:
    program = Path(containers.PROGRAM)
    program.parent.mkdir(exist_ok=True)
    program.write_text(containers.SCRIPT)
    program.chmod(0o755)
