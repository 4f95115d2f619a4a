"""Downloads from the Hugging Face hub, checked against the hub's own digests."""

from __future__ import annotations

import hashlib
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import tqdm

from haltwise.budgets.errors import UsageError
from haltwise.providers.errors import ErrorKind, LLMError
from haltwise.providers.local import convert
from haltwise.providers.local.cache import sha256
from haltwise.providers.local.spec import Report, WeightsSource

_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_SIGN_IN = "If it is private or gated, accept its terms on the hub and set HF_TOKEN."
_REFUSALS: dict[int, tuple[ErrorKind, str]] = {
    401: ("auth", f"Check its name. {_SIGN_IN}"),
    403: ("auth", f"Check that your network allows it. {_SIGN_IN}"),
    404: ("not_found", f"Check its name and revision. {_SIGN_IN}"),
}
_UNREACHABLE: tuple[ErrorKind, str] = (
    "connection",
    "Check the network and the free disk space, and try again. Behind a proxy, set HTTPS_PROXY; "
    "for a mirror, set HF_ENDPOINT; and see that HF_HUB_OFFLINE is not set.",
)


def fetch(source: WeightsSource, folder: Path, report: Report) -> None:
    """Leave the model in `folder` as GGUF: the repository's own, or converted."""
    report(f"Looking up {source.name}", 0, 0)
    with _explained(source):
        tree = HfApi().list_repo_tree(source.name, revision=source.revision, recursive=True)
        files = {file.path: file for file in tree if isinstance(file, RepoFile)}
    scratch = folder / "download"
    if chosen := choose_gguf(source, list(files)):
        for path in _download(source, [files[name] for name in chosen], scratch, report):
            path.rename(folder / path.name)
    else:
        weights = [file for name, file in files.items() if convert.is_weights(name)]
        if not weights:
            raise UsageError(f"{source.name} has no GGUF or safetensors model. {convert.USE_GGUF}")
        settings = [files[name] for name in convert.SETTINGS if name in files]
        _download(source, settings, scratch, lambda *_: None)
        convert.read_settings(scratch, source.name)  # Refuses before the large download.
        _download(source, weights, scratch, report)
        convert.convert(scratch, folder / "model.gguf", source.name, report)
    shutil.rmtree(scratch)


def choose_gguf(source: WeightsSource, names: Sequence[str]) -> list[str]:
    """The one model that `source.file` picks, in all its parts. Empty if there is no GGUF."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        # A projector is a vision model's accessory, and cannot be served alone.
        if name.endswith(".gguf") and "mmproj" not in name.lower():
            models.setdefault(_PART.sub("", name), []).append(name)
    if not models:
        if source.file:
            raise UsageError(f"{source.name} has no GGUF files. Leave out {source.file!r}.")
        return []
    pick = _PART.sub("", source.file or "").lower()
    # From strict to loose, so that "Q6_K" is not torn between Q6_K and Q6_K_L.
    for pattern in (pick, f"*[-._/]{pick}.gguf", f"*{pick}*"):
        if matches := [name for name in models if fnmatchcase(name.lower(), pattern)]:
            break
    if len(matches) == 1:
        return models[matches[0]]
    found = f"{len(matches)} GGUF models" if matches else "no GGUF model"
    like = f" like {source.file!r}" if source.file else ""
    raise UsageError(
        f"{source.name} has {found}{like}. Pick one with file=..., or as "
        f"'{source.name}:<part of its name>': {', '.join(map(repr, matches or models))}."
    )


def _download(
    source: WeightsSource, files: list[RepoFile], folder: Path, report: Report
) -> list[Path]:
    label, total, done = f"Downloading {source.name}", sum(file.size for file in files), 0

    class Bar(tqdm):
        """A progress bar that calls `report`, and draws nothing."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**{**options, "disable": False})  # type: ignore[no-untyped-call]

        def display(self, *_: object, **__: object) -> None:
            report(label, done + int(self.n), total)

        def update_transfer(self, _: int) -> None:
            """Having this keeps Xet transfers to one bar."""

    paths = []
    for file in files:
        # The first try may copy from the hub client's own cache, which can be damaged too.
        for afresh in (False, True):
            with _explained(source):
                path = hf_hub_download(
                    source.name,
                    file.path,
                    revision=source.revision,
                    local_dir=folder,
                    force_download=afresh,
                    tqdm_class=Bar,
                )
            if _intact(Path(path), file):
                break
        else:
            raise _failure(source, f"{file.path!r} does not match its checksum", None)
        paths.append(Path(path))
        done += file.size
    report(label, total, total)
    return paths


def _intact(path: Path, file: RepoFile) -> bool:
    if file.lfs:
        return sha256(path) == file.lfs.sha256
    blob = b"blob %d\0" % file.size + path.read_bytes()
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest() == file.blob_id


@contextmanager
def _explained(source: WeightsSource) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub client, its HTTP library and Xet share no base class.
        response = getattr(error, "response", None)
        status = response.status_code if isinstance(response, httpx2.Response) else None
        # An HTTP error's text can hold a signed address.
        cause = f"the hub answered {status}" if status else f"{type(error).__name__}: {error}"
        raise _failure(source, cause, status) from error


def _failure(source: WeightsSource, cause: str, status: int | None) -> LLMError:
    kind, advice = _REFUSALS.get(status or 0, _UNREACHABLE)
    return LLMError(
        f"Could not download {source.name} ({cause.rstrip('.')}). {advice} "
        "Or use a file that you have: LocalLLM('path/to/model.gguf').",
        kind=kind,
    )
