"""`qwen2vl batch` on PDF pages: against a saturated server and a transformers loop, or against itself on more pages.

python -m scripts.bench.batch rate FOLDER
python -m scripts.bench.batch growth FOLDER
"""

import argparse
import asyncio
import io
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import PIL.Image
import PIL.ImageDraw
import psutil
import pypdfium2

from deployments.cli.bench.load import data_url
from deployments.cli.server_process import qwen2vl_serve, running
from deployments.cli.verify.reference import Reference
from deployments.telemetry import status

_PROMPT = "Write out the text of this page."
_PAGES_PER_FILE = 10


class Run(NamedTuple):
    seconds: float  # from when the model is ready
    whole_seconds: float  # from the start of the program
    peak_bytes: int = 0
    shard_bytes: int = 0  # the shards' part of that peak


def write_pdfs(folder: Path, pages: int) -> Path:
    """Letter pages of random digits, so that no cache helps."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for first in range(0, pages, _PAGES_PER_FILE):
        sheets = [PIL.Image.new("L", (612, 792), "white") for _ in range(min(_PAGES_PER_FILE, pages - first))]
        for sheet in sheets:
            PIL.ImageDraw.Draw(sheet).multiline_text((72, 72), "\n".join(map(str, rng.integers(10**9, size=(12, 6)))))
        sheets[0].save(folder / f"{first:06}.pdf", save_all=True, append_images=sheets[1:])
    return folder


def by_batch(model: str, folder: Path, body: dict[str, object], dpi: float, weigh: bool = False) -> Run:
    """With `weigh`, this also samples the memory of all the processes, which slows them."""
    body = body | {"repetition_detection": None}  # random weights loop, and every side must write as many tokens
    flags = ["--model-id", model, "--prompt", _PROMPT, "--dpi", str(dpi), "--body", json.dumps(body)]
    started, peak = time.perf_counter(), (0, 0)
    with running([sys.executable, "-m", "deployments", "batch", str(folder), f"{folder}-out", *flags], 0) as job:
        while weigh and job.process.poll() is None:
            with suppress(psutil.Error):
                processes = [psutil.Process(job.process.pid), *job.descendants()]
                peak = max(peak, (_bytes(processes), _bytes(job.shards())))
            with suppress(subprocess.TimeoutExpired):
                job.process.wait(1)
        job.process.wait()
        whole_seconds = time.perf_counter() - started
        if not (finished := job.reported(status.BatchFinished)) or '"error": {' in _text(Path(f"{folder}-out")):
            sys.exit(job.log)
        return Run(finished[0].seconds, whole_seconds, *peak)


def _bytes(processes: list[psutil.Process]) -> int:
    return sum(process.memory_full_info().pss for process in processes)


def _text(output: Path) -> str:
    return "".join(part.read_text() for part in output.glob("*.jsonl"))


def by_server(model: str, folder: Path, body: dict[str, object], dpi: float) -> Run:
    """All the pages are sent at once, each as a PDF of its own that was cut out beforehand."""
    bodies = []
    for path in sorted(folder.iterdir()):
        for index in range(len(whole := pypdfium2.PdfDocument(path))):
            single, file = pypdfium2.PdfDocument.new(), io.BytesIO()
            single.import_pages(whole, [index])
            single.save(file)
            page = {"type": "file", "file": {"file_data": data_url(file.getvalue(), "application/pdf"), "dpi": dpi}}
            bodies.append(body | {"messages": [{"role": "user", "content": [page, {"type": "text", "text": _PROMPT}]}]})

    async def send(url: str) -> None:
        async with httpx.AsyncClient(timeout=None, trust_env=False, limits=httpx.Limits()) as client:
            for reply in await asyncio.gather(*(client.post(url, json=each) for each in bodies)):
                reply.raise_for_status()

    launched = time.perf_counter()
    with qwen2vl_serve("--model-id", model) as server:
        server.wait_until_healthy()
        started = time.perf_counter()
        asyncio.run(send(f"{server.url}/v1/chat/completions"))
        return Run(time.perf_counter() - started, time.perf_counter() - launched)


def by_transformers(model: str, folder: Path, tokens: int, dpi: float) -> Run:
    launched, reference = time.perf_counter(), Reference(model)
    started = time.perf_counter()
    for path in sorted(folder.iterdir()):
        for page in pypdfium2.PdfDocument(path):
            page.render(scale=dpi / 72).to_pil().save(file := io.BytesIO(), "BMP")
            chat = [{"role": "user", "content": [file.getvalue(), _PROMPT]}]
            reference.generate(chat, max_tokens=tokens, eos_token_id=None)
    return Run(time.perf_counter() - started, time.perf_counter() - launched)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rate", "growth"])
    parser.add_argument("model")
    parser.add_argument("--pages", type=int, default=200)
    parser.add_argument("--dpi", type=float, default=30)
    parser.add_argument("--tokens", type=int, default=32, help="The length of each answer.")
    args = parser.parse_args()
    body = {"max_tokens": args.tokens, "temperature": 0, "ignore_eos": True}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_pdfs(Path(scratch, "pages"), args.pages)
        runs = {("batch", args.pages): by_batch(args.model, folder, body, args.dpi, weigh=args.what == "growth")}
        if args.what == "rate":
            runs["server", args.pages] = by_server(args.model, folder, body, args.dpi)
            runs["transformers", args.pages] = by_transformers(args.model, folder, args.tokens, args.dpi)
        else:
            more = write_pdfs(Path(scratch, "more"), 10 * args.pages)
            runs["batch", 10 * args.pages] = by_batch(args.model, more, body, args.dpi, weigh=True)
    for (side, pages), run in runs.items():
        peak, shards = run.peak_bytes // 2**20, run.shard_bytes // 2**20
        memory = f", peak memory {peak} MiB, of which {shards} in the shards" if peak else ""
        rates = f"{pages / run.seconds:.2f} pages a second, or {pages / run.whole_seconds:.2f} with the start"
        print(f"{side}, {pages} pages: {rates}{memory}.")


if __name__ == "__main__":
    main()
