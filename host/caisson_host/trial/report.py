"""The trial's report. It is pasted in public, so logins and keys are taken out of it."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from caisson_host.model.findings import Finding

_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_KEY = re.compile(r"\b(caisson|e2b)_[0-9a-f]{24,}")
_ROUTINE = re.compile(" LOG: |waiting for the database|the database system is")
_OMITTED_FIELDS = ("time", "level", "service", "logger", "message", "trace_id", "span_id")
_LONGEST_LINE = 2000
_LOG_LINES = 6


@dataclass(frozen=True)
class StepResult:
    name: str
    status: Literal["ok", "failed", "interrupted", "skipped"]
    seconds: float = 0
    error: str = ""


@dataclass
class Report:
    facts: dict[str, str]
    # Those of plain `doctor` that are not ok.
    findings: list[Finding]
    steps: list[StepResult] = field(default_factory=list)
    # After a failure, what each service complained of.
    logs: dict[str, list[str]] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        sound = all(finding.status != "failed" for finding in self.findings)
        return sound and {step.status for step in self.steps} == {"ok"}

    def as_json(self) -> str:
        return json.dumps(_redacted({"passed": self.passed, **asdict(self)}), indent=2)

    def as_text(self) -> str:
        facts = [f"{name:<13} {value}" for name, value in self.facts.items()]
        findings = [f"{f.status:<13} {f.name}: {f.detail}. {f.fix}" for f in self.findings]
        steps = []
        for step in self.steps:
            seconds = "" if step.status == "skipped" else f"{step.seconds:6.1f} s"
            steps.append(f"{step.status:<13} {step.name:<9} {seconds}".rstrip())
            steps += [f"    {line}" for line in step.error.splitlines()]
        logs = [f"[{name}] {line}" for name, lines in self.logs.items() for line in lines]
        verdict = [f"The trial {'passed' if self.passed else 'did not pass'}."]
        parts = filter(None, (facts, findings, steps, logs, verdict))
        return redact("\n\n".join("\n".join(part) for part in parts))


def redact(text: str) -> str:
    """Also takes out control characters, since some of the text is a guest's."""
    lines = ("".join(filter(str.isprintable, line)) for line in text.split("\n"))
    hidden = (_KEY.sub(r"\1_***", _LOGIN.sub("***@", line)) for line in lines)
    return "\n".join(line[:_LONGEST_LINE] for line in hidden)


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_redacted(each) for each in value]
    return redact(value) if isinstance(value, str) else value


def problem_lines(log: Iterable[str]) -> list[str]:
    """The last lines of a log that are not routine, each once."""
    return list(dict.fromkeys(filter(None, map(_problem_line, log))))[-_LOG_LINES:]


def _problem_line(line: str) -> str:
    try:
        entry = json.loads(line)
        if entry["level"] == "info":
            return ""
    except (ValueError, KeyError, TypeError):
        # Tracebacks and PostgreSQL's statements are indented, below or above what matters.
        return "" if line[:1].isspace() or _ROUTINE.search(line) else line.rstrip()
    if "exception" in entry:
        entry["exception"] = " ".join(" ".join(str(entry["exception"]).splitlines()[-4:]).split())
    fields = [f"{key}={value}" for key, value in entry.items() if key not in _OMITTED_FIELDS]
    text = " ".join([str(entry.get("message")), *fields]).replace("\n", " | ")
    return "" if _ROUTINE.search(text) else text
