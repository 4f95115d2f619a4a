"""Which model to serve and how, and the messages that a worker sends about it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from haltwise.budgets.errors import UsageError

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
DEFAULT_REVISION = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"

MARK = "haltwise-worker:"
"""Starts a line of JSON on the worker's output. Every other line is a library's log."""

Report = Callable[[str, int, int], None]
"""Takes what is under way, the bytes done, and the bytes in all (0 if they are not known)."""

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class WeightsSource:
    """Where a model's weights are: a repository on the hub or, if `on_disk`, an absolute path."""

    name: str
    on_disk: bool = False
    file: str | None = None
    revision: str | None = None


@dataclass(frozen=True, slots=True)
class ServerSpec:
    """The settings of a local server. Models with equal ones share it."""

    source: WeightsSource
    context_size: int
    threads: int | None
    cache_dir: str | None


def parse_source(
    model: str | os.PathLike[str] | None, file: str | None, revision: str | None
) -> WeightsSource:
    name = DEFAULT_MODEL if model is None else model
    for option, value in (("file", file), ("revision", revision)):
        if value is not None and not (isinstance(value, str) and value):
            raise UsageError(f"{option} must be a string that is not empty, not {value!r}.")
    if isinstance(name, os.PathLike) or (
        model is not None and isinstance(name, str) and _is_path(name)
    ):
        if file or revision:
            raise UsageError(f"file and revision are for hub models, and {name!r} is a path.")
        return WeightsSource(os.path.realpath(os.path.expanduser(name)), on_disk=True)
    match = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise UsageError(
            f"{name!r} names no model. Give a path to a .gguf file or a safetensors folder, "
            "a hub repository as 'owner/name', or nothing for the default model."
        )
    repo, suffix = match.groups()
    if file and suffix:
        raise UsageError(f"{name!r} already picks a file. Leave out file={file!r}.")
    pinned = DEFAULT_REVISION if repo == DEFAULT_MODEL else None
    return WeightsSource(repo, file=file or suffix, revision=revision or pinned)


def _is_path(name: str) -> bool:
    is_file = name.lower().endswith(".gguf") or os.path.exists(name)
    if match := _HUB_NAME.fullmatch(name):
        return is_file and not match[2]
    return is_file or name.startswith((".", "~")) or os.path.isabs(name)
