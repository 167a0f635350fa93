"""Start the server on two shards, ask about a picture, stream the answers, and stop it again."""

import argparse
import base64
import random
import sys
import tempfile
from pathlib import Path

import openai
import torch

from deployments.cli.local_ray import stop_on_signals
from deployments.cli.server_process import qwen2vl_serve
from scripts.demo_model.scenes import draw_example

TOY = Path(__file__).parent / "demo_model" / "checkpoint"
QUESTIONS = ["How many shapes are there?", "What colour is the square?", "Where is the red circle?"]
NEXT_STEPS = """
To serve the real model (a 4.4 GB download):

  . .venv/bin/activate
  qwen2vl serve --model-id Qwen/Qwen2-VL-2B-Instruct

To send it a picture of your own:

  curl -N http://127.0.0.1:3000/v1/chat/completions -H 'Content-Type: application/json' -d @- <<EOF
  {"stream": true, "messages": [{"role": "user", "content": [
    {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,$(base64 < photo.jpg | tr -d '\\n')"}},
    {"type": "text", "text": "Describe this picture."}]}]}
EOF"""


def ask(client: openai.OpenAI, picture: Path, question: str) -> None:
    url = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    print(f"\n> {question}")
    stream = client.chat.completions.create(
        model="demo",
        messages=[
            {
                "role": "user",
                "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}],
            }
        ],
        max_tokens=48,
        stream=True,
    )
    for chunk in stream:
        print(chunk.choices[0].delta.content, end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("model", nargs="?", help="a Hub id or a folder; by default, the toy in this repository")
    model = parser.parse_args().model
    shards = 1 if model and torch.cuda.device_count() == 1 else 2
    flags = ["--model-id", model] if model else ["--model-id", TOY, "--device", "cpu"]

    picture = Path(tempfile.mkdtemp(prefix="qwen2vl-demo-"), "scene.png")
    draw_example(random.Random(7), "place").images[0].save(picture)
    stop_on_signals()
    print(f"Starting {model or 'a toy model, which knows only drawn shapes,'} on {shards} shard(s).", flush=True)
    with qwen2vl_serve(*flags, "--num-shard", shards) as server:
        try:
            server.wait_until_healthy(seconds=float("inf"), echo=True)  # it may have to download
        except RuntimeError as failure:
            sys.exit(str(failure))
        print(f"\nThe picture is {picture}.")
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        for question in QUESTIONS:
            ask(client, picture, question)
        print("\nStopping the server.", flush=True)
    print(NEXT_STEPS)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
