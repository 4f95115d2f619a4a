"""Whether a provider can enforce a schema exactly as it is written.

A schema is never rewritten to qualify: making a field required, or dropping a bound, would change
what the user asked for.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from haltwise.providers.http.vendors import Vendor
from haltwise.providers.llm import Schema
from haltwise.providers.wire import sendable
from haltwise.providers.wire.values import Json

_OBJECT = frozenset({"properties", "required", "additionalProperties"})
_COMMON = {"type", "title", "description", "enum", "const", "anyOf", "items", "format", "$defs"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}

_MAX_DEPTH = 10
_MAX_NODES = 1000


class Rules(NamedTuple):
    """What a provider's strict mode takes. `loose` is the most optional fields and unions."""

    keywords: frozenset[str]
    all_required: bool
    loose: int


OPENAI = Rules(_OBJECT | _COMMON | _BOUNDS | {"multipleOf"}, all_required=True, loose=_MAX_NODES)
ANTHROPIC = Rules(_OBJECT | _COMMON | {"default"}, all_required=False, loose=16)


def qualifies(schema: Schema, rules: Rules) -> bool:
    if rules not in schema.memo:
        try:
            schema.memo[rules] = _qualifies(schema.schema, rules)
        except (TypeError, AttributeError, KeyError):
            schema.memo[rules] = False
    return bool(schema.memo[rules])


def described(schema: Schema, field: str, vendor: Vendor) -> Json:
    """A tool or an output format as both of OpenAI's protocols take it, strict where it can be."""
    entry: Json = {"name": sendable.name(schema.name), field: schema.schema}
    if schema.description:
        entry["description"] = schema.description
    if vendor.strict and qualifies(schema, OPENAI):
        entry["strict"] = True
    return entry


def _qualifies(root: dict[str, Any], rules: Rules) -> bool:
    """References are followed, so a recursive schema runs into the depth limit."""
    waiting, nodes, loose = [(root, 1)], 0, 0
    while waiting:
        node, depth = waiting.pop()
        if node.keys() == {"$ref"}:
            node = root["$defs"][node["$ref"].removeprefix("#/$defs/")]
        properties = node.get("properties", {})
        optional = properties.keys() - node.get("required", ())
        nodes += 1 + len(node.get("enum", ()))
        loose += len(optional) + ("anyOf" in node)
        if depth > _MAX_DEPTH or nodes > _MAX_NODES or loose > rules.loose:
            return False
        if (optional and rules.all_required) or not _is_closed(node, rules):
            return False
        inner = [*properties.values(), *node.get("anyOf", ())]
        inner += [node["items"]] if "items" in node else []
        waiting += [(child, depth + 1) for child in inner]
    return root.get("type") == "object" and "anyOf" not in root


def _is_closed(node: dict[str, Any], rules: Rules) -> bool:
    if not node.keys() <= rules.keywords or node.get("format", "date") not in _FORMATS:
        return False
    kind = node.get("type", "")
    if "object" in kind:
        return "properties" in node and node.get("additionalProperties") is False
    return "items" in node if "array" in kind else bool(kind) or "anyOf" in node
