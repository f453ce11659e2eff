"""Dataclass fields that parse what users type. Parameters and tiles are both made of them."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError, quote, unknown, within

Record = TypeVar("Record")
REQUIRED: Any = dataclasses.MISSING


@dataclasses.dataclass(frozen=True)
class Derived:
    """A default that follows from the fields declared before it."""

    description: str
    compute: Callable[[Mapping[str, Any]], Any]


def same_as(name: str) -> Derived:
    return Derived(f"same as {name}", lambda values: values[name])


@dataclasses.dataclass(frozen=True)
class Field:
    help: str
    accepts: str
    parse: Callable[[object], Any]
    default: Any = REQUIRED
    affects_speed: bool = True  # if not, specs that differ only here share their tunings
    formerly: str | None = None  # an earlier name, which is still accepted
    quiet: bool = False  # files leave it out at its default, so that older ones stay the same

    @property
    def is_flag(self) -> bool:
        return self.parse is parse_flag

    @property
    def default_text(self) -> str:
        if isinstance(self.default, Derived):
            return self.default.description
        return "required" if self.default is REQUIRED else str(self.default).lower()

    def default_given(self, values: Mapping[str, Any]) -> Any:
        return self.default.compute(values) if isinstance(self.default, Derived) else self.default

    def declare(self) -> Any:
        default = REQUIRED if isinstance(self.default, Derived) else self.default
        return dataclasses.field(default=default, metadata={"kgen": self})


def integer(help: str, low: int, high: int, default: Any = REQUIRED, **options: Any) -> Any:
    parse = functools.partial(parse_integer, low=low, high=high)
    return Field(help, f"{low} to {high}", parse, default, **options).declare()


def power_of_two(help: str, low: int, high: int, default: Any = REQUIRED) -> Any:
    def parse(value: object) -> int:
        number = _parse_number(value, "a power of two", low, high)
        if number != int(number) or int(number).bit_count() != 1:
            raise KgenError(f"needs a power of two from {low} to {high}, got {quote(value)}")
        return int(number)

    return Field(help, f"power of two, {low} to {high}", parse, default).declare()


def real(help: str, low: float, high: float, default: Any = REQUIRED, **options: Any) -> Any:
    def parse(value: object) -> float:
        return _parse_number(value, "a number", low, high)

    return Field(help, f"{low:g} to {high:g}", parse, default, **options).declare()


def flag(help: str, default: Any = False, **options: Any) -> Any:
    return Field(help, "true, false", parse_flag, default, **options).declare()


def choice(help: str, *values: str, **options: Any) -> Any:
    """One of `values`, of which the first is the default."""

    def parse(value: object) -> str:
        if normalize(value) not in values:
            raise unknown("value", value, values)
        return normalize(value)

    return Field(help, ", ".join(values), parse, values[0], **options).declare()


def dtype(help: str, default: DType | Derived, **options: Any) -> Any:
    return Field(help, ", ".join(DType), DType.parse, default, **options).declare()


def parse_integer(value: object, low: int, high: int) -> int:
    number = _parse_number(value, "a whole number", low, high)
    if number != int(number):
        raise KgenError(f"needs a whole number, got {quote(value)}")
    return int(number)


def _parse_number(value: object, kind: str, low: float, high: float) -> float:
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            if low <= float(value) <= high:
                return float(value)
        except (ValueError, OverflowError):
            pass
    raise KgenError(f"needs {kind} from {low} to {high}, got {quote(value)}")


def parse_flag(value: object) -> bool:
    text = normalize(value)
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise KgenError(f"needs true or false, got {quote(value)}")
    return text in ("true", "yes", "on", "1")


def normalize(name: object) -> str:
    """`Hidden-Size` and `hidden_size` are one name."""
    return str(name).strip().lower().replace("-", "_")


def normalize_keys(table: object, valid: Iterable[str] | None = None) -> dict[str, Any]:
    """The table under its normal keys. A repeated key is an error, as is one outside `valid`."""
    if not isinstance(table, Mapping):
        raise KgenError(f"needs a table of keys and values, got {quote(table)}")
    names = None if valid is None else list(valid)
    result: dict[str, Any] = {}
    for key, value in table.items():
        name = normalize(key)
        if names is not None and name not in names:
            raise unknown("key", key, names)
        if name in result:
            raise KgenError(f"{quote(name)} is given twice")
        result[name] = value
    return result


def fields_of(record_type: Any) -> dict[str, Field]:
    return {field.name: field.metadata["kgen"] for field in dataclasses.fields(record_type)}


def respelled(record_type: Any, table: object) -> dict[str, Any]:
    """The table under its normal keys, and with each field under its present name."""
    present = {f.formerly: name for name, f in fields_of(record_type).items() if f.formerly}
    result: dict[str, Any] = {}
    for key, value in normalize_keys(table).items():
        name = present.get(key, key)
        if name in result:
            raise KgenError(f"{quote(name)} is given twice")
        result[name] = value
    return result


def parse(record_type: type[Record], table: object) -> Record:
    """Build a record from a user's table, filling in the defaults."""
    fields = fields_of(record_type)
    given = normalize_keys(respelled(record_type, table), fields)
    values: dict[str, Any] = {}
    for name, field in fields.items():
        if name in given:
            with within(name):
                values[name] = field.parse(given[name])
        elif field.default is REQUIRED:
            raise KgenError(f"{name} is required ({field.accepts})")
        else:
            values[name] = field.default_given(values)
    return record_type(**values)


def values_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def stated(record: Any) -> dict[str, Any]:
    """The values that a header or a tuning lists."""
    chosen, fields = without_defaults(record), fields_of(type(record))
    return {n: v for n, v in values_of(record).items() if n in chosen or not fields[n].quiet}


def without_defaults(record: Any) -> dict[str, Any]:
    """The least that a user must say to get this record."""
    values, fields = values_of(record), fields_of(type(record))
    return {name: v for name, v in values.items() if v != fields[name].default_given(values)}
