"""How requests reach a sandbox's ports. The scheduler only keeps this; the api acts on it."""

from typing import NamedTuple, Self

from caisson_proto.api.v1 import sandbox_pb2


class Ingress(NamedTuple):
    public: bool = False
    host_header: str = ""

    def changed_by(self, asked: sandbox_pb2.Ingress) -> Self:
        return self._replace(**{field.name: value for field, value in asked.ListFields()})

    def for_fork(self, asked: sandbox_pb2.Ingress) -> Self:
        """Whoever opened a sandbox's ports did not open its copies'."""
        return self._replace(public=False).changed_by(asked)

    def to_proto(self) -> sandbox_pb2.Ingress:
        return sandbox_pb2.Ingress(**self._asdict())
