"""What a JSON Schema would lose to a provider's strict mode."""

from helix_dbos.values.json import Json

_HOLD_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")


def has_free_keys(schema: Json) -> bool:
    """Whether it has an object like a `dict`, whose keys are not listed. Strict mode allows only `{}` there."""
    if isinstance(schema, list):
        return any(map(has_free_keys, schema))
    if not isinstance(schema, dict):
        return False
    unlisted = schema.get("type") == "object" and "properties" not in schema
    if schema.get("additionalProperties", unlisted) is not False or "patternProperties" in schema:
        return True
    named = (schema.get(keyword) for keyword in _HOLD_SCHEMAS_BY_NAME)
    inner = [list(schemas.values()) for schemas in named if isinstance(schemas, dict)]
    return has_free_keys([*inner, *(schema.get(keyword) for keyword in _HOLD_SCHEMAS)])
