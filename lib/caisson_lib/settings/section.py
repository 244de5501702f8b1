"""The base of every table in the settings file."""

import os
from pathlib import Path
from typing import Literal, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        str_strip_whitespace=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and kind in (int, float):
            raise ValueError("write a number")
        if not isinstance(value, str):
            return value
        text = value.strip()
        if get_origin(kind) is Literal:
            return text.lower()
        if get_origin(kind) is tuple:
            raise ValueError('write a list, as in ["first", "second"]')
        if kind == Path | None:
            # The context is the data directory, where relative paths start.
            return Path(info.context or "", os.path.expanduser(text)) if text else None
        return text
