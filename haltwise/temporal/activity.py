"""The activity that performs one effect, from its worker's own replica of the run."""

from __future__ import annotations

import asyncio
import json
import threading
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from temporalio import activity
from temporalio.client import WorkflowQueryFailedError
from temporalio.common import RawValue
from temporalio.service import RPCError

from haltwise.budgets.errors import HaltwiseError, UsageError, describe
from haltwise.engine.driver.accounts import cut_off
from haltwise.engine.driver.launch import Launch
from haltwise.engine.driver.perform import perform
from haltwise.engine.effects import CallModel, Cut, Outcome, Raised, Returned, RunTool
from haltwise.engine.interrupts import Paused
from haltwise.engine.journal.codec import Json, Unstorable, dump_value
from haltwise.engine.parent import Parent
from haltwise.engine.result import RunResult
from haltwise.providers.llm import remembers_tiers, user_code
from haltwise.states.context import RunContext
from haltwise.states.errors import CheckpointError, RunCancelled
from haltwise.temporal.registry import Registry
from haltwise.temporal.replica import Replica, record_of, signature
from haltwise.temporal.wire import EFFECT, NEST, TAPE, pack, unpack

_KEPT = 256
"""Replicas on a worker. One that was dropped is read again from the start of its tape."""


class Follower:
    """A worker's reader of a workflow's tape, which keeps a replica up to date."""

    replica: Replica

    def __init__(self, registry: Registry, workflow_id: str, execution: str, run_id: str) -> None:
        self._workflow = activity.client().get_workflow_handle(workflow_id, run_id=execution)
        self.registry, self._id, self._lock = registry, run_id, asyncio.Lock()
        self._position, self._rest = 0, ""
        self._problem: Exception | None = None

    async def catch_up(self) -> None:
        """Raises `CheckpointError` if the tape does not fit this worker's definitions."""
        async with self._lock:
            more = True
            while more and not self._problem:
                page = await self._read()
                *lines, self._rest = (self._rest + page["text"]).split("\n")
                self._position, more = page["next"], page["more"]
                try:
                    for entry in map(json.loads, lines):
                        if "t" in entry:
                            self.replica.apply(entry)
                        else:
                            self.replica = Replica(self.registry, entry)
                except Exception as error:
                    self._problem = error
        if self._problem:
            raise out_of_step(describe(self._problem))

    async def _read(self) -> Any:
        while True:
            try:
                where = pack([self._id, self._position])
                return unpack(await self._workflow.query(TAPE, where, result_type=RawValue))
            except (RPCError, WorkflowQueryFailedError):
                # The workflow's worker may be gone. If the workflow is, this activity is cancelled.
                activity.logger.debug("The run's tape could not be read", exc_info=True)
                await asyncio.sleep(1)

    async def send(self, entry: Json) -> None:
        raw = pack([self._id, entry])
        if problem := oversize(raw, self.registry):
            raise UsageError(f"The input of a nested run {problem}")
        await self._workflow.signal(NEST, raw)


