"""Random JSON schemas, with the keywords that people and pydantic write."""

KEYS = ["a", "name", "first name", "größe", 'q"uote', "back\\slash", "名前", "", "type", "$id"]
VALUES = [None, True, 0, -1.5, "", "red", "🚀", "a\nb", '"', [1, "x"], {"k": None}]
PATTERNS = [r"^[a-z]{2,5}$", r"^\d{3}-\d{2}$", r"^(cat|dog)s?$", r"^[A-Fé]+\.$", r'^["\\]{1,3}$']
FORMATS = ["date", "ipv4", "uuid"]
TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}},
    "required": ["kids"],
    "additionalProperties": False,
}


def random_schema(draw):
    shared = {"tree": TREE, "leaf": _leaf(draw)}
    return _schema(draw, draw.randint(0, 3)) | {"$defs": shared}


def _leaf(draw):
    low = draw.randint(-50, 50)
    return draw.choice(
        [
            {"type": draw.choice(["string", "integer", "boolean", "null"])},
            {"type": ["string", "null"], "description": "Text"},
            {"type": "string", "minLength": (n := draw.randint(0, 4)), "maxLength": n + 2},
            {"type": "string", "pattern": draw.choice(PATTERNS)},
            {"type": "string", "format": draw.choice(FORMATS)},
            {"type": "integer", "minimum": low, "exclusiveMaximum": low + draw.randint(1, 999)},
            {"type": "integer", "multipleOf": draw.randint(2, 9), "minimum": 0, "maximum": 500},
            {"type": "number", "minimum": low + 0.25, "maximum": low + draw.randint(1, 9)},
            {"allOf": [{"type": "integer", "minimum": low}, {"maximum": low + 3}]},
            {"enum": draw.sample(VALUES, draw.randint(1, 5))},
            {"const": draw.choice(VALUES)},
        ]
    )


def _schema(draw, depth):
    def inner():
        return _schema(draw, depth - 1)

    kind = draw.randrange(8) if depth else -1
    if kind in (0, 1, 2):
        keys = draw.sample(KEYS, draw.randint(0, 4))
        return {
            "type": "object",
            "properties": {key: inner() for key in keys},
            "required": [key for key in keys if draw.random() < 0.7],
            "additionalProperties": inner() if kind == 0 else False,
        }
    if kind == 3:
        return {"type": "array", "items": inner(), "minItems": draw.randint(0, 2), "maxItems": 3}
    if kind == 4:
        return {"type": "array", "prefixItems": [inner(), inner()], "items": False, "minItems": 2}
    if kind == 5:
        return {"anyOf": [inner(), inner()]}
    if kind == 6:
        return {"$ref": draw.choice(["#/$defs/tree", "#/$defs/leaf"])}
    return _leaf(draw)
