"""Long lists of plain arguments, several to a line, where ruff would give each a line."""

from collections.abc import Iterable

from kgen.kit.formatting import LINE_LENGTH, Lines, listing

_MOST_LINES = 7  # up to here, ruff's own layout stays


def filled(opening: str, *groups: Iterable[str], closing: str = ")", indent: int = 0) -> str:
    """Like `listing`, for a whole statement or a `def`. Each group starts a new line."""
    present = [[item for item in group if item] for group in groups]
    plain = listing(opening, [item for group in present for item in group], closing, indent)
    if plain.count("\n") < _MOST_LINES:
        return plain
    margin, rows = " " * indent, list[str]()
    for group in present:
        for index, item in enumerate(group):
            if index and len(f"{rows[-1]} {item},") <= LINE_LENGTH:
                rows[-1] += f" {item},"
            else:
                rows.append(f"{margin}    {item},")
    return "\n".join([opening, *rows, f"{margin}{closing}  # fmt: skip"])


def signature(name: str, parameters: Iterable[str], constants: Iterable[str]) -> str:
    """A device function's first line. Empty names are left out."""
    constexprs = [f"{constant}: tl.constexpr" for constant in constants if constant]
    return filled(f"def {name}(", parameters, constexprs, closing="):")


class FilledLines(Lines):
    """Annotated parameters keep a line each, since a caller looks them up."""

    def call(self, opening: str, items: Iterable[str], closing: str = ")") -> None:
        items = list(items)
        if any(": " in item for item in items):
            super().call(opening, items, closing)
        else:
            self.add(filled(opening, items, closing=closing, indent=self._indent))

    def body(self) -> "FilledLines":
        inner = FilledLines(self._indent + 4)
        inner._lines = self._lines
        return inner
