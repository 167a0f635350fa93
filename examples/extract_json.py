"""Extract JSON that fits a schema. From the demo's toy model it fits too, but its values are nonsense."""

import json
from pathlib import Path
from typing import Literal

import drawings
from common import MODEL, command_line, connect, image_part
from pydantic import BaseModel, Field


class Subject(BaseModel):
    name: str = Field(max_length=40)  # with every field bounded, the answer must end
    colour: Literal["red", "orange", "yellow", "green", "blue", "purple", "brown", "black", "grey", "white"]
    side: Literal["left", "middle", "right"]


class Picture(BaseModel):
    subjects: list[Subject] = Field(min_length=1, max_length=4)


parser = command_line(__doc__)
parser.add_argument("image", nargs="?", type=Path, help="default: a drawing")
args = parser.parse_args()
image = args.image or drawings.three_shapes()

# The server enforces the schema, but does not show it to the model. The prompt does that.
question = f"List the main things in this picture, as JSON of this schema: {json.dumps(Picture.model_json_schema())}"
reply = connect(args.base_url).chat.completions.parse(
    model=MODEL,
    messages=[{"role": "user", "content": [image_part(image), {"type": "text", "text": question}]}],
    response_format=Picture,
)
picture = reply.choices[0].message.parsed
assert picture is not None  # None is for refusals, which this server does not make
print(picture.model_dump_json(indent=2))
