"""An OpenAPI document as one page of HTML, with no script and no outside asset."""

import json
from html import escape

from deployments.api.body import Json

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --faint: #8881; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; }
section { border-top: 1px solid var(--line); margin-top: 1.5rem; overflow-x: auto; }
section:target h3 { background: #fc04; }
h3, code, pre { font-family: ui-monospace, monospace; }
code, pre { font-size: 0.9em; }
pre { background: var(--faint); padding: 0.75rem; white-space: pre-wrap; overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; }
td { padding: 0.25rem 1rem 0.25rem 0; vertical-align: top; }
td:first-child { width: 14rem; }
td:nth-child(2):not(:last-child) { width: 28%; }
@media (max-width: 40rem) {
  tr { display: block; padding: 0.25rem 0.5rem; overflow-wrap: anywhere; }
  td { display: inline; padding-right: 0.5rem; }
  td:last-child { display: block; padding: 0; }
}
tr:nth-child(odd) { background: var(--faint); }
a { color: light-dark(#0b57d0, #8ab4f8); text-decoration: none; }
"""
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def render_page(spec: Json) -> str:
    info = spec["info"]
    operations = [(f"{verb.upper()} {path}", o) for path, verbs in spec["paths"].items() for verb, o in verbs.items()]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{escape(info['title'])} API</title><style>{_STYLE}</style>",
        f"<h1>{escape(info['title'])} {escape(info['version'])}</h1>",
        f"<p>{_prose(info['description'])}</p>",
        '<p><a href="openapi.json">openapi.json</a> · <a href="./">Playground</a></p>',
    ]
    for tag in dict.fromkeys(o["tags"][0] for _, o in operations):
        listed = [(name, o) for name, o in operations if o["tags"][0] == tag]
        parts += [f"<h2>{escape(tag)}</h2>", _table([[_link(name), _prose(o["summary"])] for name, o in listed])]
    schemas = spec["components"]["schemas"]
    parts += ["<h2>Routes</h2>", *(_operation(name, o, schemas) for name, o in operations)]
    parts += ["<h2>Objects</h2>", *(_object(name, schema) for name, schema in schemas.items())]
    return "\n".join(parts)


def _operation(name: str, operation: Json, schemas: Json) -> str:
    rows, example, fields = [], "", ""
    if "requestBody" in operation:
        body = operation["requestBody"]["content"]["application/json"]
        rows.append(["Body", _type(body["schema"]), ""])
        example = f"<pre>{escape(json.dumps(body['example'], indent=2))}</pre>"
        if "$ref" in body["schema"]:
            fields = f"<h4>The body's fields</h4>{_fields(schemas[_referred(body['schema'])])}"
    for status, response in operation["responses"].items():
        for media_type, content in response["content"].items():
            streams, schema = media_type == "text/event-stream", content["schema"]
            kind = f"stream of {_type(schema['properties']['data'])}" if streams else _type(schema)
            rows.append([status, kind, _prose(response["description"])])
    key = " Needs <code>Authorization: Bearer KEY</code>." if "security" in operation else ""
    return _section(name, f"<p>{_prose(operation['summary'])}{key}</p>{example}{_table(rows)}{fields}")


def _object(name: str, schema: Json) -> str:
    content = _fields(schema) if schema.get("properties") else _type(schema)
    return _section(name, f"<p>{_prose(schema.get('description', ''))}</p>{content}")


def _fields(schema: Json) -> str:
    """The required ones come first, since pydantic lists inherited fields before a class's own."""
    rows, required = [], schema.get("required", ())
    for key, field in sorted(schema["properties"].items(), key=lambda item: item[0] not in required):
        notes = [_prose(field.get("description", ""))]
        if key in required:
            notes.insert(0, "<b>Required.</b>")
        elif isinstance(field.get("default"), str | int | float):
            notes.append(f"Default: {_value(field['default'])}.")
        rows.append([f"<code>{escape(key)}</code>", _type(field), " ".join(notes)])
    return _table(rows)


def _referred(schema: Json) -> str:
    return schema["$ref"].rpartition("/")[2]


def _type(schema: Json) -> str:
    schema = schema.get("contentSchema", schema)
    if "$ref" in schema:
        return _link(_referred(schema))
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(map(_type, options))
    if "const" in schema or "enum" in schema:
        return " or ".join(map(_value, schema.get("enum") or [schema["const"]]))
    if schema.get("type") == "array":
        item = _type(schema.get("items", {}))
        return f"list of ({item})" if " or " in item else f"list of {item}"
    bounds = ", ".join(f"{sign} {schema[key]}" for key, sign in _BOUNDS.items() if key in schema)
    return escape(f"{schema.get('type', 'anything')} {bounds}".strip())


def _section(name: str, content: str) -> str:
    return f'<section id="{_anchor(name)}"><h3>{escape(name)}</h3>{content}</section>'


def _link(name: str) -> str:
    return f'<a href="#{_anchor(name)}"><code>{escape(name)}</code></a>'


def _anchor(name: str) -> str:
    return escape(name.replace(" ", ""))


def _table(rows: list[list[str]]) -> str:
    return (
        "<table>" + "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows) + "</table>"
    )


def _value(value: object) -> str:
    return f"<code>{escape(json.dumps(value))}</code>"


def _prose(text: str) -> str:
    """Backticks mark code."""
    return "".join(f"<code>{piece}</code>" if i % 2 else piece for i, piece in enumerate(escape(text).split("`")))
