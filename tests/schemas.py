"""JSON schemas of many kinds, for constrained answers."""

from tool_formats import WEATHER


def _object(required=None, **properties):
    required = list(properties) if required is None else required
    closed = {"additionalProperties": False}
    return {"type": "object", "properties": properties, "required": required, **closed}


_SHORT = {"type": "string", "maxLength": 12}
SCHEMAS = [
    WEATHER | {"additionalProperties": False},
    {"type": "boolean"},
    {"enum": ["a b", 3, None, {"é": [1]}]},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 700, "multipleOf": 7},
    {"type": "number", "minimum": 0.25, "maximum": 0.75},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "minLength": 3, "maxLength": 40},
    {"type": "array", "items": _SHORT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"const": "x"}, {"type": "null"}], "items": False},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
    _object(day={"type": "string", "format": "date"}, at={"type": "string", "format": "ipv4"}),
    _object(["b"], a=_SHORT, b={"type": ["boolean", "null"]}, c=_object(d=_SHORT)),
    {"anyOf": [_object(kind={"const": "cat"}, name=_SHORT), _object(kind={"const": "dog"})]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 50}]},
    {
        "$ref": "#/$defs/n",
        "$defs": {"n": _object(["v"], v={"enum": [1, 2]}, next={"$ref": "#/$defs/n"})},
    },
]
