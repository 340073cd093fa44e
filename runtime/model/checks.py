"""A model's description comes from a file, so each of its parts checks itself."""

from runtime.errors import ModelError


def require(condition: object, message: str) -> None:
    if not condition:
        raise ModelError(message)


def require_one_of(value: object, choices: tuple[str, ...], what: str) -> None:
    require(value in choices, f"unknown {what} {value!r}; choose from {', '.join(choices)}")


def whole(*values: object) -> bool:
    return all(type(value) is int and 0 <= value <= 4096 for value in values)


def is_spacing(spacing: tuple[float | None, ...]) -> bool:
    return len(spacing) == 3 and all(mm is None or 0 < mm < 1000 for mm in spacing)
