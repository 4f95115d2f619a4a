"""Importing the Python code that a spec file or a command names, and pointing at its errors."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import linecache
import os
import sys
import traceback
import unicodedata
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from haltwise.budgets.errors import UsageError, describe
from haltwise.states.names import suggest


def import_code(source: str, folder: Path) -> ModuleType:
    """A `.py` file relative to `folder`, or a module that is in `folder` or installed.

    Raises `UsageError`, from the code's own exception if it had one.
    """
    is_file = source.endswith(".py")
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise UsageError(f"{source!r} is neither a .py file nor the name of a module.")
    stem = source.removesuffix(".py") if is_file else source.replace(".", "/")
    files = [folder / f"{stem}.py", *([] if is_file else [folder / stem / "__init__.py"])]
    file = next(filter(os.path.isfile, files), None)
    if is_file and not file:
        raise missing(files[0], ".py")
    try:
        return _import_file(file.resolve()) if file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{source} cannot be imported. {explain(error)}") from error


def attribute(module: ModuleType, name: str) -> Any:
    """`name` may have dots, as in `desk.verify`."""
    found: Any = module
    for part in identifier(name).split("."):
        if not hasattr(found, part):
            file = os.path.basename(getattr(module, "__file__", None) or module.__name__)
            owner = file if found is module else name.partition(f".{part}")[0]
            raise UsageError(f"{owner} has no {part!r}. {suggest(part, public_names(found))}")
        found = getattr(found, part)
    return found


def identifier(name: str) -> str:
    """As Python reads it, whichever way its accents were typed."""
    return unicodedata.normalize("NFKC", name)


def public_names(owner: object) -> list[str]:
    return [name for name in dir(owner) if not name.startswith("_")]


def missing(path: Path, *suffixes: str) -> UsageError:
    """The error for a file that is not there, with the likeliest of its neighbours."""
    names: list[str] = []
    with suppress(OSError, ValueError):
        names = sorted(name for name in os.listdir(path.parent) if name.endswith(suffixes))
    hint = f" {suggest(path.name, names)}" if names else ""
    return UsageError(f"There is no file {str(path)!r}.{hint}")


def explain(error: BaseException) -> str:
    """An exception, and the line of the user's own code that it came through last."""
    text = f"SyntaxError: {error.msg}" if isinstance(error, SyntaxError) else describe(error)
    text = str(error) if isinstance(error, UsageError) else text
    return f"{text}\n{place}" if (place := users_line(error)) else text


def users_line(error: BaseException) -> str | None:
    """The file, the line and its text, unless the error passed through none of the user's code."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not _is_library(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
    ]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno))
    if not places:
        return None
    file, line = places[-1]
    shown = Path(file).relative_to(Path.cwd()) if Path(file).is_relative_to(Path.cwd()) else file
    return f"  {shown}:{line}: {linecache.getline(file, line).strip()}"


def _is_library(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    if package == "haltwise" or package in sys.stdlib_module_names or file.startswith("<"):
        return True
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _import_file(file: Path) -> ModuleType:
    """Under its own name, so that `import` gives the same objects, unless that name is taken."""
    top = file.parent if file.name == "__init__.py" else file
    while (top.parent / "__init__.py").is_file() and top.parent != top:
        top = top.parent
    first, *rest = file.relative_to(top.parent).with_suffix("").parts
    entry = top / "__init__.py" if top.is_dir() else top
    importlib.invalidate_caches()
    if str(top.parent) not in sys.path:
        sys.path.append(str(top.parent))  # Last, so that its files hide no library from us.
    if not _is_found_as(first, entry):
        first = f"{first.replace('.', '_')}_{hashlib.sha256(bytes(entry)).hexdigest()[:8]}"
    sys.path.insert(0, str(top.parent))
    try:
        if first not in sys.modules:
            _execute(first, entry)
        return importlib.import_module(".".join([first, *rest]).removesuffix(".__init__"))
    finally:
        sys.path.remove(str(top.parent))


def _is_found_as(name: str, file: Path) -> bool:
    with suppress(ValueError):  # A module that was made by hand has no spec.
        found = importlib.util.find_spec(name) if "." not in name else None
        return bool(found and found.origin and Path(found.origin).resolve() == file)
    return False


def _execute(name: str, file: Path) -> None:
    found = importlib.util.spec_from_file_location(name, file)
    assert found and found.loader
    sys.modules[name] = module = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
