"""How a run that the user's code starts finds the run around it.

While a tool or node runs, the context variable `user_code` holds its `Parent`. Tasks inherit the
variable, and so do the threads and pool jobs that the code starts. That is enough to keep a nested
run inside the limits. It is not enough to trust it with the parent's data: a queue's worker that
began inside one user's tool goes on to serve other users.
"""

from __future__ import annotations

import inspect
import os
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any

from haltwise.engine.copies import MAX_LAZY_ITEMS, UNCHANGING, copied
from haltwise.engine.event_loops import current_task
from haltwise.engine.interrupts import Paused
from haltwise.providers.llm import user_code
from haltwise.states.context import RunContext


class Parent:
    """One call of the user's code, as the runs that it starts see it.

    Attributes:
        effect: The `RunCode` that is being performed.
        driver: The anyio driver that performs it, if one does.
        thread: The thread of the event loop that serves the run around it, if one does.
    """

    _own_thread: int | None = None

    def __init__(self, effect: Any, driver: Any = None, thread: int | None = None) -> None:
        self.effect = effect
        self.driver = driver
        self.thread = thread
        self.process = _process
        self._own_task: object = None
        if driver is None:  # One does so as it starts.
            follow_threads()

    @property
    def name(self) -> str:
        return str(self.effect.name)

    def __getstate__(self) -> dict[str, Any]:
        """A job in a process pool needs only enough to be refused a run."""
        return vars(Parent(SimpleNamespace(name=self.name))) | {"process": self.process}

    def context(self) -> RunContext[Any]:
        ctx: RunContext[Any] = self.effect.frame.context(self)
        return ctx

    def call(self, code: Callable[[], Any]) -> Any:
        """Call sync code in this thread. Gives an awaitable, or else a copy of the result."""
        token, self._own_thread, effect = user_code.set(self), threading.get_ident(), self.effect
        try:
            value = code()
            if type(value) in UNCHANGING or not effect.keeps_value or inspect.isawaitable(value):
                return value
            return copied(value, "read", for_model=effect.for_model)
        except BaseExceptionGroup as group:
            _raise_any_pause(group)
            raise
        finally:
            self._own_thread = None
            user_code.reset(token)

    async def wait(self, code: Callable[[], Awaitable[Any]], task: object = None) -> Any:
        """Call async code, and await it in this task, which a caller that knows it may name."""
        token = user_code.set(self)
        self._own_task = task or current_task()
        try:
            work = code()
            del code  # With its copy of the arguments, which a long wait would keep.
            return await work
        except BaseExceptionGroup as group:
            _raise_any_pause(group)
            raise
        finally:
            self._own_task = None
            user_code.reset(token)

    async def finish(self, value: Any, task: object = None) -> Any:
        """The result of a sync call that has given what `is_unfinished`."""
        if inspect.isawaitable(value):
            value = await self.wait(lambda: value, task)
        return await self.read(value)

    async def read(self, value: Any) -> Any:
        """An async iterator becomes a list, as reading it runs more of the code."""
        if self.effect.keeps_value and isinstance(value, AsyncIterator):
            return await self.wait(partial(_items, value))
        return value

    def is_here(self) -> bool:
        """Whether this is the code's own task or thread, and not one that only inherited it."""
        if self._own_thread is not None:
            return self._own_thread == threading.get_ident()
        return self._own_task is not None and self._own_task is current_task()

    @property
    def in_other_process(self) -> bool:
        return self.process != _process

    def forward(self, launch: Any) -> Awaitable[Any] | None:
        """For a parent whose runs are performed elsewhere, such as in a workflow: the result."""
        return None


def is_unfinished(value: Any) -> bool:
    return inspect.isawaitable(value) or isinstance(value, AsyncIterator)


async def _items(items: AsyncIterator[Any]) -> Any:
    found = []
    async for item in items:
        found.append(item)
        if len(found) > MAX_LAZY_ITEMS:
            return iter(found)  # Reading it refuses it, as it does any iterator that long.
    return found


def _raise_any_pause(group: BaseExceptionGroup[BaseException]) -> None:
    """A task group wraps the pause of one of its tasks, and drivers catch only a plain one."""
    if group.subgroup(Paused):
        raise Paused from group


_process = os.getpid()


def _forked() -> None:
    global _process
    _process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)


def follow_threads() -> None:
    """Carry the parent into the threads and pool jobs that the user's code starts.

    Python has no hook for this, so its methods are wrapped, as tracing libraries wrap them.
    Outside a tool or node they do just what they did.
    """
    _follow_starts()
    if "multiprocessing" in sys.modules:
        _follow_processes()


@cache
def _follow_processes() -> None:
    """These take long to import, so only programs that use processes do."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing.pool import Pool

    _follow_jobs(Pool, "apply_async map map_async starmap starmap_async imap imap_unordered")
    _follow_jobs(ProcessPoolExecutor, "submit")


@cache
def _follow_starts() -> None:
    start = threading.Thread.start

    @wraps(start)
    def start_under_parent(thread: Any) -> None:
        if (parent := user_code.get()) is not None:
            thread.run = _under(parent, thread.run)
        start(thread)

    threading.Thread.start = start_under_parent  # type: ignore[method-assign,assignment]
    _follow_jobs(ThreadPoolExecutor, "submit")


def _follow_jobs(pool: type, methods: str) -> None:
    for name in methods.split():
        setattr(pool, name, _submitting(getattr(pool, name)))


def _submitting(submit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(submit)
    def under_parent(pool: Any, /, *args: Any, **named: Any) -> Any:
        parent = user_code.get()
        if parent is None:
            return submit(pool, *args, **named)
        job, *rest = args or (named.pop("func"),)
        # The pool's own threads serve other callers later, so only the job gets the parent.
        return _under(None, submit)(pool, _under(parent, job), *rest, **named)

    return under_parent


def _under(parent: Parent | None, fn: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_call_under, parent, fn)


def _call_under(parent: Parent | None, fn: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    token = user_code.set(parent)
    try:
        return fn(*args, **named)
    finally:
        user_code.reset(token)
