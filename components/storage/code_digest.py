"""Digests of Python modules and their imports. Cache keys need them, because TFX's cache ignores code."""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from components.storage.checksums import compute_checksum, list_files
from trainer_module.errors import ConfigError

PROJECT_PACKAGES = ("pipeline", "components", "trainer_module")
# These print, raise and write files, and change no result.
_EXCLUDED_MODULES = ("trainer_module.utils", "trainer_module.errors")
_DYNAMIC_IMPORT_FUNCTIONS = (b"import_module", b"__import__", b"resolve_name")


class _ParsedSource(NamedTuple):
    digest: str
    imports: list[str]
    string_literals: Sequence[str] = ()
    has_dynamic_imports: bool = False  # If so, it may import any module that a string literal names.


def compute_code_digest(*modules: str, include_libraries: bool = True) -> str:
    """Returns a digest of `modules` and of all that they import, ignoring comment lines and docstrings.

    For a user's module, it also covers the files and modules that its string literals name, and the installed
    libraries that it imports, each by its published checksums. With `include_libraries=False`, those libraries and
    visiongate's own packages are omitted. Raises as `check_module_exists` does if one of `modules` does not resolve.
    """
    for name in modules:
        check_module_exists(name)
    root_packages = {name.partition(".")[0] for name in modules}
    digests: dict[str, str] = {}
    visited_names = set()
    pending_modules = list(modules)
    while pending_modules:
        name = pending_modules.pop()
        package = name.partition(".")[0]
        if name in visited_names or package in sys.stdlib_module_names or name.startswith(_EXCLUDED_MODULES):
            continue
        visited_names.add(name)
        if not include_libraries and package in PROJECT_PACKAGES and package not in root_packages:
            continue
        package_spec = find_module(package)
        if package_spec and package not in (*root_packages, *PROJECT_PACKAGES) and _is_installed(package_spec):
            if include_libraries:
                digests[package] = _compute_library_digest(package)
            continue
        spec = find_module(name)
        if not spec:
            continue
        if "." in name:
            pending_modules.append(name.rpartition(".")[0])
        file = Path(spec.origin or "")
        if file.suffix != ".py":  # A compiled module, or a package with no __init__.py.
            digests[name] = compute_checksum(file) if file.is_file() else ""
            continue
        parse_source = _parse_project_source if package in PROJECT_PACKAGES else _parse_user_source
        source = parse_source(file.read_bytes(), spec.parent or "")
        digests[name] = source.digest
        pending_modules += source.imports
        if source.has_dynamic_imports:
            pending_modules += filter(_is_local_module_name, source.string_literals)
        for file_name, path in _find_referenced_files(source.string_literals, file.parent):
            digests[f"{name}: {file_name}"] = compute_checksum(path)
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


def check_module_exists(name: str) -> None:
    """Raises ModuleNotFoundError if `name` is a missing visiongate module, and ConfigError if it is a user's.

    A namespace package counts as missing: it has no code, and a moved package's __pycache__ leaves one behind.
    """
    spec = find_module(name)
    if spec and spec.origin:
        return
    if name.partition(".")[0] in PROJECT_PACKAGES:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    raise ConfigError(f"Cannot import {name}: install it, or run from the directory that contains it.")


def find_module(name: str) -> ModuleSpec | None:
    """Returns the spec of the module `name`, or None, without importing it or its parent packages."""
    parent_name, _, base_name = name.rpartition(".")
    if not parent_name:
        try:
            return importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
    parent_spec = find_module(parent_name)
    directories = list(parent_spec.submodule_search_locations or []) if parent_spec else []
    spec = PathFinder.find_spec(base_name, directories) if directories else None
    if not spec:
        return None
    spec.name = name
    if spec.submodule_search_locations is not None:
        paths = (os.path.join(directory, base_name) for directory in directories)
        spec.submodule_search_locations = list(filter(os.path.isdir, paths))
    return spec


def _is_installed(spec: ModuleSpec) -> bool:
    paths = [spec.origin] if spec.origin else list(spec.submodule_search_locations or [])
    return any({"site-packages", "dist-packages"} & set(Path(path).parts) for path in paths)


