"""The program that reads a build's JSON. It gives back only the fields that a model names."""

from pydantic import BaseModel

from caisson_vmm.builds.confined.channel import Message
from caisson_vmm.builds.confined.serve import Call, Refusal
from caisson_vmm.builds.oci import image_spec
from caisson_vmm.model.buildkit_report import Report
from caisson_vmm.model.errors import BuildError

_MODELS: tuple[type[BaseModel], ...] = (
    image_spec.OciManifest,
    image_spec.OciConfig,
    image_spec.SavedImages,
    Report,
)


async def _parse(call: Call, request: Message) -> None:
    (model,) = (each for each in _MODELS if each.__name__ == request.fields["model"])
    try:
        parsed = image_spec.parse(model, request.data, request.fields["what"])
    except BuildError as error:
        raise Refusal(error.message) from None
    await call.send(Message(data=parsed.model_dump_json(by_alias=True).encode()))


async def _extract_config(call: Call, request: Message) -> None:
    await call.send(Message(data=image_spec.whole_config(request.data)))


HANDLERS = {"parse": _parse, "config": _extract_config}
