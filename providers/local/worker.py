"""The child process: it gets the model, serves it, and ends when its standard input closes.

Its one line of input is the `ServerSpec` and the key. Its output is described at `spec.MARK`.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from haltwise.budgets.errors import UsageError
from haltwise.providers.errors import LLMError
from haltwise.providers.local.spec import DEFAULT_MODEL, MARK, ServerSpec, WeightsSource

_LOG_ERRORS_ONLY = 1
_PROMPT_CACHE_MIB = 512


def main() -> None:
    order = json.loads(sys.stdin.readline())
    key = order.pop("key")
    spec = ServerSpec(source=WeightsSource(**order.pop("source")), **order)
    # The pipe closes however the parent ends, so not even SIGKILL leaves a server behind.
    watch = threading.Thread(target=_exit_with_parent)
    watch.start()
    try:
        server = _serve(spec, key)
        _send(ready=server.listening_address)
    except UsageError as error:
        _send(error=str(error))
    except LLMError as error:
        _send(error=str(error), kind=error.kind)
    except Exception as error:
        _send(crash=f"{type(error).__name__}: {error}")
    watch.join()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _send(**message: object) -> None:
    # The first newline ends any log line that a library has left open.
    os.write(sys.stdout.fileno(), f"\n{MARK}{json.dumps(message)}\n".encode())


def _serve(spec: ServerSpec, key: str) -> Any:
    # Threads that spin for one another all but stop once anything else wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    try:
        import xllamacpp  # type: ignore[import-untyped]

        path = _model_file(spec)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"LocalLLM needs haltwise's 'local' extra ({error}). Install haltwise again with "
            '[local] after its name; in a checkout, that is: pip install ".[local]"'
        ) from error
    except ImportError as error:
        raise UsageError(
            f"A package of haltwise's 'local' extra does not load ({error}). Install the extra "
            "again. On Linux, llama.cpp also needs the system's libgomp (on Debian, libgomp1)."
        ) from error
    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.model_alias = {Path(spec.source.name).name}
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [key]
    params.ui = params.endpoint_slots = False
    params.verbosity = _LOG_ERRORS_ONLY
    params.n_ctx = spec.context_size
    params.cache_ram_mib = _PROMPT_CACHE_MIB
    if spec.threads:
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = spec.threads
    if spec.source.name == DEFAULT_MODEL:
        params.sampling.temp = 0  # A model this small calls tools best without sampling.
    return xllamacpp.Server(params)


def _model_file(spec: ServerSpec) -> Path:
    source = spec.source
    path = Path(source.name)
    if source.on_disk and not path.is_dir():
        return _checked_gguf(path)

    from huggingface_hub import constants

    from haltwise.providers.local import cache, convert, hub

    def report(label: str, done: int, total: int) -> None:
        if not constants.HF_HUB_DISABLE_PROGRESS_BARS:
            _send(progress=[label, done, total])

    root = Path(spec.cache_dir or Path(constants.HF_HOME, "haltwise"))
    key = f"{source.name}:{source.file or ''}@{source.revision or ''}"
    stamp = convert.VERSION
    if source.on_disk:
        files = [
            f for f in path.iterdir() if f.name in convert.SETTINGS or convert.is_weights(f.name)
        ]
        stamp += repr(sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files))

    def build(folder: Path) -> None:
        if source.on_disk:
            convert.convert(path, folder / "model.gguf", source.name, report)
        else:
            hub.fetch(source, folder, report)

    try:
        return cache.cached(root, key, stamp, build, report)
    except OSError as error:
        raise LLMError(
            f"Could not keep {source.name} in {root} ({error}). "
            "Free some space, or choose another folder with cache_dir or HF_HOME."
        ) from error


def _checked_gguf(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise UsageError(f"Cannot read the model {path}: {error.strerror}.") from error
    if magic != b"GGUF":
        raise UsageError(f"{path} is not a GGUF file. For a safetensors model, give its folder.")
    return path


if __name__ == "__main__":
    main()
