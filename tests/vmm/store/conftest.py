from tests.support.seaweedfs import seaweedfs  # noqa: F401
