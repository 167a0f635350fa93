"""Ask one question about two pictures."""

from pathlib import Path

import drawings
from common import MODEL, command_line, connect, image_part

parser = command_line(__doc__)
parser.add_argument("images", nargs="*", type=Path, help="default: two drawings")
parser.add_argument("--question")
args = parser.parse_args()
images = args.images or [drawings.three_shapes(), drawings.one_shape()]
question = args.question or ("How do these pictures differ?" if args.images else "Which image has the yellow square?")

print(f"> {question}")
reply = connect(args.base_url).chat.completions.create(
    model=MODEL,
    messages=[{"role": "user", "content": [*map(image_part, images), {"type": "text", "text": question}]}],
    max_tokens=256,
)
print(reply.choices[0].message.content)
