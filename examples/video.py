"""Ask about a video. The demo's toy model was trained on none, so expect nonsense from it."""

from pathlib import Path
from typing import Any

import drawings
from common import MODEL, command_line, connect, data_url

parser = command_line(__doc__)
parser.add_argument("video", nargs="?", type=Path, help="default: a drawn clip")
parser.add_argument("--question", default="What happens in this video?")
args = parser.parse_args()
video = args.video or drawings.moving_circle()

part: Any = {"type": "video_url", "video_url": {"url": data_url(video)}}  # not in the client's types, but it is sent

print(f"> {args.question}")
reply = connect(args.base_url).chat.completions.create(
    model=MODEL,
    messages=[{"role": "user", "content": [part, {"type": "text", "text": args.question}]}],
    max_tokens=256,
)
print(reply.choices[0].message.content)
