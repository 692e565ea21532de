"""The little of JSON Schema that is needed for calls whose arguments are not written as JSON."""

from typing import Any

Schema = dict[str, Any]
ANNOTATIONS = frozenset(
    "title description default examples deprecated nullable readOnly writeOnly "
    "$schema $id $comment $defs definitions".split()
)
_MOST_BRANCHES = 64  # references can form a cycle


def _target(reference: str, root: Schema) -> Any:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target if reference.startswith("#") else None


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that `schema` allows, each with at most one type."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return found
        one = waiting.pop(0)
        one = one if isinstance(one, dict) else {}
        keywords = one.keys() - ANNOTATIONS
        if keywords == {"$ref"} and (target := _target(str(one["$ref"]), root)) is not None:
            waiting.append(target)
        elif keywords in ({"anyOf"}, {"oneOf"}) and isinstance(options := one[min(keywords)], list):
            waiting += options
        elif isinstance(one.get("type"), list):
            waiting += [one | {"type": name} for name in one["type"]]
        else:
            found.append(one)
    return [schema]


def says_only(schema: Schema, *keywords: str) -> bool:
    return schema.keys() <= ANNOTATIONS.union(keywords)


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and values else None


def is_plain_string(schema: Schema) -> bool:
    """Any text at all, or one of a list of texts."""
    if values := listed_values(schema):
        return all(isinstance(value, str) for value in values)
    return schema.get("type") == "string" and says_only(schema, "type")


def properties(schema: Schema) -> dict[str, tuple[Any, bool]]:
    """Each property's schema, and whether it is required."""
    declared, required = schema.get("properties"), schema.get("required")
    names = dict.fromkeys(map(str, required)) if isinstance(required, list) else {}
    declared = declared if isinstance(declared, dict) else {}
    return {name: (declared.get(name, {}), name in names) for name in declared | names}


def allows_type_of(schema: Schema, value: Any) -> bool:
    if values := listed_values(schema):
        return value in values
    names = {
        type(None): ("null",),
        bool: ("boolean",),
        int: ("integer", "number"),
        float: ("number",),
        str: ("string",),
        list: ("array",),
        dict: ("object",),
    }[type(value)]
    return schema.get("type", names[0]) in names or (value is None and bool(schema.get("nullable")))
