"""A table of config.json, whose values are checked as they are read."""

import json
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from .errors import CheckpointError


class Keys:
    """A null counts as a key that is left out. It remembers which keys nobody has read."""

    def __init__(self, table: Any, path: str) -> None:
        if not isinstance(table, dict):
            raise CheckpointError(f"{path} is {reprlib.repr(table)}, but needs to be a table")
        self.values, self.path = {k: v for k, v in table.items() if v is not None}, path
        self._unread = set(self.values)

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.discard(name)
        return self.values.get(name, default)

    def table(self, name: str) -> "Keys":
        return Keys(self.get(name, {}), f"{self.path}.{name}")

    def with_defaults(self, defaults: "Keys") -> "Keys":
        self.values = defaults.values | self.values
        return self

    def require_all_read(self, idle: Iterable[str] = ()) -> None:
        """`idle` are the keys that are known to change no weight."""
        for name in sorted(self._unread.difference(idle)):
            if self.values[name] not in ({}, []):
                self.refuse(name, "kgen does not implement that key")

    def choice(self, name: str, allowed: Sequence[Any], default: Any = None) -> Any:
        value = self.get(name, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(each) and value == each for each in allowed):
            self.refuse(name, f"kgen reads only {', '.join(map(json.dumps, allowed))}")
        return value

    def synonyms(self, names: Sequence[str], allowed: Sequence[Any], default: Any) -> Any:
        """A choice that makers write under any of these names, or under several."""
        first, *others = [name for name in names if name in self.values] or names[:1]
        value = self.choice(first, allowed, default)
        for name in others:
            if self.choice(name, allowed) != value:
                self.refuse(name, f"{first} is {value!r}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.choice(name, (True, False), default))

    def texts(self, name: str) -> list[str]:
        value = self.get(name, [])
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            self.refuse(name, "needs to be a list of names")
        return value

    def pattern(self, name: str, text: str) -> re.Pattern[str]:
        """`text` is from the value of `name`."""
        try:
            return re.compile(text)
        except re.error as error:
            self.refuse(name, f"{text!r} is no regular expression: {error}")

    def refuse(self, name: str, reason: str) -> NoReturn:
        value = reprlib.repr(self.values[name]) if name in self.values else "missing"
        raise CheckpointError(f"{self.path}.{name} is {value}, but {reason}")
