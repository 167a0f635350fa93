"""The output folder, which is also the job's only record of what is done. docs/batch.md describes its format.

Ray Data's own checkpoint is not used. It is a second write beside the output, and is deleted when a job succeeds.
"""

import fcntl
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from deployments.batch.rows import row_number
from deployments.batch.storage import Location
from engine.errors import SetupError

FORMAT, VERSION = "qwen2vl-batch", 1
_MANIFEST, _WRITER = "_job.json", "_writer"
_PART = re.compile(r"part-(\d+)-\w+\.jsonl")
_START_ANEW = "Give another output folder, or delete this one."


class OutputFolder(ExitStack):
    """Only one run may write to it at a time. Closing it lets the next one in."""

    def __init__(self, location: Location) -> None:
        super().__init__()
        self.location, self._run, self._last_part = location, uuid.uuid4().hex[:8], 0
        self._done = bytearray()  # by row number
        self.manifest = self._read_manifest()

    def require(self, settings: dict[str, Any]) -> None:
        """Refuses a folder whose answers were made with other settings."""
        before = self.manifest.get("settings", settings)
        for name in sorted(before.keys() | settings.keys()):
            if before.get(name) != settings.get(name):
                then, now = (json.dumps(each[name]) if name in each else "not given" for each in (before, settings))
                problem = f"{name} was {then:.200}, and is now {now:.200}"
                raise SetupError(f"{self.location} was made with other settings: {problem}. {_START_ANEW}")

    def claim(self, job: dict[str, Any]) -> None:
        """`job` is the manifest's content. After this, no other run writes here."""
        if self.location.is_local:
            Path(self.location.path).mkdir(parents=True, exist_ok=True)
            lock = self.enter_context(Path(self.location.path, _WRITER).open("a"))  # noqa: SIM115
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"Another job is writing to {self.location}.") from None
        self.manifest = self._read_manifest()  # another run may have made it while the input was read
        self.require(job["settings"])
        if self.manifest.get("input", job["input"])["sha256"] != job["input"]["sha256"]:
            problem = "was made from other input: a file has been added, removed or changed"
            raise SetupError(f"{self.location} {problem}. {_START_ANEW}")
        if self.manifest.get("fingerprint", job.get("fingerprint")) != job.get("fingerprint"):
            raise SetupError(f"{self.location} was made with other files of the model or an adapter. {_START_ANEW}")
        if not self.location.is_local:  # an object store has no locks, so the newest run takes over
            (self.location / _WRITER).write(self._run.encode())
        if not self.manifest:
            self.manifest = {"format": FORMAT, "version": VERSION, **job}
            (self.location / _MANIFEST).write(json.dumps(self.manifest).encode() + b"\n")

    def earlier_rows(self) -> Iterator[dict[str, Any]]:
        """Reads what earlier runs wrote. Afterwards those rows are done."""
        for name in self.location.files():
            if part := _PART.fullmatch(name):
                self._last_part = max(self._last_part, int(part[1]))
                for number, line in enumerate((self.location / name).read().splitlines(), 1):
                    try:
                        if line.strip() and self.mark_done(row_number(row := json.loads(line))):
                            yield row
                    except (ValueError, KeyError, TypeError, AttributeError):
                        problem = f"Line {number} of {self.location / name} is not a row of output"
                        raise SetupError(f"{problem}. Delete the line, and its row will be done again.") from None

    def is_done(self, number: int) -> bool:
        return number < len(self._done) and bool(self._done[number])

    def mark_done(self, number: int) -> bool:
        """Returns false if the row was done already."""
        if self.is_done(number):
            return False
        self._done.extend(bytes(max(0, number + 1 - len(self._done))))
        self._done[number] = True
        return True

    def write(self, lines: Sequence[str]) -> None:
        if not self.location.is_local and (self.location / _WRITER).read() != self._run.encode():
            raise SetupError(f"Another job has taken over {self.location}.")
        self._last_part += 1
        part = self.location / f"part-{self._last_part:06}-{self._run}.jsonl"
        part.write("".join(f"{line}\n" for line in lines).encode())

    def _read_manifest(self) -> dict[str, Any]:
        files = {name: size for name, size in self.location.files().items() if name != _WRITER and name[0] != "."}
        if not files:
            return {}
        try:
            manifest = json.loads((self.location / _MANIFEST).read()) if _MANIFEST in files else {}
            ours = manifest["format"] == FORMAT
        except (ValueError, KeyError, TypeError):
            ours = False
        if not ours:
            raise SetupError(f"{self.location} holds files, but no {_MANIFEST} of a batch job. Give an empty folder.")
        if manifest["version"] != VERSION:
            raise SetupError(f"{self.location} has format version {manifest['version']}, which needs a newer release.")
        return manifest
