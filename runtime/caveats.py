"""What the reader of a result should know about it."""


class Caveat(str):
    """A warning's sentence, with a `code` that stays the same from version to version. It holds no path or tag."""

    code: str

    def __new__(cls, code: str, message: str) -> "Caveat":
        caveat = super().__new__(cls, message)
        caveat.code = code
        return caveat

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.code, str(self)


def code_of(warning: str) -> str:
    """A host may give a `Scan` warnings of its own, as plain text."""
    return warning.code if isinstance(warning, Caveat) else "note"
