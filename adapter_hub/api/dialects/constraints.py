"""Each dialect's way to constrain a reply, read into one."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from adapter_hub.api.http.bodies import parse_object
from adapter_hub.api.http.fields import FieldSorter, hints, refused, unsupported_type
from adapter_hub.api.http.wire import Json
from adapter_hub.errors import BadRequest, LimitExceeded
from adapter_hub.settings import MAX_SCHEMA_BYTES
from adapter_hub.text.constraints import StructuredOutput

Choices = Annotated[list[str], Meta(min_length=1)]
_LABELS = hints("name description")
_VLLM_OPTIONS = {
    **hints("disable_fallback disable_any_whitespace whitespace_pattern"),
    **refused("disable_additional_properties", unless=(False,)),
    **refused("structural_tag"),
}


class _Schema(Struct, kw_only=True):
    schema: Json | None = None
    strict: bool = False


class _Format(_Schema, kw_only=True):
    type: str = "text"
    json_schema: Json | None = None  # chat nests the schema here; Responses does not


class VllmConstraints(Struct):
    json: Json | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


def read_format(fields: Json | None, where: str, sorter: FieldSorter) -> StructuredOutput | None:
    """OpenAI's `response_format` and `text.format`."""
    given = sorter.read(fields or {}, _Format, where, _LABELS)
    if given.type == "text":
        return None
    if given.type not in ("json_object", "json_schema"):
        raise unsupported_type(where, given.type, where, "Use text, json_object or json_schema.")
    holder: _Schema = given
    if given.json_schema is not None:
        holder = sorter.read(given.json_schema, _Schema, f"{where}.json_schema", _LABELS)
    if holder.schema is None and given.type == "json_schema":
        raise BadRequest(f"{where} of type json_schema needs a `schema` object.", where)
    schema = {"type": "object"} if holder.schema is None else holder.schema
    return StructuredOutput("json", schema, holder.strict, where)


def read_structured_outputs(fields: Json | None, sorter: FieldSorter) -> list[StructuredOutput]:
    given = sorter.read(fields or {}, VllmConstraints, "structured_outputs", _VLLM_OPTIONS)
    return vllm_constraints(given, "structured_outputs.")


def vllm_constraints(given: VllmConstraints, prefix: str) -> list[StructuredOutput]:
    """As in vLLM, a schema is enforced whole or refused."""
    specs: dict[Any, Any] = {
        "json": _parsed(given.json, f"{prefix}json"),
        "regex": given.regex,
        "choice": given.choice,
        "grammar": given.grammar,
    }
    found = [StructuredOutput(kind, spec, True, prefix + kind) for kind, spec in specs.items() if spec is not None]
    if given.json_object:
        found.append(StructuredOutput("json", {"type": "object"}, True, f"{prefix}json_object"))
    return found


def _parsed(schema: Json | str | None, param: str) -> Json | None:
    if not isinstance(schema, str):
        return schema
    if len(schema) > MAX_SCHEMA_BYTES:
        raise LimitExceeded(f"{param} is over the limit of {MAX_SCHEMA_BYTES >> 10} KiB. Shorten it.", param)
    try:
        return parse_object(schema.encode())
    except BadRequest:
        raise BadRequest(f"{param} must be a JSON schema: an object, or the text of one.", param) from None


def only_one(*constraints: StructuredOutput | None) -> StructuredOutput | None:
    given = [constraint for constraint in constraints if constraint]
    if len(given) > 1:
        raise BadRequest(f"{given[0].param} and {given[1].param} both constrain the reply. Give one.", given[1].param)
    return given[0] if given else None
