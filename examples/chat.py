"""Ask about a picture, and stream the answer."""

from pathlib import Path

import drawings
from common import MODEL, command_line, connect, image_part

parser = command_line(__doc__)
parser.add_argument("image", nargs="?", type=Path, help="default: a drawing")
parser.add_argument("--question")
args = parser.parse_args()
image = args.image or drawings.three_shapes()
question = args.question or ("Describe this picture." if args.image else "Where is the red circle?")

print(f"> {question}")
stream = connect(args.base_url).chat.completions.create(
    model=MODEL,
    messages=[{"role": "user", "content": [image_part(image), {"type": "text", "text": question}]}],
    max_tokens=256,
    stream=True,
)
for chunk in stream:
    print(chunk.choices[0].delta.content, end="", flush=True)
print()
