"""A project folder for the command line's tests, and ways to run the command in it."""

import json
import os
import sys
from dataclasses import dataclass

import pytest
from click.testing import CliRunner

from haltwise.cli.app import haltwise

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs a pseudo-terminal.")

SHOP = """
import sys
from pathlib import Path

import anyio
from pydantic import BaseModel

from haltwise import *
from haltwise.testing import ScriptedLLM, call


def note(line):
    with Path("effects").open("a") as file:
        print(line, file=file)


def verify(pin: str) -> bool:
    print("checking")
    return pin == "1"


@function_tool(requires_approval=True)
async def pay(amount: int) -> str:
    note(f"paid {amount}")
    if Path("hang").exists():
        print("paying now", flush=True)
        await anyio.sleep_forever()
    return "paid"


def crash() -> str:
    return {}["missing"]


def known(ok):
    return ok


def no_secrets(prompt):
    return Verdict.trip("No secrets.") if "secret" in prompt else Verdict.allow()


def reply(request):
    said = [each.text for each in request.messages if isinstance(each, UserMessage)]
    if said[-1] == "pay":
        return [call("verify", pin="1"), call("pay", amount=5), "All done."][request.turn - 1]
    special = {"crash": call("crash"), "loop": call("verify", pin="0")}
    special["down"] = LLMError("The server is down.", kind="server")
    return special.get(said[-1], f"Heard {' + '.join(said)}")


other = ScriptedLLM(lambda request: "From the other model.", price=Price(0, 0))
helper = Agent("helper", llm=other)
desk = Agent(
    "desk",
    llm=ScriptedLLM(reply, price=Price(1, 2)),
    input_guardrails=[no_secrets],
    handoffs=[helper],
    states=[State("new", tools=[verify, crash]), State("known", tools=[pay])],
    table=[Row("new", verify, "known", when=known)],
)
rules = {desk: [before(verify, pay, when=known)]}
wrong = [at_most(pay, 1)]
"""

FLOW = """
from pydantic import BaseModel

from haltwise import *


class Order(BaseModel):
    count: int


def double(order: Order) -> int:
    return order.count * 2


def total(ctx, extra: Order):
    return f"{ctx.outputs['double'] + extra.count} for {ctx.context}"


customer = "Ada"
flow = Graph(
    "flow",
    nodes={"double": double, "more": HumanInput("How many more?", Order), "total": total},
    table=[Row("double", OK, "more"), Row("more", OK, "total"), Row("total", OK, DONE)],
)
"""


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.write("shop.py", SHOP)
        self.write("flow.py", FLOW)

    def write(self, name, text):
        (self.folder / name).write_text(text, encoding="utf-8")

    def __call__(self, *args, input=None, env=None):
        result = CliRunner().invoke(haltwise, args, input, env, catch_exceptions=False)
        return Ran(result.exit_code, result.stdout, result.stderr)

    @property
    def effects(self):
        path = self.folder / "effects"
        return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name in ("HALTWISE_DB", "HALTWISE_TRACEBACK", "NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    return Project(tmp_path)


class OnTerminal:
    """The real command, on a pseudo-terminal that is its controlling one."""

    def __init__(self, *args, **env):
        import pty
        import subprocess

        self._master, slave = pty.openpty()
        take = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
        # A test runner in the background may have SIGINT ignored, which a child would inherit.
        hear = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"{take}; {hear}; import haltwise.__main__", *args],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            env={**os.environ, "TERM": "xterm", **env},
        )
        os.close(slave)
        self.screen, self._seen = "", 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._master)

    def _read(self):
        try:
            text = os.read(self._master, 65536).decode(errors="replace")
        except OSError:
            text = ""
        self.screen += text
        return text

    def reply(self, after, keys):
        while after not in self.screen[self._seen :]:
            assert self._read(), self.screen
        self._seen = self.screen.index(after, self._seen) + len(after)
        os.write(self._master, keys.encode())

    def wait(self):
        while self._read():
            pass
        return self._process.wait()
