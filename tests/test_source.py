"""Rules for the source itself. Those on layers are import-linter's, in pyproject.toml."""

import ast
import re
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ("engine", "states", "providers", "budgets")
NOUN_PHRASE = re.compile(r"(A|An|The|One|What|How|Where|Why|When) ")


@pytest.fixture(scope="module")
def modules():
    """Each module's syntax tree, by the name under which it is imported."""
    found = {}
    for folder in ("haltwise", *LAYERS):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            name = ".".join(parts if folder == "haltwise" else ("haltwise", *parts))
            found[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return found


def imported_by(tree, known):
    """Wherever they stand: at the top, under `TYPE_CHECKING` or inside a function."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in known else node.module for name in names)


def circles(modules):
    """The largest groups of modules in which each leads to every other."""
    direct = {name: {*imported_by(tree, modules)} & {*modules} for name, tree in modules.items()}
    reached = {}
    for name in modules:
        seen, new = set(), direct[name]
        while new:
            seen |= new
            new = {each for module in new for each in direct[module]} - seen
        reached[name] = seen
    groups = {frozenset(to for to in reached[name] if name in reached[to]) for name in modules}
    return sorted(sorted(group) for group in groups if group)


def test_imports_for_types_and_inside_functions_close_a_circle():
    sources = {
        "p.a": "from p import b",
        "p.b": "if TYPE_CHECKING:\n    from p.c import C",
        "p.c": "def late():\n    import p.a",
        "p.d": "import os, p.a",
    }
    modules = {name: ast.parse(text) for name, text in sources.items()}
    assert circles(modules) == [["p.a", "p.b", "p.c"]]


def test_no_import_circle_has_more_than_four_files(modules):
    assert "haltwise.engine.core.step" in modules
    assert [each for each in circles(modules) if len(each) > 4] == []


def test_each_class_opens_by_saying_what_it_is(modules):
    docstrings = {
        f"{name}.{node.name}": ast.get_docstring(node) or ""
        for name, tree in modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    }
    unclear = [name for name, text in docstrings.items() if not NOUN_PHRASE.match(text)]
    assert unclear == ["haltwise.evals.evaluators._Judgement"]  # A judge would be sent it.


# Objects that are not ours, by the module that sets their attributes.
LIBRARY_OBJECTS = {
    "haltwise": {"value"},
    "haltwise.ag_ui.responder": {"finished"},
    "haltwise.ag_ui.transcript": {"reply"},
    "haltwise.engine.balances.tables": {"weakref"},
    "haltwise.engine.driver.storage": {"scope"},
    "haltwise.engine.driver.tasks": {"scope"},
    "haltwise.engine.parent": {"thread", "threading"},
    "haltwise.engine.stores.sql": {"weakref"},
    "haltwise.evals.evaluators": {"_brief"},
    "haltwise.mcp.connection": {"connecting"},
    "haltwise.mcp.transports": {"record"},
    "haltwise.providers.local.worker": {"params"},
    "haltwise.providers.pydantic_ai.llm": {"self._thread"},
    "haltwise.providers.pydantic_ai.request": {"parameters"},
}


def assigned(tree):
    found = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [node for node in found if not isinstance(node.ctx, ast.Load)]


def fields_of(kind, classes):
    """Those of the class, and of its bases among `classes`."""
    own = {node.attr for node in assigned(kind) if ast.unparse(node.value) == "self"}
    for line in kind.body:
        if isinstance(line, ast.FunctionDef) and line.decorator_list:  # A cached property.
            own.add(line.name)
        elif isinstance(line, ast.Assign | ast.AnnAssign):
            own |= {node.id for node in ast.walk(line) if isinstance(node, ast.Name)}
    bases = (base for each in kind.bases for base in classes.get(ast.unparse(each), ()))
    return own.union(*(fields_of(base, classes) for base in bases if base is not kind))


def written_from_outside(modules, whole_file=()):
    """Where a field is assigned outside its class or, in the `whole_file` modules, its file."""
    of_module = {
        name: [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        for name, tree in modules.items()
    }
    classes = {}
    for kind in chain.from_iterable(of_module.values()):
        classes.setdefault(kind.name, []).append(kind)
    for name, tree in modules.items():
        for node in assigned(tree):
            holder = ast.unparse(node.value)
            if holder == "self" or node.attr.startswith("__"):
                continue
            if holder.startswith(tuple(LIBRARY_OBJECTS.get(name, ()))):
                continue
            around = (
                each for each in of_module[name] if each.lineno <= node.lineno <= each.end_lineno
            )
            owners = of_module[name] if name in whole_file else around
            if not any(node.attr in fields_of(each, classes) for each in owners):
                yield f"{name}: {ast.unparse(node)}"


def test_a_field_is_seen_to_be_assigned_from_outside():
    source = """
class Effect:
    def __init__(self): self.started = False
    def twin(self, other): other.started = True
class Driver:
    def begin(self, effect): effect.started = True
    def count(self): self.core.steps += 1
"""
    modules = {"p": ast.parse(source)}
    assert [*written_from_outside(modules)] == ["p: effect.started", "p: self.core.steps"]
    assert [*written_from_outside(modules, {"p"})] == ["p: self.core.steps"]


def test_a_field_is_assigned_only_by_its_own_class(modules):
    inner = ("haltwise.engine.", "haltwise.providers.", "haltwise.budgets.")
    outer = {name for name in modules if not name.startswith(inner)}
    assert [*written_from_outside(modules, outer)] == []


def repeated(names):
    return [name for name, times in Counter(n.lstrip("_") for n in names).items() if times > 1]


def test_no_two_classes_have_one_name(modules):
    lines = (line for tree in modules.values() for line in tree.body)
    names = [each.name for each in lines if isinstance(each, ast.ClassDef)]
    assert repeated([*names, "_Core"]) == ["Core"]


def test_no_alias_in_the_engine_has_the_name_of_another_of_its_types(modules):
    trees = (tree for name, tree in modules.items() if name.startswith("haltwise.engine."))
    lines = [line for tree in trees for line in tree.body]
    assigned = (ast.unparse(each.targets[0]) for each in lines if isinstance(each, ast.Assign))
    aliases = [name for name in assigned if re.fullmatch(r"_?[A-Z]+[a-z]\w*", name)]
    classes = [each.name for each in lines if isinstance(each, ast.ClassDef)]
    assert repeated([*aliases, *classes, "Outcome"]) == ["Outcome"]
