"""Policy files: TOML with `allow` and `deny` lists. The server reads the rules themselves.

allow = [
    "pypi",
    { host = "api.github.com", methods = ["GET"], paths = ["/repos/acme"] },
]
"""

import difflib
import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from caisson.errors import InvalidArgumentError
from caisson_proto.api.v1.policy_pb2 import Policy, Rule

FORMAT_VERSION = 1
_MAX_LENGTH = 4 << 20


class PolicyFileError(InvalidArgumentError):
    """The message names the file, the cause and the fix."""


def load_policy(path: str | os.PathLike[str]) -> Policy:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_LENGTH + 1)
        if len(text) > _MAX_LENGTH:
            raise PolicyFileError("It is larger than 4 MiB.")
        return parse_policy(text)
    except OSError as error:
        problem = f"{error.strerror}."
    except UnicodeDecodeError:
        problem = "It is not UTF-8. Save it as UTF-8."
    except PolicyFileError as error:
        problem = str(error)
    raise PolicyFileError(f"Cannot read the policy file {path}: {problem}")


def parse_policy(text: str) -> Policy:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise PolicyFileError(
            f"It is not valid TOML: {error}{_culprit(text, error)}. "
            'Write, for example: allow = ["api.example.com"]'
        ) from None
    except RecursionError:
        raise PolicyFileError("Its lists are nested too deeply.") from None
    fields = _fields(document, ("allow", "deny", "record", "replay", "version"), "the file")
    if str(fields.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise PolicyFileError(f"This release reads only version = {FORMAT_VERSION}.")
    return Policy(
        allow=_rules(fields, "allow"),
        deny=_rules(fields, "deny"),
        record=_recording(fields, "record"),
        replay=_recording(fields, "replay"),
    )


def _recording(fields: dict[str, Any], key: str) -> str:
    name = fields.get(key, "")
    if key in fields and not (isinstance(name, str) and name.strip()):
        raise PolicyFileError(f'{key} needs the name of one recording in quotes, such as "deps".')
    return str(name).strip()


def _culprit(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names the character at fault, which may be a curly quote or a space that is not one."""
    if place := re.search(r"line (\d+), column (\d+)\)$", str(error)):
        line = text.split("\n")[int(place[1]) - 1]
        if character := line[int(place[2]) - 1 :][:1]:
            name = "" if character.isascii() else f", a {unicodedata.name(character, 'character')}"
            return f", at {character!r}{name.lower()}"
    return ""


def format_policy(policy: Policy, comments: Iterable[str] = ()) -> str:
    lines = [f"# {_printable(comment)}" for comment in comments]
    lines.append(f"version = {FORMAT_VERSION}")
    for key, name in (("record", policy.record), ("replay", policy.replay)):
        if name:
            lines.append(f"{key} = {json.dumps(name, ensure_ascii=False)}")
    for key, rules in (("allow", policy.allow), ("deny", policy.deny)):
        if rules:
            lines += [f"{key} = [", *(f"    {_format_rule(rule)}," for rule in rules), "]"]
        elif key == "allow":
            lines.append("allow = []")
    return "\n".join(lines) + "\n"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)


def _format_rule(rule: Rule) -> str:
    fields = {"host": rule.host, "methods": list(rule.methods), "paths": list(rule.paths)}
    values = {key: json.dumps(value, ensure_ascii=False) for key, value in fields.items() if value}
    if len(values) == 1:
        return values["host"]
    return "{ " + ", ".join(f"{key} = {value}" for key, value in values.items()) + " }"


def _fields(table: dict[str, Any], known: tuple[str, ...], where: str) -> dict[str, Any]:
    fields = {}
    for key, value in table.items():
        name = key.strip().lower()
        if name not in known:
            near = difflib.get_close_matches(name[:64], known, n=1)
            raise PolicyFileError(
                f"Unknown key {key[:64]!r} in {where}. "
                + (f"Did you mean {near[0]}?" if near else f"The keys are {', '.join(known)}.")
            )
        if name in fields:
            raise PolicyFileError(f"{name} is given twice in {where}. Keep one.")
        fields[name] = value
    return fields


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _rules(fields: dict[str, Any], key: str) -> list[Rule]:
    entries = enumerate(_listed(fields.get(key, [])), 1)
    return [_rule(entry, f"{key} rule {number}") for number, entry in entries]


def _rule(entry: Any, where: str) -> Rule:
    table = entry if isinstance(entry, dict) else {"host": entry}
    fields = _fields(table, ("host", "methods", "paths"), where)
    host = fields.pop("host", None)
    if not isinstance(host, str) or not host.strip():
        raise PolicyFileError(f'{where} needs one host in quotes, such as "api.example.com".')
    for key, value in fields.items():
        # An empty list reads as "none", but a rule without one covers all.
        if value == [] or not all(isinstance(item, str) for item in _listed(value)):
            raise PolicyFileError(
                f"{key} in {where} must list one or more strings. Leave it out to cover all."
            )
    return Rule(host=host.strip(), **{key: _listed(value) for key, value in fields.items()})
