"""Score a server that serves the demo checkpoint, on scenes that training never saw.

    python -m scripts.demo_model.score [--url URL] [--count N] [--seed N]

An answer counts only if it is the expected sentence exactly.
"""

import argparse
import io
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import httpx
from PIL import Image

from deployments.cli.bench.load import image_part
from scripts.demo_model.scenes import KINDS, Example, unseen_examples

CONCURRENCY = 8


def png_file(image: Image.Image) -> bytes:
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()


def score(base_url: str, count: int, seed: int = 0) -> dict[str, float]:
    """The share of right answers for each kind and for "all", over `count` questions in total."""
    if count < len(KINDS):
        raise ValueError(f"count must be at least {len(KINDS)}, one question of each kind")
    examples = unseen_examples(count, seed)

    with httpx.Client(base_url=base_url, timeout=120) as client, ThreadPoolExecutor(CONCURRENCY) as pool:
        model = client.get("/v1/models").raise_for_status().json()["data"][0]["id"]

        def is_right(example: Example) -> bool:
            images = [image_part(png_file(image), "image/png") for image in example.images]
            message = {"role": "user", "content": [*images, {"type": "text", "text": example.question}]}
            body = {"model": model, "messages": [message], "temperature": 0, "max_tokens": 16}
            reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
            return reply["choices"][0]["message"]["content"] == example.answer

        marks = list(zip(examples, pool.map(is_right, examples), strict=True))

    scores = {kind: fmean(right for example, right in marks if example.kind == kind) for kind in KINDS}
    return scores | {"all": fmean(right for _, right in marks)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server's address, without /v1")
    parser.add_argument("--count", type=int, default=500, help="questions in total")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        scores = score(args.url, args.count, args.seed)
    except (httpx.HTTPError, ValueError) as error:
        parser.exit(1, f"Could not score {args.url}: {error}\n")
    for kind, share in scores.items():
        print(f"{kind:8}{share:7.1%}")


if __name__ == "__main__":
    main()
