"""The Jinja environment."""

import ast
import difflib
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from kgen.codegen import filling, folders, linking
from kgen.kit import files
from kgen.kit.errors import KgenError
from kgen.kit.family import Family, Stage, next_power_of_two
from kgen.kit.formatting import listing, literal, suffixed


@functools.cache
def environment(own_folder: Path | None = None) -> jinja2.Environment:
    """With kgen's templates, after those in the folder of a project's own family."""
    search_path = [own_folder, folders.TEMPLATES] if own_folder else [folders.TEMPLATES]
    result = jinja2.Environment(
        loader=jinja2.FileSystemLoader(search_path),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        optimized=False,  # folding constants takes longer than it saves
        auto_reload=own_folder is not None,
    )
    result.globals |= {"listing": listing, "library": linking.source}
    result.globals |= {"filled": filling.filled, "signature": filling.signature}
    result.filters |= {
        "suffixed": suffixed,
        "literal": literal,
        "python": lambda value: json.dumps(value) if isinstance(value, str) else repr(value),
        "next_power_of_two": next_power_of_two,
    }
    return result


def fill(family: Family[Any], variables: Mapping[str, Any]) -> str:
    """The family's template as text. That of a project's own must at least be Python."""
    text = environment(family.folder).get_template(family.template).render(variables)
    if family.folder is None:
        return text
    try:
        ast.parse(text)
    except SyntaxError as error:
        line = (error.text or "").strip()
        place = _likeliest_source(line, family.folder / family.template)
        raise KgenError(f"{place}: renders to bad Python ({error.msg}): {line}") from None
    return text


def _likeliest_source(line: str, template: Path) -> str:
    """Jinja keeps no map from output to source, so take the template line that looks most alike."""
    lines = [source.strip() for source in files.read_text(template).splitlines()]
    nearest = difflib.get_close_matches(line, lines, n=1, cutoff=0)
    return f"{template}:{lines.index(nearest[0]) + 1}"


def kernel_hash(family: Family[Any], stage: Stage[Any] | None = None) -> str:
    """Changes whenever an edit to the templates could change which tile is fastest."""
    return _hash(family.folder, tuple((stage and stage.templates) or family.kernel_templates))


@functools.cache
def _hash(own_folder: Path | None, names: tuple[str, ...]) -> str:
    text = "".join(files.read_text(folders.locate(name, own_folder)) for name in names)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
