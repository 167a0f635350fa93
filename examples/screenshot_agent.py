"""An agent that looks at a screen and clicks on it. The screen is only a picture, on which a click leaves a mark."""

import json
import tempfile
from pathlib import Path
from typing import Any

import drawings
from common import MODEL, command_line, connect, data_url
from openai.types.responses import FunctionToolParam
from PIL import Image, ImageDraw, ImageOps


def tool(name: str, description: str, **properties: object) -> FunctionToolParam:
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "name": name, "description": description, "parameters": {**schema}, "strict": True}


COORDINATE = {"type": "integer", "minimum": 0, "maximum": 99999}
TOOLS = [
    tool("screenshot", "Look at the screen."),
    tool("click", "Click at a point of the latest screenshot.", x=COORDINATE, y=COORDINATE),
]


class Screen:
    """To drive a real screen, replace these methods with calls to a browser or a desktop."""

    def __init__(self, path: Path) -> None:
        self._image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")

    def screenshot(self) -> list[Any]:
        with tempfile.TemporaryDirectory() as folder:
            self._image.save(path := Path(folder, "screen.png"))
            return [{"type": "input_image", "image_url": data_url(path)}]

    def click(self, left: float, top: float) -> list[Any]:
        ImageDraw.Draw(self._image).ellipse((left - 6, top - 6, left + 6, top + 6), "black", "white", 2)
        return [{"type": "input_text", "text": "A black dot marks the click."}, *self.screenshot()]


parser = command_line(__doc__)
parser.add_argument("image", nargs="?", type=Path, help="the screen; default: a drawing")
parser.add_argument("--task", default="Click on the red circle.")
parser.add_argument("--max-steps", type=int, default=5)
parser.add_argument("--max-output-tokens", type=int, default=256, help="for each step; a thinking model needs more")
args = parser.parse_args()
screen = Screen(args.image or drawings.three_shapes())
client = connect(args.base_url)

print(f"> {args.task}")
items: list[Any] = [{"role": "user", "content": args.task}]  # the server stores nothing, so each step sends them all
for step in range(args.max_steps):
    response = client.responses.create(
        model=MODEL,
        instructions="You operate a computer. When the task is done, say so in one sentence.",
        input=items,
        tools=TOOLS,
        tool_choice="auto" if step else {"type": "function", "name": "screenshot"},  # look before acting
        max_output_tokens=args.max_output_tokens,
        extra_body={"return_boxes": True, "box_image": "last"},
    )
    # Each model family has its own units for x and y. The server gives every click in the screenshot's pixels.
    pixels = {box["tool_call_id"]: box["coordinates"] for box in (response.model_extra or {})["boxes"]}
    items += response.output
    calls = [item for item in response.output if item.type == "function_call" and item.status == "completed"]
    if response.output_text:
        print(response.output_text)
    if not calls:
        break
    for call in calls:
        print(f"{call.name}({json.dumps(json.loads(call.arguments))})")
        output = screen.click(*pixels[call.call_id]) if call.name == "click" else screen.screenshot()
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
