"""A line from the tool that runs BuildKit in a build's sandbox. All that it says is hostile."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, RootModel

from caisson_vmm.model.image_config import ImageConfig


class Ask(BaseModel):
    ask: Literal["context", "manifest", "blob", "template", "seal"]
    name: str = Field(default="", max_length=1024)
    digest: str = Field(default="", max_length=200)


class Outcome(BaseModel):
    ask: Literal["end"]
    config: ImageConfig | None = None
    # It read a URL or a Git repository, which may have changed by the next build.
    remote: bool = False
    error: str = Field(default="", max_length=8192)
    line: int = Field(default=0, ge=0, lt=1 << 24)
    # BuildKit has stopped in good order, so its state is fit to keep.
    clean: bool = False


class Report(RootModel[Annotated[Ask | Outcome, Field(discriminator="ask")]]):
    pass
