"""The OpenAPI description, generated from the public protos and their comments."""

import json
from importlib import metadata, resources
from typing import Any

from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor

from caisson_api.frontends.rest.mapping import has_json_body, map_value, path_fields, query_fields
from caisson_api.http.exchange import BYTES, EVENTS, JSON
from caisson_api.model.rpcs import RPCS, Rpc
from caisson_proto.api.v1.error_pb2 import Error
from caisson_proto.api.v1.route_pb2 import Role

Schema = dict[str, Any]

_SCALARS: dict[int, Schema] = {
    FieldDescriptor.TYPE_STRING: {"type": "string"},
    FieldDescriptor.TYPE_BYTES: {"type": "string", "contentEncoding": "base64"},
    FieldDescriptor.TYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.TYPE_INT32: {"type": "integer", "format": "int32"},
    FieldDescriptor.TYPE_UINT32: {"type": "integer", "format": "int64", "minimum": 0},
    FieldDescriptor.TYPE_INT64: {"type": "string", "format": "int64"},
    FieldDescriptor.TYPE_UINT64: {"type": "string", "format": "uint64"},
    FieldDescriptor.TYPE_FLOAT: {"type": "number", "format": "float"},
    FieldDescriptor.TYPE_DOUBLE: {"type": "number", "format": "double"},
}
_WRITTEN_AS_TEXT: dict[str, Schema] = {
    "google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
    "google.protobuf.Duration": {"type": "string", "pattern": r"^-?\d+(\.\d+)?s$"},
    "google.protobuf.FieldMask": {"type": "string"},
}
_RAW = {BYTES: {"schema": {"type": "string", "format": "binary"}}}
_STREAM = (
    "Server-sent events. Each unnamed event's data is one such message. "
    "The last event is `end`, or `error` with an Error."
)


class _Describer:
    def __init__(self) -> None:
        comments = resources.files("caisson_proto.api.v1") / "comments.json"
        self.comments: dict[str, str] = json.loads(comments.read_text())
        self.schemas: dict[str, Schema] = {}

    def about(self, full_name: str) -> Schema:
        return {"description": self.comments[full_name]} if full_name in self.comments else {}

    def reference(self, kind: Descriptor | EnumDescriptor) -> Schema:
        if kind.full_name in _WRITTEN_AS_TEXT:
            return _WRITTEN_AS_TEXT[kind.full_name]
        name = kind.full_name.removeprefix(f"{kind.file.package}.")
        if name not in self.schemas:
            schema = self.schemas[name] = self.about(kind.full_name)
            schema |= self._enum(kind) if isinstance(kind, EnumDescriptor) else self._object(kind)
        return {"$ref": f"#/components/schemas/{name}"}

    def _enum(self, enum: EnumDescriptor) -> Schema:
        names = [value.name for value in enum.values]
        notes = ((name, self.comments.get(f"{enum.full_name}.{name}")) for name in names)
        lines = [self.comments.get(enum.full_name, ""), ""]
        lines += [f"- `{name}`: {note}" for name, note in notes if note]
        return {"type": "string", "enum": names, "description": "\n".join(lines).strip()}

    def _object(self, message: Descriptor) -> Schema:
        properties = {f.name: self.field(f) | self.about(f.full_name) for f in message.fields}
        return {"type": "object", "properties": properties}

    def field(self, field: FieldDescriptor) -> Schema:
        if value := map_value(field):
            return {"type": "object", "additionalProperties": self.field(value)}
        kind = field.message_type or field.enum_type
        one = self.reference(kind) if kind else _SCALARS[field.type]
        return {"type": "array", "items": one} if field.is_repeated else one

    def _parameter(self, name: str, field: FieldDescriptor, place: str) -> Schema:
        parameter = {"name": name, "in": place, "required": place == "path"}
        return parameter | {"schema": self.field(field)} | self.about(field.full_name)

    def operation(self, rpc: Rpc) -> Schema:
        method, route = rpc.method, rpc.route
        fields = method.input_type.fields_by_name
        role = Role.Name(route.role).removeprefix("ROLE_").lower()
        operation: Schema = {
            "operationId": method.name,
            "tags": [method.containing_service.name],
            "description": f"{self.comments.get(method.full_name, '')}\n\nRole: `{role}`.",
            "parameters": [
                *(self._parameter(name, fields[name], "path") for name in path_fields(rpc)),
                *(self._parameter(name, f, "query") for name, f in query_fields(rpc).items()),
            ],
            "responses": {
                "200": self._success(rpc),
                "default": {"$ref": "#/components/responses/Error"},
            },
        }
        if method.client_streaming and method.server_streaming:
            del operation["responses"]["200"]
            operation["responses"]["101"] = {"description": "The WebSocket is open."}
        elif method.client_streaming:
            operation["requestBody"] = {"required": True, "content": _RAW}
        elif has_json_body(rpc):
            schema = self.reference(method.input_type)
            operation["requestBody"] = {"content": {JSON: {"schema": schema}}}
        return operation

    def _success(self, rpc: Rpc) -> Schema:
        if rpc.method.server_streaming and rpc.route.raw_body:
            return {"description": "The bytes. A failure cuts the connection.", "content": _RAW}
        kind, about = (EVENTS, _STREAM) if rpc.method.server_streaming else (JSON, "Success.")
        schema = self.reference(rpc.method.output_type)
        return {"description": about, "content": {kind: {"schema": schema}}}


def openapi() -> Schema:
    describer = _Describer()
    paths: dict[str, Schema] = {}
    tags = {}
    for rpc in RPCS.values():
        paths.setdefault(rpc.route.path, {})[rpc.route.method.lower()] = describer.operation(rpc)
        service = rpc.method.containing_service
        tags[service.name] = {"name": service.name} | describer.about(service.full_name)
    error = {JSON: {"schema": describer.reference(Error.DESCRIPTOR)}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Caisson", "version": metadata.version("caisson")},
        "tags": list(tags.values()),
        "paths": paths,
        "security": [{"bearer": []}, {"header": []}],
        "components": {
            "schemas": dict(sorted(describer.schemas.items())),
            "responses": {"Error": {"description": "The call failed.", "content": error}},
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
            },
        },
    }
