"""The package's names are loaded when they are first used."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import haltwise


def loaded_by(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules))\n{code}"
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return ran.stdout.splitlines()[-1].split()


def test_the_names_are_those_that_a_type_checker_sees():
    tree = ast.parse(Path(haltwise.__file__).read_text("utf-8"))
    imports = [each for each in ast.walk(tree) if isinstance(each, ast.ImportFrom)]
    seen = {name.asname: each.module for each in imports for name in each.names if name.asname}
    assert seen == haltwise._HOMES
    starred = {}
    exec("from haltwise import *", starred)
    assert sorted(seen) == haltwise.__all__ == sorted(starred.keys() - {"__builtins__"})
    assert {"Agent", "check"} <= set(seen) <= set(dir(haltwise))


def test_an_unknown_name_is_the_usual_error():
    assert not hasattr(haltwise, "Agnet")
    with pytest.raises(ImportError, match="cannot import name 'Agnet'"):
        from haltwise import Agnet  # noqa: F401


def test_the_commands_help_loads_nothing_of_the_library():
    loaded = loaded_by("sys.argv[1:] = ['--help']; import haltwise.__main__")
    assert "haltwise.cli.app" in loaded
    assert not [name for name in loaded if name.startswith(("pydantic", "haltwise.budgets"))]


def test_an_agent_and_the_runner_load_no_checker_diagram_store_or_adapter():
    loaded = loaded_by("from haltwise import Agent, Runner")
    unused = ("states.check", "states.diagram", "engine.stores", "providers.wire")
    unused += ("engine.listing", "engine.deploy.placing")
    assert "haltwise.engine.runner" in loaded
    assert not [name for name in loaded if name.removeprefix("haltwise.").startswith(unused)]


@pytest.mark.parametrize(
    ("command", "needed", "unused"),
    [
        ("check", "cli.checking", ("engine.core", "engine.journal", "engine.stores")),
        ("threads", "cli.threads", ("engine.run", "engine.deploy", "spec", "states.check")),
    ],
)
def test_a_command_loads_only_its_part_of_the_library(command, needed, unused):
    loaded = loaded_by(f"sys.argv[1:] = [{command!r}, '--help']; import haltwise.__main__")
    assert f"haltwise.{needed}" in loaded
    assert not [name for name in loaded if name.removeprefix("haltwise.").startswith(unused)]