class Attempt(Parent):
    """One effect under way. It sends the runs that code starts to the workflow."""

    def __init__(self, follower: Follower, ticket: Json) -> None:
        self._follower, self._ticket, self._number = follower, ticket, ticket["effect"]
        self._replica, self._registry = follower.replica, follower.registry
        effect = self._replica.open.get(self._number)
        if effect is None or signature(effect) != ticket["is"]:
            raise out_of_step(f"it has {effect and signature(effect)} for {ticket['is']}")
        if isinstance(effect, CallModel):
            # With the workflow's cap. Every replica learns of a lower one from the tape.
            effect = effect.copy_to_send(ticket["cap"])
        super().__init__(effect, thread=threading.get_ident())
        self._loop = asyncio.get_running_loop()
        self._context: Any = None
        self._asked: list[str] = []
        self._unanswered = self._children = 0
        self._ended = False
        self._errors: dict[int, int] = {}

    async def perform(self) -> RawValue:
        effect = self.effect
        try:
            outcome = Cut.SKIPPED if effect.unwanted else await self._outcome()
        finally:
            self._ended = True
        notes: Json = {"asked": self._asked, "unanswered": self._unanswered} if self._asked else {}
        if (
            isinstance(effect, CallModel)
            and effect.request.max_output_tokens != self._ticket["cap"]
        ):
            notes["cap"] = effect.request.max_output_tokens  # An account has lowered it.
        if isinstance(outcome, Raised) and id(outcome.error) in self._errors:
            return pack({"rises": self._errors[id(outcome.error)], **notes})
        try:
            guarded = isinstance(effect, RunTool) and effect.tool.guardrails.output
            if guarded and isinstance(outcome, Returned):  # Guardrails must see it unchanged.
                dump_value(outcome.value, effect.returns, True)
            raw = pack({**record_of(effect, outcome), **notes})
            problem = oversize(raw, self._registry)
        except Unstorable as error:
            problem = f"cannot be stored: {error}."
        if problem:
            failure = CheckpointError(f"The result of {self.name} {problem}")
            return pack(record_of(effect, Raised(failure)))
        return raw

    async def _outcome(self) -> Outcome:
        effect, limit = self.effect, asyncio.timeout(self.effect.timeout)
        if isinstance(effect, CallModel):
            remembers_tiers.set(False)  # A replay of the workflow must reserve as it first did.
        async with limit:
            outcome = await perform(effect, self)
        if isinstance(outcome, Raised) and limit.expired():
            return cut_off(effect, Cut.TIMED_OUT)
        if isinstance(outcome, Raised) and activity.is_cancelled():
            if cut_off(effect, Cut.INTERRUPTED) is Cut.SKIPPED:
                return Cut.SKIPPED
            raise asyncio.CancelledError
        return outcome

    def context(self) -> RunContext[Any]:
        # A copy, which the user's code may change: the replica must stay as the others are.
        ctx, prepare = super().context(), self._registry.worker_context
        given = deepcopy(ctx.context)
        self._context = prepare(given) if prepare else given
        return replace(ctx, context=self._context, _ask=self._ask)

    def _ask(self, question: str) -> Any:
        self._asked.append(question)
        try:
            return self._replica.ask(self._number, question)
        except Paused:
            self._unanswered += 1
            raise

    async def forward(self, launch: Launch) -> RunResult[Any]:
        """What `Runner` calls, from the worker's loop or from a sync function's own."""
        self._require_open()
        options = launch.options
        own = (launch.checkpointer, launch.on_event, options.override, launch.answers)
        if any(each is not None for each in own):
            raise UsageError(
                f"A run inside {self.name} is performed by the workflow. It takes no checkpointer, "
                "on_event or llm, and is not resumed by itself."
            )
        if options.context is not None and options.context is self._context:
            options = replace(options, context=None, private=False)
        call = self._registry.dump_call(launch.target, launch.prompt, options)
        nested = asyncio.run_coroutine_threadsafe(self._nest(call, options.private), self._loop)
        result = await asyncio.wrap_future(nested)
        if result.status == "paused":
            raise Paused
        if result.status == "cancelled" and self.effect.frame.stopping:
            raise RunCancelled(f"The run around {self.name} is stopping.")
        return result

    async def _nest(self, call: Json, private: bool) -> RunResult[Any]:
        user_code.set(None)
        self._children = child = self._children + 1
        entry, delay = {"effect": self._number, "child": child}, 0.02
        try:
            self._require_open()  # It may have ended while this waited for the loop.
            await self._follower.send({"t": "nest", "call": call, "private": private, **entry})
            # Not an update: only ten may be in flight, so nested runs could block each other.
            while not (result := self._result_of(child)):
                await asyncio.sleep(delay)
                self._require_open()  # Afterwards the workflow may be gone, and never answer.
                await self._follower.catch_up()
                delay = min(delay * 1.3, 1)
        except asyncio.CancelledError:
            await self._follower.send({"t": "drop", **entry})
            raise
        if result.error:
            self._errors[id(result.error)] = child
        return result

    def _require_open(self) -> None:
        if self._ended or self._number not in self._replica.open:
            raise UsageError(
                f"{self.name} has returned or timed out, so it can have no more runs. If this run "
                "is separate work, as in a queue's worker, give it parent=None."
            )

    def _result_of(self, child: int) -> RunResult[Any] | None:
        self._require_open()
        run = self._replica.children.get(self._number, {}).get(child)
        if isinstance(run, HaltwiseError):
            raise run
        if run is None or run.running:
            return None
        # The code unwinds for a pause only when none of the runs that it started can go on.
        busy = run.interrupts and any(each.running for each in self._replica.runs_of(self._number))
        return None if busy else run.result


class Performer:
    """A worker's one activity, with a follower for each run that it has lately served."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._follower = lru_cache(_KEPT)(partial(Follower, registry))

    @activity.defn(name=EFFECT)
    async def perform(self, raw: RawValue) -> RawValue:
        ticket, info = unpack(raw), activity.info()
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            try:
                follower = self._follower(info.workflow_id, info.workflow_run_id, ticket["run"])
                await follower.catch_up()
                attempt = Attempt(follower, ticket)
            except asyncio.CancelledError:  # Nothing has begun, so nothing is unknown or owed.
                return pack({"cut": Cut.SKIPPED.value})
            except CheckpointError as error:
                return pack({"refused": str(error)})
            return await attempt.perform()
        finally:
            heartbeats.cancel()

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self._registry.limits.heartbeat / 5)
            activity.heartbeat()


def out_of_step(problem: str) -> CheckpointError:
    return CheckpointError(
        f"A worker cannot follow the workflow's run ({problem}). Give every worker of the task "
        "queue the same definitions, and keep `when`, selectors and node inputs deterministic."
    )


def oversize(raw: RawValue, registry: Registry) -> str | None:
    size, most = len(raw.payload.data), registry.limits.payload_bytes
    if size <= most:
        return None
    return f"takes {size:,} bytes, and a payload holds {most:,}. Pass a reference to it instead."
