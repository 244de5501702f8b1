import importlib
import json
import pkgutil
import re

import caisson_proto.api.v1
from caisson_api.frontends.rest.mapping import has_json_body, path_fields, query_fields
from caisson_api.frontends.rest.openapi import openapi
from caisson_api.model.rpcs import RPCS


def test_every_public_rpc_is_served():
    names = (module.name for module in pkgutil.iter_modules(caisson_proto.api.v1.__path__))
    files = (
        importlib.import_module(f"caisson_proto.api.v1.{name}").DESCRIPTOR
        for name in names
        if name.endswith("_pb2")
    )
    services = (service for file in files for service in file.services_by_name.values())
    assert {method.full_name for service in services for method in service.methods} == set(RPCS)


def test_no_route_shadows_another():
    for rpc in RPCS.values():
        pattern = re.sub(r"\{\w+\}", "[^/]+", rpc.route.path)
        assert [
            other
            for other in RPCS.values()
            if other.route.method == rpc.route.method and re.fullmatch(pattern, other.route.path)
        ] == [rpc]


def test_rest_can_set_every_field():
    for rpc in RPCS.values():
        fields = set(rpc.method.input_type.fields_by_name)
        assert set(path_fields(rpc)) <= fields
        if not has_json_body(rpc):
            reachable = {*path_fields(rpc), *(name.split(".")[0] for name in query_fields(rpc))}
            body = {"data", "last"} if rpc.method.client_streaming else set()
            assert reachable | body == fields, rpc.name


def test_openapi_has_every_route_with_its_comment_and_no_dangling_reference():
    document = openapi()
    for rpc in RPCS.values():
        operation = document["paths"][rpc.route.path][rpc.route.method.lower()]
        assert operation["description"].split("\n")[0], rpc.name
        in_path = [p["name"] for p in operation["parameters"] if p["in"] == "path"]
        assert in_path == re.findall(r"\{(\w+)\}", rpc.route.path)
    references = re.findall(r'"#/components/(\w+)/([\w.]+)"', json.dumps(document))
    assert references
    assert all(name in document["components"][kind] for kind, name in references)


def test_openapi_describes_fields_as_they_are_written():
    schemas = openapi()["components"]["schemas"]
    sandbox = schemas["Sandbox"]["properties"]
    assert sandbox["labels"] == {"type": "object", "additionalProperties": {"type": "string"}}
    assert sandbox["create_time"] == {"type": "string", "format": "date-time"}
    assert sandbox["from_pool"]["description"] == "It was claimed from a warm pool."
    assert schemas["Event"]["properties"]["sequence"]["type"] == "string"
    assert "SANDBOX_STATE_PAUSED" in schemas["SandboxState"]["enum"]
