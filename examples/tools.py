"""Give the model a tool that returns a picture. The demo's toy model makes a valid call, but blindly, then nonsense."""

import json
import tempfile
from pathlib import Path
from typing import Any

import drawings
from common import MODEL, command_line, connect, image_part
from openai.types.chat import ChatCompletionFunctionToolParam
from PIL import Image, ImageOps

CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
ZOOM: ChatCompletionFunctionToolParam = {
    "type": "function",
    "function": {
        "name": "zoom",
        "description": "Look closely at one corner of the picture.",
        "parameters": {
            "type": "object",
            "properties": {"corner": {"enum": list(CORNERS)}},
            "required": ["corner"],
            "additionalProperties": False,
        },
    },
}


def zoom(path: Path, corner: str) -> list[Any]:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    (column, row), (width, height) = CORNERS[corner], image.size
    left, top = column * width // 2, row * height // 2
    with tempfile.TemporaryDirectory() as folder:
        image.crop((left, top, left + width // 2, top + height // 2)).save(crop := Path(folder, "crop.png"))
        return [image_part(crop)]


parser = command_line(__doc__)
parser.add_argument("image", nargs="?", type=Path, help="default: a drawing")
parser.add_argument("--question", default="What is in the top right corner?")
args = parser.parse_args()
image = args.image or drawings.three_shapes()
chat = connect(args.base_url).chat.completions

print(f"> {args.question}")
messages: list[Any] = [{"role": "user", "content": [image_part(image), {"type": "text", "text": args.question}]}]
# With "auto" in place of "required", the model decides whether to call a tool.
reply = chat.create(model=MODEL, messages=messages, tools=[ZOOM], tool_choice="required", parallel_tool_calls=False)
messages.append(reply.choices[0].message)

for call in reply.choices[0].message.tool_calls or []:
    assert call.type == "function"
    print(f"{call.function.name}({call.function.arguments})")
    result = zoom(image, **json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

reply = chat.create(model=MODEL, messages=messages, tools=[ZOOM], tool_choice="none", max_tokens=256)
print(reply.choices[0].message.content)
