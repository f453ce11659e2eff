"""Finds the stored tunings that apply to a kernel, also where its family has changed since."""

import dataclasses
import functools
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from kgen.codegen import tunings
from kgen.codegen.tunings import Tuning, Tunings
from kgen.kit import fields
from kgen.kit.buckets import Bucket, Limit, holds
from kgen.kit.family import Stage
from kgen.specs.spec import Spec


class Index:
    """Tunings by family, by the names of their parameters, and by those parameters' values."""

    def __init__(self, stored: Tunings) -> None:
        self._groups: dict[str, dict[frozenset[str], dict[str, list[Tuning]]]] = defaultdict(dict)
        for key, tuning in stored.items():
            by_values = self._groups[key.family].setdefault(frozenset(tuning.parameters), {})
            by_values.setdefault(key.parameters, []).append(tuning)

    def find(self, spec: Spec) -> list[Tuning]:
        """The closest match comes last.

        A parameter that a tuning lacks is newer than it, so it was tuned at that one's default.
        """
        family, found = spec.family.name, []
        wanted = spec.family.tuning_key(spec.parameters)
        at_default = fields.values_of(spec.parameters).keys() - fields.without_defaults(
            spec.parameters
        )
        for names in sorted(self._groups[family], key=len):
            present = _present_names(spec, names)
            if set(present.values()) <= wanted.keys() <= {*present.values(), *at_default}:
                values = {stored: wanted[name] for stored, name in present.items()}
                text = tunings.key(family, values, "", "", None).parameters
                found += self._groups[family][names].get(text, [])
        return found

    def unknown_parameters(self, spec: Spec) -> list[str]:
        """Those in the family's tunings that it is not tuned by, and which so match no kernel."""
        stored = frozenset().union(*self._groups[spec.family.name])
        known = spec.family.tuning_key(spec.parameters)
        return sorted(
            old for old, name in _present_names(spec, stored).items() if name not in known
        )


@functools.cache
def shipped() -> Index:
    return Index(tunings.shipped())


def by_bucket(
    stored: list[Tuning], stage: Stage[Any], gpu: str, warnings: list[str]
) -> dict[Bucket, Tuning]:
    """A tuning whose bucket is gone serves the one that now holds its limit, if that has none."""
    exact = {bucket.limit: bucket for bucket in stage.buckets}
    own = [(t, _limit(t, stage)) for t in stored if (t.gpu, t.stage) == (gpu, stage.name)]
    found = {exact[limit]: tuning for tuning, limit in own if limit in exact}
    for tuning, limit in own:
        if limit in exact:
            continue
        home = next((bucket for bucket in stage.buckets if holds(bucket.limit, limit)), None)
        what = f"the tuning of {stage.name} on {gpu} for the bucket {json.dumps(tuning.bucket)}"
        if home is None or home in found:
            warnings.append(f"{what} is not used, since there is no such bucket any more")
        else:
            found[home] = dataclasses.replace(tuning, bucket=tunings.stored_limit(stage, home))
            warnings.append(f"{what} now serves the bucket {json.dumps(found[home].bucket)}")
    return {b: found[b.cut_from] for b in stage.buckets if b.cut_from in found} | found


def _limit(tuning: Tuning, stage: Stage[Any]) -> Limit:
    if not isinstance(tuning.bucket, Mapping):
        return tuning.bucket
    same_axes = tuning.bucket.keys() == set(stage.axes)
    return tuple(tuning.bucket[axis] for axis in stage.axes) if same_axes else ()


def _present_names(spec: Spec, stored: frozenset[str]) -> dict[str, str]:
    declared = fields.fields_of(spec.family.parameters_type)
    renamed = {field.formerly: name for name, field in declared.items()}
    return {name: renamed.get(name, name) for name in stored}
