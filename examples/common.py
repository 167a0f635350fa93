"""What the examples share: the command line, the client and data URLs."""

import argparse
import base64
import mimetypes
import os
from pathlib import Path

from openai import OpenAI
from openai.types.chat import ChatCompletionContentPartImageParam

MODEL = "qwen2-vl"  # a server has one model, and accepts any name for it


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:3000/v1")
    parser.add_argument("--base-url", default=default, help="default: $OPENAI_BASE_URL, or port 3000 on this machine")
    return parser


def connect(base_url: str) -> OpenAI:
    return OpenAI(base_url=base_url, api_key=os.environ.get("API_KEY") or "unused")


def data_url(path: Path) -> str:
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"  # the server goes by the bytes
    return f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"


def image_part(path: Path) -> ChatCompletionContentPartImageParam:
    return {"type": "image_url", "image_url": {"url": data_url(path)}}
