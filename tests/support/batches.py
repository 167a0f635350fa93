"""Input for batch jobs, and reading their output."""

import json

from tests.support.chats import noise, saved


def scan(seeds, format="PDF"):
    """A file with one page of noise for each seed. At 150 dpi a PDF's pages have the noise's own size."""
    first, *rest = (noise(84, 56, seed) for seed in seeds)
    return saved(first, format, save_all=True, append_images=rest, **({"resolution": 150} if format == "PDF" else {}))


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def chat_line(custom_id, text="Hello", **body):
    body = {"model": "any", "messages": [{"role": "user", "content": text}], "max_tokens": 4, "temperature": 0} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body})


def written(folder):
    """The rows of an output folder, in the order of the input."""
    rows = [json.loads(line) for part in folder.glob("*.jsonl") for line in part.read_text().splitlines()]
    return sorted(rows, key=lambda row: int(row["id"].removeprefix("batch_req_")))


def text_of(row):
    return row["response"]["body"]["choices"][0]["message"]["content"]
