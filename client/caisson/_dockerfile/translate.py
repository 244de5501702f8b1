"""Turns a Dockerfile's instructions into a recipe."""

import hashlib
import re
import shlex
from collections.abc import Callable, Iterator, Mapping

from caisson._dockerfile.context import BuildContext, Entries
from caisson._dockerfile.syntax import Instruction, flags, instructions, json_form, one_word, words
from caisson._model.variables import ExpansionError, expand, literal
from caisson._transfer.pack import pack_entries
from caisson.errors import InvalidArgumentError
from caisson_proto.api.v1 import build_pb2 as pb

_TEMPLATE = "template:"
_PLATFORM = {"TARGETOS": "linux", "TARGETARCH": "amd64", "TARGETPLATFORM": "linux/amd64"}
_PLATFORM |= {name.replace("TARGET", "BUILD"): value for name, value in _PLATFORM.items()}
# These describe an image to a container engine, and mean nothing to a sandbox.
_WITHOUT_EFFECT = ("EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_HEREDOC = re.compile(r"""\d*<<-?["']?[A-Za-z_]""")
_QUOTED = re.compile(r"""(?<![<-])(?:'[^']*'|"[^"]*")""")
_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2?|txz)$", re.IGNORECASE)


def _unsupported(what: str, instead: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{what} is not supported. {instead}")


def _options(keyword: str, rest: str, known: tuple[str, ...]) -> tuple[dict[str, str], str]:
    options, rest = flags(rest)
    for name in sorted(options.keys() - set(known)):
        instead = "Build in one stage." if name == "from" else "Leave it out."
        raise _unsupported(f"{keyword} --{name}", instead)
    if json_form(rest) is None and any(map(_HEREDOC.match, _QUOTED.sub("", rest).split())):
        raise _unsupported(f"{keyword} with a here-document", "COPY a file in its place.")
    return options, rest


def pack(entries: Entries) -> Iterator[bytes]:
    """Without times, so that the same files always make the same upload."""
    return pack_entries(entries, with_times=False)


class Translation:
    """Reads, and hashes, every file that is to be copied."""

    def __init__(self, text: str, context: BuildContext, arguments: Mapping[str, str]) -> None:
        self.recipe = pb.Recipe()
        self.uploads: dict[str, Entries] = {}
        self._context = context
        self._given = arguments
        self._unused = set(arguments)
        # Those from before FROM, and those since, as far as they are known without the image.
        self._global = dict(_PLATFORM)
        self._known: dict[str, str] = {}
        self._shell = ["/bin/sh", "-c"]
        self._commands: dict[str, list[str]] = {"ENTRYPOINT": [], "CMD": []}
        for instruction in instructions(text):
            try:
                self._translate(instruction)
            except (InvalidArgumentError, ExpansionError) as error:
                raise InvalidArgumentError(f"Line {instruction.line}: {error}") from None
        if not self.recipe.WhichOneof("source"):
            raise InvalidArgumentError("The Dockerfile has no FROM. Begin it with one.")
        if self._unused:
            raise InvalidArgumentError(f"The Dockerfile has no ARG {min(self._unused)}.")
        self.recipe.start_command = shlex.join(self._commands["ENTRYPOINT"] + self._commands["CMD"])

    def _translate(self, instruction: Instruction) -> None:
        line, keyword, rest = instruction
        handlers: dict[str, Callable[[str, str], object]] = {
            "FROM": self._from,
            "ARG": self._arg,
            "ENV": self._env,
            "RUN": self._run,
            "COPY": self._copy,
            "ADD": self._copy,
            "WORKDIR": lambda _, rest: self.recipe.steps.add(workdir=one_word(rest)),
            "USER": lambda _, rest: self.recipe.steps.add(user=pb.UserStep(name=one_word(rest))),
            "SHELL": self._set_shell,
            "CMD": self._start,
            "ENTRYPOINT": self._start,
            "HEALTHCHECK": self._ready,
            **dict.fromkeys(_WITHOUT_EFFECT, lambda *_: None),
        }
        if keyword not in handlers:
            raise _unsupported(keyword[:40], f"Use {', '.join(sorted(handlers))}.")
        if not rest:
            raise InvalidArgumentError(f"{keyword} needs an argument.")
        if keyword not in ("FROM", "ARG") and not self.recipe.WhichOneof("source"):
            raise InvalidArgumentError(f"{keyword} stands before FROM. Move it down.")
        before = len(self.recipe.steps)
        handlers[keyword](keyword, rest)
        for step in self.recipe.steps[before:]:
            step.label = f"line {line}"

    def _from(self, keyword: str, rest: str) -> None:
        if self.recipe.WhichOneof("source"):
            raise _unsupported("a second FROM", "Build in one stage.")
        options, rest = _options(keyword, rest, ("platform",))
        if expand(one_word(options.get("platform", "")), self._global) not in ("", "linux/amd64"):
            raise _unsupported("a --platform other than linux/amd64", "Leave it out.")
        image, *alias = [expand(word, self._global) for word in words(rest)] or [""]
        if not image or (alias and (len(alias) != 2 or alias[0].upper() != "AS")):
            raise InvalidArgumentError("write FROM IMAGE, or FROM template:NAME.")
        if image == "scratch":
            raise _unsupported("FROM scratch", "Start from a small image, such as busybox.")
        if image.startswith(_TEMPLATE):
            self.recipe.template = image.removeprefix(_TEMPLATE)
        else:
            self.recipe.image = image

    def _arg(self, _: str, rest: str) -> None:
        for word in words(rest):
            name, has_default, value = word.partition("=")
            self._unused.discard(name)
            if name in self._given or (not has_default and name in self._global):
                value = literal({**self._global, **self._given}[name])
            elif not has_default:
                continue
            if self.recipe.WhichOneof("source"):
                self._set({name: value}, build_only=True)
            else:
                self._global[name] = expand(value, self._global)

    def _env(self, _: str, rest: str) -> None:
        first, *more = rest.split(None, 1)
        if "=" not in first and more:
            return self._set({first: one_word(more[0])})
        pairs = [word.partition("=") for word in words(rest)]
        if not all(name and equals for name, equals, _ in pairs):
            raise InvalidArgumentError("write ENV NAME=VALUE, and quote a value that has spaces.")
        return self._set({name: value for name, _, value in pairs})

    def _set(self, variables: dict[str, str], build_only: bool = False) -> None:
        self._known |= {name: expand(value, self._known) for name, value in variables.items()}
        self.recipe.steps.add(env=pb.EnvStep(variables=variables, build_only=build_only))

    def _run(self, keyword: str, rest: str) -> None:
        if not (argv := self._argv(_options(keyword, rest, ())[1])):
            raise InvalidArgumentError("RUN needs a command.")
        self.recipe.steps.add(run=pb.RunStep(argv=argv))

    def _copy(self, keyword: str, rest: str) -> None:
        options, rest = _options(keyword, rest, ("chown", "chmod", "link"))
        if len(paths := json_form(rest) or words(rest)) < 2:
            raise InvalidArgumentError(f"{keyword} needs a source and a destination.")
        sources = [expand(path, self._known) for path in paths[:-1]]
        if keyword == "ADD" and any(re.match(r"\w+://|git@", source) for source in sources):
            raise _unsupported("ADD of a URL", "Fetch it with RUN.")
        entries, lone = self._context.select(sources)
        named = (name for name, _ in entries if lone or "/" not in name)
        if keyword == "ADD" and any(map(_ARCHIVE.search, named)):
            raise _unsupported("ADD of an archive", "COPY it, and unpack it with RUN.")
        digest = hashlib.sha256()
        for chunk in pack(entries):
            digest.update(chunk)
        self.uploads[digest.hexdigest()] = entries
        step = pb.CopyStep(upload=digest.hexdigest(), source=lone, destination=paths[-1])
        step.owner = one_word(options.get("chown", "0:0"))
        if "chmod" in options:
            if not re.fullmatch(r"0*[0-7]{1,4}", mode := expand(options["chmod"], self._known)):
                raise InvalidArgumentError("write --chmod in octal, such as 755.")
            step.mode = int(mode, 8)
        self.recipe.steps.add(copy=step)

    def _set_shell(self, _: str, rest: str) -> None:
        if not (shell := json_form(rest)):
            raise InvalidArgumentError('write SHELL as JSON, such as ["/bin/bash", "-c"].')
        self._shell = shell

    def _start(self, keyword: str, rest: str) -> None:
        self._commands[keyword] = self._argv(rest)

    def _ready(self, keyword: str, rest: str) -> None:
        timing = ("interval", "timeout", "retries", "start-period", "start-interval")
        kind, *command = _options(keyword, rest, timing)[1].split(None, 1) or [""]
        if (kind.upper(), bool(command)) not in (("NONE", False), ("CMD", True)):
            raise InvalidArgumentError("write HEALTHCHECK CMD and a command, or HEALTHCHECK NONE.")
        self.recipe.ready_command = shlex.join(self._argv("".join(command)))

    def _argv(self, rest: str) -> list[str]:
        if (argv := json_form(rest)) is not None:
            return argv
        return [*self._shell, rest] if rest else []
