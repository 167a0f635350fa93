"""`Job`: reading the input, checking it against the output folder, and writing the answers as they come."""

import json
import logging
import os
import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from pyarrow.fs import FileType

from deployments.batch.answers import Answered, Task
from deployments.batch.fingerprint import fingerprint
from deployments.batch.inputs import Input, PageFolder, RequestFile
from deployments.batch.output import OutputFolder
from deployments.batch.progress import Progress
from deployments.batch.rows import Row
from deployments.ingress.errors import ApiError
from deployments.settings import Settings
from deployments.settings.definition import flag_name, to_engine_config
from engine.config import EngineConfig
from engine.errors import RequestError, SetupError

logger = logging.getLogger(__name__)

# The settings that change an answer by more than rounding. A job may go on with other values for the rest, such as
# more GPUs or a higher limit.
SHAPING_SETTINGS = (
    *("model_id", "revision", "served_model_name", "task", "language_model_only", "lora_adapters", "hf_overrides"),
    *("chat_template", "default_chat_template_kwargs", "override_generation_config"),
    *("dtype", "quantize", "kv_cache_dtype", "fp8_activations", "rope_scaling", "rope_factor"),
    *("max_input_tokens", "max_total_tokens", "min_pixels", "max_pixels", "mm_processor_kwargs"),
    *("fast_image_decoding", "video_fps", "max_video_frames"),
)
# Rows are written after a twentieth of the run's time so far, within these bounds. So a killed job loses little, and a
# long one makes few files.
_WRITE_SECONDS = 1, 60
_PROGRESS_SECONDS = 10


class Job:
    """Making one needs no Ray, so a mistake is refused before any GPU is taken."""

    def __init__(self, settings: Settings, task: Task, output: OutputFolder) -> None:
        if settings.disaggregated_encoder:
            raise SetupError(
                "--disaggregated-encoder is for qwen2vl serve, where it keeps streams smooth. A batch has no streams, "
                "and its replicas encode for themselves. Leave the setting out."
            )
        self._output = output
        chosen = settings.model_dump(mode="json", include=set(SHAPING_SETTINGS), exclude_defaults=True)
        task.check_field_names()
        chosen |= {"model_id": settings.model_id, "prompt": task.prompt, "dpi": task.dpi, "body": task.body or None}
        described = {flag_name(name): value for name, value in chosen.items() if value is not None}
        output.require(described)

        # A branch on the Hub may move while a job runs for days, so every run uses the commits of the first.
        config = replace(
            to_engine_config(settings, "cpu", 1),
            revision=output.manifest.get("commit") or settings.revision,
            lora_adapters=tuple(output.manifest.get("adapters", settings.lora_adapters)),
        ).pinned()
        pinned = {"revision": config.revision, "lora_adapters": config.lora_adapters}
        self.settings = settings.model_copy(update=pinned | {"allow_runtime_lora_updating": False})  # a job has no API
        commit = None if os.path.isdir(settings.model_id) else config.revision

        self._input = self._read_input(task, config)
        self.task = replace(task, source=self._input.location)
        found = {"sha256": self._input.digest, "rows": self._input.num_rows, "pages": self._input.page_counts}
        model = {"commit": commit, "adapters": config.lora_adapters, "fingerprint": fingerprint(config)}
        output.claim({"settings": described, **model, "input": found})
        self.progress = Progress(self._input.num_rows)
        for row in output.earlier_rows():
            self.progress.count_earlier(row)

    def _read_input(self, task: Task, config: EngineConfig) -> Input:
        if (kind := task.source.info().type) == FileType.NotFound:
            raise SetupError(f"{task.source} does not exist.")
        spec = config.read_spec()
        if task.prompt is None:
            if kind == FileType.Directory:
                raise SetupError(f"{task.source} is a folder, so give the question for each page with --prompt.")
            if task.dpi:
                raise SetupError("--dpi goes with --prompt. In a JSONL file, put dpi beside each file's data.")
            return RequestFile(task.source, self.settings)
        if spec.pooling or spec.language_model_only:
            raise SetupError("--prompt needs a model that reads images and generates text. Give a JSONL file instead.")
        if task.source.path.endswith(".jsonl"):
            raise SetupError("--prompt is for pictures and PDFs. The lines of a JSONL file have their own messages.")
        try:
            body = task.page_request()
            body.resolve(spec.adapters, self.settings)
            body.options().check(spec, body.as_chat(self.settings.max_video_frames).needs_grammar)
        except (RequestError, ApiError) as error:
            raise SetupError(f"--body is not valid. {error}") from None
        pages = self._output.manifest.get("input", {}).get("pages")
        return PageFolder(task.source, self._output.location, self.settings, spec, pages)

    @property
    def rows_left(self) -> int:
        return self.progress.total - self.progress.done

    def rows(self) -> Iterator[Row]:
        """Those that are not yet written."""
        return (row for row in self._input.rows() if not self._output.is_done(row.number))

    def write(self, arrivals: "Arrivals") -> None:
        """Writes all the answers. After an error or an interruption, it still writes those that have arrived."""
        progress, lines, written_at, shown_at = self.progress, [], 0.0, 0.0
        progress.start_clock()
        try:
            for answered in arrivals:
                if answered:
                    lines.append(answered.line)
                    progress.count(json.loads(answered.line), answered.pages)
                now = progress.seconds
                if lines and now - written_at >= min(max(_WRITE_SECONDS[0], now / 20), _WRITE_SECONDS[1]):
                    part, lines, written_at = lines, [], now  # first, so that an interruption cannot write them twice
                    self._output.write(part)
                if now - shown_at >= _PROGRESS_SECONDS:
                    shown_at = now
                    progress.show()
        finally:
            if lines:
                self._output.write(lines)


class Arrivals:
    """Takes answers on a thread of its own, from now on. Iterating gives them, and None after each quiet second."""

    def __init__(self, answers: Iterable[Answered]) -> None:
        self._queue: queue.SimpleQueue[Answered | Exception] = queue.SimpleQueue()
        threading.Thread(target=self._take, args=(answers,), daemon=True).start()

    def _take(self, answers: Iterable[Answered]) -> None:
        try:
            for answered in answers:
                self._queue.put(answered)
            self._queue.put(StopIteration())
        except Exception as error:
            self._queue.put(error)

    def __iter__(self) -> "Arrivals":
        return self

    def __next__(self) -> Answered | None:
        with suppress(queue.Empty):
            if isinstance(item := self._queue.get(timeout=1), Exception):
                raise item
            return item
        return None
