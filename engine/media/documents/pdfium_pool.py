"""The processes that run PDFium, which is not thread-safe, and which a file can hang or crash."""

import atexit
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from engine.media.documents.document import Document

MAX_PROCESSES = max(2, min(8, os.cpu_count() or 1))
_PROGRAM = Path(__file__).with_name("pdfium_program.py")
_KEPT_FILES, _KEPT_BYTES = 8, 256 * 2**20  # what a process keeps open, besides the file that it is working on
_WATCH_SECONDS = 0.02


class Failure(Exception):
    """Completes the sentence "The PDF at ... "."""


class _Died(Failure):
    """The process crashed or grew too large, which may also be due to the files that it read earlier."""


class Reply(NamedTuple):
    value: Any
    payload: memoryview


class _Process:
    def __init__(self) -> None:
        import psutil  # `scripts/gpu-check` runs on machines without it

        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        with theirs:
            command = [sys.executable, "-P", str(_PROGRAM), str(theirs.fileno())]
            # It ends when its input closes. A session of its own spares it a Ctrl-C, so that open requests can finish.
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._usage, self._keys = psutil.Process(self._child.pid), itertools.count()
        self.files: WeakKeyDictionary[Document, int] = WeakKeyDictionary()  # the least recently used comes first
        self.ended = False
        try:
            self._read(1)  # so that its start does not count as a file's time
        except EOFError:
            self.end()
            raise RuntimeError("The process that reads PDFs did not start. Its own error is in the log.") from None

    def call(self, file: Document, call: list[Any], size: int, wanted: Callable[[], bool]) -> Reply:
        new = b"" if file in self.files else file.data
        kept = self._keep(file)
        try:
            message = {"call": call, "keep": list(kept.values()), "file": kept[file], "new_bytes": len(new)}
            self._socket.sendall(json.dumps(message).encode() + b"\n")
            if new:
                self._socket.sendall(new)
            # PDFium copies each stream that it reads, so a file may be in memory twice.
            self._watch(file, size + 2 * sum(len(each.data) for each in kept), wanted)
            reply = json.loads(bytes(self._read(int.from_bytes(self._read(8)))))
            payload = self._read(0 if "problem" in reply else size)
        except (EOFError, ConnectionError):
            self.end()
            raise _Died("crashed the renderer, so the file is probably damaged") from None
        except BaseException:
            self.end()
            raise
        if "problem" in reply:
            del self.files[file]  # it may not have opened
            raise Failure(reply["problem"])
        return Reply(reply["value"], payload)

    def _keep(self, file: Document) -> dict[Document, int]:
        """Chooses the files that stay open. Those that nothing here refers to any more have already dropped out."""
        key, others = self.files.pop(file, None) or 1 + next(self._keys), list(self.files.items())[-_KEPT_FILES:]
        while sum(len(each.data) for each, _ in others) > _KEPT_BYTES:
            del others[0]
        self.files = WeakKeyDictionary(kept := dict([*others, (file, key)]))
        return kept

    def _watch(self, file: Document, exempt_bytes: int, wanted: Callable[[], bool]) -> None:
        """Waits for the reply. Memory is watched and not capped, since PDFium omits a picture that it cannot fit."""
        seconds, memory = file.policy.max_render_seconds, file.policy.max_render_bytes
        deadline = time.monotonic() + seconds
        while not wait([self._socket], _WATCH_SECONDS):
            if not wanted():
                raise Failure("is no longer wanted")
            if time.monotonic() > deadline:
                raise Failure(f"was not read within the limit of {seconds:g} seconds (--max-render-seconds)")
            if self._memory() > memory + exempt_bytes:
                raise _Died(f"needs more memory than the limit of {memory} bytes (--max-render-bytes)")

    def _memory(self) -> int:
        import psutil

        try:
            return self._usage.memory_info().rss
        except psutil.NoSuchProcess:
            raise EOFError from None

    def _read(self, size: int) -> memoryview:
        """Usually in one system call, since each one has to wait for the interpreter's lock afterwards."""
        whole = rest = memoryview(bytearray(size))
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return whole

    def end(self) -> None:
        self.ended = True
        with self._socket, self._child:
            self._child.kill()


class Pool:
    """A process starts when all the others are busy, and lasts until it fails or this one ends."""

    def __init__(self, size: int) -> None:
        self._turns, self._lock = threading.Semaphore(size), threading.Lock()
        self._idle: list[_Process] = []

    def call(self, file: Document, *call: Any, size: int = 0, wanted: Callable[[], bool] = lambda: True) -> Reply:
        """Calls a function of `pdfium_program` by its name. `size` is that of the payload that it returns."""
        with self._turns:
            if process := self._take(file):
                try:
                    return self._run(process, file, list(call), size, wanted)
                except _Died:
                    pass  # only a new process can show that this file is to blame
            return self._run(_Process(), file, list(call), size, wanted)

    def _take(self, file: Document) -> _Process | None:
        with self._lock:
            if process := max(reversed(self._idle), key=lambda each: file in each.files, default=None):
                self._idle.remove(process)
            return process

    def _run(self, process: _Process, *arguments: Any) -> Reply:
        try:
            return process.call(*arguments)
        finally:
            if not process.ended:
                with self._lock:
                    self._idle.append(process)

    def close(self) -> None:
        """Ends the idle processes. The pool can still be used."""
        with self._lock:
            while self._idle:
                self._idle.pop().end()


_pools: dict[tuple[int, int], Pool] = {}


def pool(most: int = MAX_PROCESSES) -> Pool:
    """This process's own. A forked process must not talk to its parent's."""
    size = min(most, MAX_PROCESSES)
    return _pools.setdefault((os.getpid(), size), Pool(size))


@atexit.register
def _close_pools() -> None:
    for _, size in list(_pools):
        pool(size).close()
