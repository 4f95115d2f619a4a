"""Starts, shares and stops workers. Nothing here belongs to an event loop."""

from __future__ import annotations

import atexit
import json
import os
import secrets
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import anyio

from haltwise.budgets.errors import HaltwiseError, UsageError
from haltwise.providers.errors import LLMError
from haltwise.providers.local.spec import MARK, ServerSpec

_POLL_SECONDS = 0.05
_LOG_LINES = 6


@dataclass(frozen=True, slots=True)
class LocalServer:
    """A running server. OpenAI's clients take `base_url`, and Anthropic's take `root`."""

    root: str
    api_key: str = field(repr=False)

    @property
    def base_url(self) -> str:
        return f"{self.root}/v1"


class _Progress:
    """One line that is redrawn on a terminal, and elsewhere a line for each quarter."""

    def __init__(self) -> None:
        self._shown: tuple[str, int] | None = None
        self._open = False

    def show(self, label: str, done: int, total: int) -> None:
        with suppress(OSError, ValueError, AttributeError):  # Closed, or there is no stderr.
            redraw = sys.stderr.isatty()
            percent = 100 * done // total if total else 100
            step = label, percent if redraw else percent // 25
            if step == self._shown:
                return
            self._shown, self._open = step, redraw and percent < 100
            text = f"{label}: {percent:3}% of {total / 1e6:,.0f} MB" if total else label
            sys.stderr.write(text + ("\r" if self._open else "\n"))
            sys.stderr.flush()

    def close(self) -> None:
        if self._open:
            self._open = False
            with suppress(OSError, ValueError):
                sys.stderr.write("\n")


class _ServerProcess:
    """One child process, and the thread that starts it and reads it until it ends."""

    def __init__(self, spec: ServerSpec) -> None:
        self.spec = spec
        self.server: LocalServer | None = None
        self.failure: dict[str, Any] | None = None
        """Set once, when the worker is of no more use. Each waiter raises an error of its own."""
        self._waiters = 0
        self.child: subprocess.Popen[bytes] | None = None
        self.thread = threading.Thread(target=self._run, name="haltwise-local", daemon=True)
        self._key = secrets.token_hex(32)
        self._log: deque[str] = deque(maxlen=_LOG_LINES)

    def enter(self) -> None:
        self._waiters += 1

    def leave(self) -> None:
        """The last waiter to leave stops a load."""
        self._waiters -= 1
        if not self._waiters and not self.server:
            self.stop()

    def stop(self) -> None:
        self._fail({"error": f"{self.spec.source.name} was stopped.", "kind": "unknown"})

    def _fail(self, failure: dict[str, Any]) -> None:
        self.failure = self.failure or failure
        if self.child:
            self.child.kill()  # Safe at any moment: the cache is written atomically.

    def _run(self) -> None:
        progress = _Progress()
        try:
            with subprocess.Popen(
                [sys.executable, "-P", "-m", "haltwise.providers.local.worker"],
                bufsize=0,  # A buffer has a lock, which a fork would copy while it is held.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                start_new_session=True,  # Ctrl-C is for the caller, who may go on after it.
            ) as self.child:
                # Either `stop` saw the child, or this sees its failure.
                if not self.failure:
                    self._talk(self.child, progress)
            cause = f"exit status {self.child.returncode}"
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        self._crashed(cause)
        progress.close()

    def _talk(self, child: subprocess.Popen[bytes], progress: _Progress) -> None:
        assert child.stdin and child.stdout
        # The key goes by pipe, because others can read a command line or an environment.
        child.stdin.write(json.dumps({**asdict(self.spec), "key": self._key}).encode() + b"\n")
        for raw in child.stdout:
            line = raw.decode(errors="replace").strip().replace(self._key, "***")
            if not line.startswith(MARK):
                if line:
                    self._log.append("".join(filter(str.isprintable, line[:300])))
            elif not self.server:  # From then on, logs can quote what a request holds.
                match json.loads(line.removeprefix(MARK)):
                    case {"progress": step}:
                        progress.show(*step)
                    case {"ready": address}:
                        self.server = LocalServer(address, self._key)
                    case {"crash": cause}:
                        self._crashed(cause)
                    case failure:
                        self._fail(failure)

    def _crashed(self, cause: str) -> None:
        message = (
            f"llama.cpp could not load {self.spec.source.name} ({cause}). Check that it is a "
            "complete chat model and fits in memory; a smaller context_size needs less."
        )
        self._fail({"error": "\n  ".join((message, *self._log)), "kind": "unknown"})


_lock = threading.RLock()
_workers: dict[ServerSpec, _ServerProcess] = {}


async def start(spec: ServerSpec) -> LocalServer:
    """The server for `spec`, started if none is running."""
    with _lock:
        worker = _workers.get(spec)
        if worker is None or worker.failure:
            worker = _workers[spec] = _ServerProcess(spec)
            worker.thread.start()
        worker.enter()
    try:
        # Polling holds no thread, so any number of tasks on any loops can wait and be cancelled.
        while not worker.failure:
            if worker.server:
                return worker.server
            await anyio.sleep(_POLL_SECONDS)
        raise _error(worker.failure)
    finally:
        with _lock:
            worker.leave()


def stop(spec: ServerSpec) -> None:
    """Stop the server for `spec`, if there is one, and wait until its process has gone."""
    with _lock:
        worker = _workers.pop(spec, None)
    if worker:
        worker.stop()
        worker.thread.join()


def _error(failure: dict[str, Any]) -> HaltwiseError:
    if "kind" in failure:
        return LLMError(failure["error"], kind=failure["kind"], billed=False)
    return UsageError(failure["error"])


@atexit.register
def _stop_all() -> None:
    for spec in list(_workers):
        stop(spec)


def _disown() -> None:
    """After a fork: the parent's workers are not ours to stop, or to keep alive by their pipes."""
    global _lock
    _lock = threading.RLock()
    for worker in _workers.values():
        if worker.child and worker.child.stdin:
            worker.child.stdin.close()
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
