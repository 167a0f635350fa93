"""Search page images by their content. Start the server with an embedding model and --task embed."""

from pathlib import Path
from typing import Any

import drawings
from common import MODEL, command_line, connect, image_part

parser = command_line(__doc__)
parser.add_argument("pages", nargs="*", type=Path, help="default: some drawings")
parser.add_argument("--query", default="A red circle")
args = parser.parse_args()
client, pages = connect(args.base_url), args.pages or [drawings.three_shapes(), drawings.one_shape()]

vectors = []
for first in range(0, len(pages), 16):
    # The client's types know only text here, but it sends whatever it is given.
    inputs: Any = [{"content": [image_part(page)]} for page in pages[first : first + 16]]
    vectors += [item.embedding for item in client.embeddings.create(model=MODEL, input=inputs).data]

instruction = {"instruction": "Find the page that answers the user's query."}
[query] = client.embeddings.create(model=MODEL, input=args.query, extra_body=instruction).data
# The vectors have unit length, so their dot product is their cosine.
scores = [sum(a * b for a, b in zip(query.embedding, vector, strict=True)) for vector in vectors]
for score, page in sorted(zip(scores, pages, strict=True), reverse=True)[:5]:
    print(f"{score:.3f}  {page}")
