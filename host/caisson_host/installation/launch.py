"""The settings that an installation was started with.

They are copied to the run-time folder, so that neither a restarted service nor `caisson down` is
affected by a later edit, or by the variables of another shell.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from caisson_lib.base.files import write_atomically
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings, load_settings, parse_settings

_NOT_SETTINGS = ("CAISSON_HOME", "CAISSON_CONFIG", "CAISSON_URL", "CAISSON_API_KEY")


def settings_copy(home: Home) -> Path:
    return home.runtime / "caisson.toml"


@dataclass(frozen=True)
class Launch:
    home: Home
    text: str
    variables: dict[str, str]

    @classmethod
    def requested(cls) -> "Launch":
        """What this process's file and variables ask for. Raises SettingsError."""
        home = load_settings().home
        path = Path(os.environ.get("CAISSON_CONFIG") or home.path / "caisson.toml")
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("CAISSON_") and name not in _NOT_SETTINGS
        }
        return cls(home, path.read_text(encoding="utf-8-sig") if path.exists() else "", variables)

    @classmethod
    def current(cls, home: Home) -> "Launch | None":
        """None if nothing was started since the last `caisson down` or boot."""
        try:
            stored = json.loads((home.runtime / "launch.json").read_bytes())
            return cls(home, settings_copy(home).read_bytes().decode(), stored["variables"])
        except FileNotFoundError:
            return None

    def save(self) -> None:
        write_atomically(settings_copy(self.home), self.text.encode(), durable=False)
        stored = json.dumps({"version": 1, "variables": self.variables}).encode()
        write_atomically(self.home.runtime / "launch.json", stored, durable=False)

    @property
    def settings(self) -> Settings:
        return parse_settings(self.home, self.text, self.variables)

    def environment(self) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("CAISSON_")}
        places = {"CAISSON_HOME": self.home.path, "CAISSON_CONFIG": settings_copy(self.home)}
        return inherited | self.variables | {name: str(path) for name, path in places.items()}
