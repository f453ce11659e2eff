"""Tuning results as data: one sorted JSON file for a project, and those in `tuned/GPU/`."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kgen.kit import fields, files, targets
from kgen.kit.buckets import Bucket, bounds
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError, quote, within
from kgen.kit.family import Stage

FORMAT = 2  # adds buckets over several axes; a file that has none is still written as format 1
SHIPPED_FOLDER = Path(__file__).parents[1] / "tuned"


class Key(NamedTuple):
    family: str
    parameters: str
    gpu: str
    stage: str
    bucket: float  # its limit; over several axes, that of the first
    further_axes: tuple[float, ...] = ()


# A bucket's limit. Over several axes, it is a table by their names.
StoredLimit = int | Mapping[str, int | None] | None


def stored_limit(stage: Stage[Any], bucket: Bucket) -> StoredLimit:
    limit = bucket.limit
    return dict(zip(stage.axes, limit, strict=True)) if isinstance(limit, tuple) else limit


def key(
    family: str, parameters: Mapping[str, Any], gpu: str, stage: str, bucket: StoredLimit
) -> Key:
    text = json.dumps({name: _respell(name, v) for name, v in parameters.items()}, sort_keys=True)
    limit = (
        tuple(bucket[axis] for axis in sorted(bucket)) if isinstance(bucket, Mapping) else bucket
    )
    first, *further = bounds(limit)
    return Key(family, text, gpu, stage, first, tuple(further))


@dataclass(frozen=True)
class Tuning:
    family: str
    parameters: Mapping[str, Any]
    gpu: str
    stage: str
    bucket: StoredLimit
    tile: Mapping[str, Any]
    time_us: float  # geometric mean over the bucket's sizes
    triton: str
    template: str  # a hash of the stage's templates when it was tuned

    @property
    def key(self) -> Key:
        return key(self.family, self.parameters, self.gpu, self.stage, self.bucket)


Tunings = Mapping[Key, Tuning]

_ENTRY_TYPES: dict[str, tuple[type, ...]] = {
    "family": (str,),
    "parameters": (dict,),
    "gpu": (str,),
    "stage": (str,),
    "bucket": (int, dict, type(None)),
    "tile": (dict,),
    "time_us": (float, int),
    "triton": (str,),
    "template": (str,),
}


def read(path: Path) -> Tunings:
    """The tunings in a file, which need not exist yet."""
    if not files.exists(path):
        return {}
    text = files.read_settings(path)
    with within(path):
        document = fields.normalize_keys(files.parse_json(text))
        files.check_format(document.get("format"), FORMAT)
        entries = fields.normalize_keys(document, ["format", "tunings"]).get("tunings")
        if not isinstance(entries, list):
            raise KgenError(f"tunings: needs a list, got {quote(entries)}")
        tunings = {}
        for number, entry in enumerate(entries, start=1):
            with within(f"tuning {number}"):
                tuning = _parse_entry(entry)
            tunings[tuning.key] = tuning
        return tunings


@functools.cache
def shipped() -> Tunings:
    paths = sorted(SHIPPED_FOLDER.glob("*/*.json"))
    return {key: tuning for path in paths for key, tuning in read(path).items()}


def of_unknown_families(stored: Tunings, known: Iterable[str]) -> list[str]:
    """A warning for each family that has tunings, but is none of those `known`."""
    return [
        f"there is no family {quote(family)}, so its tunings are not used"
        for family in sorted({key.family for key in stored}.difference(known))
    ]


def save(path: Path, new: Iterable[Tuning]) -> None:
    """Merge `new` into the file, keeping whatever other processes have put there."""
    with locked(path):
        merged = {**read(path), **{tuning.key: tuning for tuning in new}}
        # One line for each tuning keeps diffs and merges small.
        lines = ",\n".join(f"    {json.dumps(asdict(merged[key]))}" for key in sorted(merged))
        version = FORMAT if any(isinstance(t.bucket, Mapping) for t in merged.values()) else 1
        text = f'{{\n  "format": {version},\n  "tunings": [\n{lines}\n  ]\n}}\n'
        files.write_all({path: text}, durable=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from changing the tunings at `path`."""
    from filelock import FileLock  # slow to import, and rendering does not need it

    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire()
    except OSError as error:
        raise KgenError(f"{path}: cannot lock it: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def _parse_entry(entry: object) -> Tuning:
    table = fields.normalize_keys(entry, _ENTRY_TYPES)
    for name, types in _ENTRY_TYPES.items():
        if name not in table:
            raise KgenError(f"{name} is missing")
        if type(table[name]) not in types:
            raise KgenError(f"{name}: needs a {types[0].__name__}, got {quote(table[name])}")
    if isinstance(table["bucket"], dict):
        limits = table["bucket"].values()
        if not limits or any(type(limit) not in (int, type(None)) for limit in limits):
            raise KgenError(f"bucket: needs a limit for each axis, got {quote(table['bucket'])}")
    # A family that this release does not know is kept as it is, so its parameters are not
    # validated. They are only spelled the one way that a lookup will use.
    table["parameters"] = {
        name: _respell(name, value)
        for name, value in fields.normalize_keys(table["parameters"]).items()
    }
    table["family"], table["stage"] = map(fields.normalize, (table["family"], table["stage"]))
    table["gpu"] = targets.find(table["gpu"]).name
    return Tuning(**table)


def _respell(name: str, value: object) -> object:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    if name.endswith("dtype"):
        return DType.parse(value)
    text = fields.normalize(value)
    is_number = text.isdecimal() and len(text) < 20
    return int(text) if is_number else {"true": True, "false": False}.get(text, text)
