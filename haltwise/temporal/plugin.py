"""What a Worker or Replayer needs to run definitions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, get_args

from temporalio import worker
from temporalio.plugin import SimplePlugin
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from haltwise.budgets.config import require_type
from haltwise.budgets.errors import HaltwiseError, UsageError
from haltwise.engine.checkpointer import Checkpointer
from haltwise.engine.options import Options, Override, require_store
from haltwise.states.agent import Agent
from haltwise.states.contents import own_nodes
from haltwise.states.definition import Definition
from haltwise.states.nodes import HumanInput
from haltwise.states.policy.catalog import Catalog
from haltwise.temporal.activity import Performer
from haltwise.temporal.registry import Limits, Registry, by_name
from haltwise.temporal.switchboard import Switchboard

_LIBRARIES = (
    *("haltwise", "genai_prices", "imagesize", "pypdf", "structlog", "transitions"),
    *("pydantic_core", "annotated_types"),  # Older SDKs pass only pydantic itself through.
)


class HaltwisePlugin(SimplePlugin):
    """The plugin for each `Worker` of a task queue, and for any `Replayer`, in `plugins=`.

    Args:
        targets: What workflows run, and what tools and nodes pass to `Runner`.
        handlers: The functions that those runs name in `error_handlers`.
        llm: Stands in for every model, as in `Runner.arun`.
        context_type: The type of the runs' `context`, unless that is made of JSON values.
        worker_context: From a run's `context` to the `ctx.context` of one activity. It can add what
            cannot travel, such as connections and secrets.
        store: Where activities keep accounts, and keys with `scope="store"`. It gets no threads.
    """

    def __init__(
        self,
        *targets: Definition,
        handlers: Sequence[Callable[..., Any]] = (),
        llm: Override | None = None,
        context_type: Any = Any,
        worker_context: Callable[[Any], Any] | None = None,
        limits: Limits | None = None,
        store: Checkpointer | None = None,
    ) -> None:
        if not targets or not all(isinstance(each, Definition) for each in targets):
            raise UsageError(
                "HaltwisePlugin takes agents, graphs or swarms, as separate arguments."
            )
        require_type("store", store, Checkpointer)
        if store or any(Catalog.of(each).needs_accounts for each in targets):
            require_store(store)
        options = Options.of(llm=llm)
        self._registry = Registry(
            by_name("targets", targets),
            by_name("handlers", handlers),
            options.override,
            context_type,
            worker_context,
            limits or Limits(),
            store,
        )
        self._reach = [part for target in targets for part in target.reach]
        for target in targets:
            options.preflight(target, priced=False)
        for agent in (each for each in self._reach if isinstance(each, Agent)):
            for stage in agent.plan.stages.values():
                model: Any = options.model(stage.llm)
                for candidate in model.candidates:
                    _ = candidate.price  # Loading prices is too slow for workflow code.
        super().__init__(
            "haltwise",
            activities=[Performer(self._registry).perform],
            interceptors=[_Interceptor(self._registry)],
            workflow_failure_exception_types=[HaltwiseError],
        )

    def configure_worker(self, config: worker.WorkerConfig) -> worker.WorkerConfig:
        # The SDK holds a heartbeat until 80% of its timeout, and a cancellation waits for one.
        often = timedelta(seconds=self._registry.limits.heartbeat / 5)
        config["max_heartbeat_throttle_interval"] = min(
            often, config.get("max_heartbeat_throttle_interval", often)
        )
        self._pass_through(config)
        return super().configure_worker(config)

    def configure_replayer(self, config: worker.ReplayerConfig) -> worker.ReplayerConfig:
        self._pass_through(config)
        return super().configure_replayer(config)

    def _pass_through(self, config: Any) -> None:
        """Let workflows share the definitions and their types. Their own modules stay sandboxed."""
        runner, registry = config.get("workflow_runner"), self._registry
        if not isinstance(runner, SandboxedWorkflowRunner):
            return
        shared = set(map(id, (*registry.targets.values(), *registry.handlers.values())))
        modules = {
            name
            for name, module in list(sys.modules.items())
            if not shared.isdisjoint(map(id, getattr(module, "__dict__", {}).values()))
        }
        kinds = [registry.context_type, *(kind for part in self._reach for kind in _types(part))]
        for kind in kinds:
            kinds += get_args(kind)
            modules.add(kind.__module__ if isinstance(kind, type) else "typing")
        own = ["__main__.", *(f"{each.__module__}." for each in config.get("workflows", ()))]
        names = [name for name in modules if not any(m.startswith(f"{name}.") for m in own)]
        restrictions = runner.restrictions.with_passthrough_modules(*_LIBRARIES, *names)
        config["workflow_runner"] = replace(runner, restrictions=restrictions)


def _types(definition: Definition) -> Iterator[Any]:
    """The declared types of the values that come back to the workflow."""
    yield definition.input_type
    if isinstance(definition, Agent):
        yield from (stage.output_type for stage in definition.plan.stages.values())
        yield from (tool.returns for tool in definition.plan.tools.values())
    for _, node in own_nodes(definition):
        yield node.target.output_type if isinstance(node.target, HumanInput) else node.returns


class _Interceptor(worker.Interceptor):
    """The interceptor that gives each workflow its switchboard."""

    def __init__(self, registry: Registry) -> None:
        class Inbound(worker.WorkflowInboundInterceptor):
            """The interceptor of one workflow."""

            def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
                Switchboard(registry)
                super().init(outbound)

        self._inbound = Inbound

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return self._inbound
