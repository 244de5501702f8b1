"""Makes text that a guest may have written safe to show on a terminal."""


def printable(text: str, *, lines: bool = False) -> str:
    """Spells out control and formatting characters, as in `\\x1b`. `lines` keeps line feeds."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (lines and char == "\n") else ascii(char)[1:-1]
        for char in text
    )
