"""The parts of the patcher that a folder needs, as a package for where kgen is not installed."""

import ast
import functools
import json
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kgen import patcher
from kgen.codegen import templating
from kgen.kit import fields, files
from kgen.kit.errors import KgenError
from kgen.kit.formatting import LINE_LENGTH
from kgen.patcher import features
from kgen.specs import architectures, header
from kgen.specs.manifest import PATCHER_PACKAGE, Patcher
from kgen.specs.spec import Spec

_HOME = Path(patcher.__file__).parent
_IMPORT_OF_THE_PATCHER = re.compile(r"^(\s*from )kgen\.patcher\b\.?", re.MULTILINE)


def texts(specs: Sequence[Spec], wanted: Patcher, others: Mapping[str, str]) -> dict[str, str]:
    """By their paths within the output folder, which also has the `others`."""
    own = {f"architectures/{path.name}": _architecture(path) for path in wanted.architectures}
    imported = {name.removesuffix(".py").replace("/", ".") for name in _with_imports(own)}
    entries = [{"family": s.family.name, **fields.without_defaults(s.parameters)} for s in specs]
    folder = features.Folder(entries, imported)
    names = [name for name, needs in features.FEATURES.items() if wanted.is_whole or needs(folder)]
    front = (
        templating.environment()
        .get_template("model/__init__.py.jinja")
        .render(
            features=[*names, *(f"architectures.{path.stem}" for path in wanted.architectures)],
            is_quantized=wanted.is_whole or features.is_quantized(folder),
            kernels=[_listed(spec) for spec in specs],
        )
    )
    optional = {name: files.read_text(_HOME / name) for name in map(_file_of, names) if name}
    sources = _with_imports({"__init__.py": front, **own, **optional})
    found = {f"{PATCHER_PACKAGE}/{name}": header.copied(sources[name]) for name in sorted(sources)}
    rows = {name: _summary(text) for name, text in {**others, **found}.items()}
    readme = templating.environment().get_template("model/README.md.jinja").render(rows=rows)
    return found | {f"{PATCHER_PACKAGE}/README.md": header.copied(readme, "README.md")}


def _architecture(path: Path) -> str:
    """A project's own imports kgen's patcher, and its copy imports the package that it lies in."""
    text = files.read_text(path)
    if path.parent == architectures.BUILT_IN:
        return text
    text = _IMPORT_OF_THE_PATCHER.sub(r"\1..", text)
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError as error:
        raise KgenError(f"{path}:{error.lineno}: is not Python: {error.msg}") from None
    for node in nodes:
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        if is_import and re.match(r"(from|import( .*,)?) kgen\b", ast.unparse(node)):
            raise KgenError(
                f"{path}:{getattr(node, 'lineno', '')}: a vendored folder has no kgen; "
                "import only by `from kgen.patcher... import`"
            )
    return text


def _with_imports(roots: Mapping[str, str]) -> dict[str, str]:
    """These files, and all of the patcher's that they lead to."""
    found, pending = dict(roots), list(roots)
    while pending:
        for name in _imports(pending[-1], found[pending.pop()]):
            if name not in found:
                found[name] = files.read_text(_HOME / name)
                pending.append(name)
    return found


@functools.lru_cache(256)
def _imports(name: str, text: str) -> tuple[str, ...]:
    *package, stem = name.removesuffix(".py").split("/")
    modules = [package[:depth] for depth in range(1, len(package) + 1)]
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = package[: len(package) + 1 - node.level] + (node.module or "").split(".")
            modules += [base, *([*base, alias.name] for alias in node.names)]
    if package == ["mixers"]:  # `hf` imports a mixer's adapter by its name
        modules += [["hf", stem, path.stem] for path in sorted((_HOME / "hf" / stem).glob("*.py"))]
    return tuple(filter(None, (_file_of(".".join(filter(None, each))) for each in modules)))


def _file_of(module: str) -> str | None:
    """By listing the folder, since some file systems cannot tell a class from its module."""
    path = module.replace(".", "/")
    for name in (f"{path}.py", f"{path}/__init__.py") if module else ():
        if (file := _HOME / name) in file.parent.glob("*.py"):
            return name
    return None


def _listed(spec: Spec) -> list[str]:
    """The lines of its arguments to `vendored.Kernel`."""
    chosen = fields.without_defaults(spec.parameters)
    defaults = {k: v for k, v in fields.values_of(spec.parameters).items() if k not in chosen}
    tables = (_wrapped(table.items()) for table in (chosen, defaults))
    return [f'"{spec.name}",', f'"{spec.family.name}",', *(line for t in tables for line in t)]


def _wrapped(items: Iterable[tuple[str, Any]]) -> list[str]:
    pairs = (f'"{k}":\0{json.dumps(v) if isinstance(v, str) else repr(v)}' for k, v in items)
    options: Any = {"subsequent_indent": " ", "break_long_words": False, "break_on_hyphens": False}
    width = LINE_LENGTH - 9  # its indent, and a closing bracket
    lines = textwrap.wrap(f"{{{', '.join(pairs)}}},", width, **options)
    return [line.replace("\0", " ") for line in lines]


@functools.lru_cache(256)
def _summary(text: str) -> str:
    return (ast.get_docstring(ast.parse(text)) or "").partition("\n")[0].replace("|", "\\|")
