r"""Variables in a build step: `$NAME`, `${NAME}`, `${NAME:-word}`, `${NAME:+word}`, and `\$`."""

import re
from collections.abc import Mapping

MAX_LENGTH = 65536
_MAX_DEPTH = 16
_TOKEN = re.compile(
    r"\\(?P<escaped>.)"
    r"|\$(?P<bare>[A-Za-z_]\w*)"
    r"|\$\{(?P<name>[A-Za-z_]\w*)(?P<operator>\}|:?[-+])"
    r"|(?P<unknown>\$\{[^}]{0,40}\}?)"
    r"|(?P<plain>[^\\$}]+|.)",
    re.ASCII | re.DOTALL,
)


class ExpansionError(ValueError):
    pass


def expand(text: str, variables: Mapping[str, str]) -> str:
    # Each `${NAME:-` that is still open, with what came before it.
    opened: list[tuple[str, str, str]] = []
    result = ""
    for token in _TOKEN.finditer(text):
        if token["unknown"] or len(opened) > _MAX_DEPTH:
            raise ExpansionError(
                f"{token[0]!r} is not supported. Write $NAME, ${{NAME}}, ${{NAME:-word}} or "
                r"${NAME:+word}, or \$ for a dollar sign."
            )
        if token["bare"] or token["operator"] == "}":
            result += variables.get(token["bare"] or token["name"], "")
        elif token["operator"]:
            opened.append((result, token["name"], token["operator"]))
            result = ""
        elif token["plain"] == "}" and opened:
            before, name, operator = opened.pop()
            result = before + _chosen(variables.get(name), operator, result)
        else:
            result += token["escaped"] or token["plain"]
        if len(result) > MAX_LENGTH:
            raise ExpansionError(f"A value is longer than {MAX_LENGTH} characters once expanded.")
    if opened:
        raise ExpansionError(f"${{{opened[-1][1]} has no closing brace.")
    return result


def _chosen(value: str | None, operator: str, word: str) -> str:
    is_set = bool(value) if operator.startswith(":") else value is not None
    if operator.endswith("+"):
        return word if is_set else ""
    return (value or "") if is_set else word
