import time

from caisson_host.services.cluster_keys import write_cluster_keys
from caisson_lib.cluster.credentials import CredentialFolder
from caisson_lib.rpc.mtls_server import CertificateReloader


def test_grpc_is_given_a_certificate_once_for_each_renewal(tmp_path):
    write_cluster_keys(tmp_path, days=1, add_root_key=False)
    reloader = CertificateReloader(CredentialFolder(tmp_path / "vault").current)
    assert reloader.fetch() is None
    write_cluster_keys(tmp_path, days=2, add_root_key=False)
    time.sleep(1)  # The folder is read once a second.
    assert reloader.fetch() is not None
    assert reloader.fetch() is None
