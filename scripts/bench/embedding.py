"""Embedding page images through the real server, against transformers' own model on the same pages.

python -m scripts.bench.embedding FOLDER
"""

import argparse
import base64
import time
from statistics import median

import httpx
import numpy as np
import torch

from deployments.cli.bench.load import picture_url
from deployments.cli.verify.reference import Reference
from engine.local import Messages
from scripts.bench.targets.ours import serve

_INSTRUCTION = "Represent the user's input."


@torch.inference_mode()
def by_transformers(reference: Reference, urls: list[str], batch: int) -> np.ndarray:
    vectors = []
    for first in range(0, len(urls), batch):
        files = [base64.b64decode(url.partition(",")[2]) for url in urls[first : first + batch]]
        chats: list[Messages] = [
            [{"role": "system", "content": _INSTRUCTION}, {"role": "user", "content": [file]}] for file in files
        ]
        reference.model.model.rope_deltas = None
        hidden = reference.model.model(**reference.inputs(*chats), use_cache=False).last_hidden_state
        vectors.append(torch.nn.functional.normalize(hidden[:, -1], dim=1))
    return torch.cat(vectors).numpy()


def by_the_server(url: str, urls: list[str]) -> np.ndarray:
    inputs = [{"content": [{"type": "image_url", "image_url": {"url": each}}]} for each in urls]
    reply = httpx.post(f"{url}/v1/embeddings", json={"input": inputs}, timeout=None, trust_env=False)
    return np.array([item["embedding"] for item in reply.raise_for_status().json()["data"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pages", type=int, default=64)
    parser.add_argument("--size", type=int, nargs=2, default=(336, 448), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--batch", type=int, default=8, help="How many pages transformers takes at once.")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    width, height = args.size
    reference, ours, theirs, cosines = Reference(args.model), [], [], []
    with serve("ours", args.model, "--task", "embed", "--dtype", "float32") as side:
        server = side.server
        by_the_server(server.url, warm := [picture_url(width, height, 0)])
        by_transformers(reference, warm, 1)
        for repeat in range(args.repeats):  # each has new pages, so that no cache helps
            urls = [picture_url(width, height, 1 + repeat * args.pages + page) for page in range(args.pages)]
            started = time.perf_counter()
            got = by_the_server(server.url, urls)
            ours.append(time.perf_counter() - started)
            side.set_paused(True)
            started = time.perf_counter()
            expected = by_transformers(reference, urls, args.batch)
            theirs.append(time.perf_counter() - started)
            side.set_paused(False)
            cosines.append((got * expected).sum(axis=1).min())
    seconds = f"{median(ours):.1f} s against {median(theirs):.1f} s in transformers"
    print(f"{args.pages} pages: {seconds}, {median(theirs) / median(ours):.2f} times as fast.")
    print(f"The lowest cosine between the two sides' vectors is {min(cosines):.7f}.")


if __name__ == "__main__":
    main()