def _is_local_module_name(text: str) -> bool:
    if not all(part.isidentifier() for part in text.split(".")):
        return False
    package_spec = find_module(text.partition(".")[0])
    return package_spec is not None and not _is_installed(package_spec)


def _find_referenced_files(string_literals: Sequence[str], module_directory: Path) -> Iterator[tuple[str, Path]]:
    """Yields the name and path of each file that a literal names, and of each file of a SavedModel that one names.

    A literal may be relative to the working directory, to `module_directory`, or to a directory that another names.
    """
    for base_directory in (Path(), module_directory):
        subdirectories = [text for text in set(string_literals) if os.path.isdir(base_directory / text)]
        for name in {os.path.join(parent, text) for parent in ["", *subdirectories] for text in string_literals}:
            path = base_directory / name
            if os.path.isfile(path) and not name.endswith(".log"):
                yield name, path
            elif os.path.isfile(path / "saved_model.pb"):
                for relative_path, file in list_files(path).items():
                    yield f"{name}/{relative_path}", file


@functools.cache
def _get_distributions_by_package() -> dict[str, list[str]]:
    return dict(importlib.metadata.packages_distributions())


@functools.cache
def _compute_library_digest(package: str) -> str:
    """Returns a digest of the checksums that the installer recorded for the files of `package`."""
    record_lines = [
        line
        for distribution_name in _get_distributions_by_package().get(package, [])
        for line in (importlib.metadata.distribution(distribution_name).read_text("RECORD") or "").splitlines()
        if line.startswith((f"{package}/", f"{package}.")) and ",sha256=" in line
    ]
    return hashlib.sha256("".join(sorted(record_lines)).encode()).hexdigest()


@functools.cache
def _parse_project_source(source_code: bytes, package: str) -> _ParsedSource:
    """Parses one of visiongate's modules. Every run does so for about 100, so this visits no expression."""
    statements = list(_iterate_statements(ast.parse(source_code)))
    lines = source_code.splitlines()
    for docstring in filter(_is_docstring, statements):
        for line_number in range(docstring.lineno, (docstring.end_lineno or docstring.lineno) + 1):
            lines[line_number - 1] = b""
    code_lines = [line for line in lines if line.strip() and not line.lstrip().startswith(b"#")]
    imports = [name for name in _list_imports(statements, package) if name.partition(".")[0] in PROJECT_PACKAGES]
    return _ParsedSource(hashlib.sha256(b"\n".join(code_lines)).hexdigest(), imports)


@functools.cache
def _parse_user_source(source_code: bytes, package: str) -> _ParsedSource:
    """Parses a user's module. Releases store its digest, which therefore ignores formatting and cannot change."""
    try:
        tree = ast.parse(source_code)
    except (SyntaxError, ValueError):  # Importing the module will report the error.
        return _ParsedSource(hashlib.sha256(source_code).hexdigest(), [])
    statements = list(_iterate_statements(tree))
    for docstring in filter(_is_docstring, statements):
        docstring.value.value = ""
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    string_literals = [value for value in constants if isinstance(value, str) and value]
    digest = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()
    has_dynamic_imports = any(function_name in source_code for function_name in _DYNAMIC_IMPORT_FUNCTIONS)
    return _ParsedSource(digest, _list_imports(statements, package), string_literals, has_dynamic_imports)


def _iterate_statements(node: ast.AST) -> Iterator[Any]:
    """Yields the statements at every depth below `node`, and the handlers and cases that contain some."""
    for field_name in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field_name, ()):
            yield child
            yield from _iterate_statements(child)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _list_imports(statements: list[Any], package: str) -> list[str]:
    """Returns the absolute name of everything that a module of `package` imports, which may not be a module."""
    imports = []
    for statement in statements:
        match statement:
            case ast.Import(aliases):
                imports += [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                anchor_package = package.rsplit(".", level - 1)[0] if level else ""
                absolute_name = ".".join(filter(None, [anchor_package, module]))
                imports += [absolute_name, *(f"{absolute_name}.{alias.name}" for alias in aliases)]
    return imports
