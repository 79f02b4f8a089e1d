"""Thirty JSON Schemas. An answer to a bounded one has a greatest length."""


def text(most=12, **more):
    return {"type": "string", "maxLength": most, **more}


def whole(low=0, high=99, **more):
    return {"type": "integer", "minimum": low, "maximum": high, **more}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items, least=1, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


BOOLEAN = {"type": "boolean"}
NULL = {"type": "null"}

BOUNDED = {
    "a yes or no": BOOLEAN,
    "a year": whole(1900, 2030),
    "a temperature below zero": {"type": "integer", "exclusiveMinimum": -40, "exclusiveMaximum": 0},
    "a multiple of five": whole(multipleOf=5),
    "a colour": {"enum": ["red", "green", "blue"]},
    "any value": {"enum": [1, 2.5, None, True, 'a\n"b"\\', [1, 2], {"k": "v"}]},
    "a city": {"enum": ["Zürich", "東京", "Αθήνα", "🙂", "e\u0301"]},
    "a word": text(8, minLength=5),
    "a licence plate": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "a date": {"type": "string", "format": "date"},
    "a network address": {"type": "string", "format": "ipv4"},
    "a person": record(name=text(), age=whole(), alive=BOOLEAN),
    "a shirt": record(**{"größe": whole(), "名前": text(4), 'a "b"': {"const": "é"}}),
    "a pet": {**record(name=text(), legs=whole(0, 8), wild=BOOLEAN), "required": ["legs"]},
    "an order": record(id=whole(), customer=record(name=text(), home=record(city=text()))),
    "some numbers": array(whole(), 2, 5),
    "a board": array(array({"enum": ["x", "o"]}, 2, 2), 2, 2),
    "a shopping list": array(record(item=text(8), count=whole(1, 9)), 1, 2),
    "a pair": {"type": "array", "prefixItems": [text(), whole()], "items": False, "minItems": 2},
    "a nickname, if any": record(
        nickname={"anyOf": [text(), NULL]}, id={"type": ["boolean", "null"]}
    ),
    "a route": {
        **record(start=ref("P"), end=ref("P")),
        "$defs": {"P": record(x=whole(), y=whole())},
    },
    "a shape": {
        "oneOf": [
            record(kind={"const": "circle"}, radius=whole()) | {"additionalProperties": False},
            record(kind={"const": "square"}, side=whole()) | {"additionalProperties": False},
        ]
    },
    "a number in both ranges": {"allOf": [whole(10, 50), whole(40, 90)]},
    "a result": {"anyOf": [record(value=array(BOOLEAN)), record(error=text()), NULL]},
}

UNBOUNDED = {
    "a price": record(price={"type": "number", "minimum": 0.5, "maximum": 99.5}),
    "a book": record(title={"type": "string"}, pages={"type": "integer"}),
    "some scores": {"type": "object", "additionalProperties": whole(), "minProperties": 1},
    "a contact": record(email={"type": "string", "format": "email"}),
    "a tree": {
        **ref("Tree"),
        "$defs": {"Tree": record(value=whole(), children=array(ref("Tree"), 0, 2))},
    },
    "anything": {},
}
