from types import SimpleNamespace

import torch

from engine.parallel.progress import BlockCounter


def test_on_a_gpu_only_finished_blocks_count(monkeypatch):
    passed, made = set(), []

    class Event:
        def record(self):
            made.append(self)

        def query(self):
            return self in passed

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    progress = BlockCounter()
    for _ in range(30):
        progress.mark(SimpleNamespace(is_cuda=True))
    assert progress.finished() == 0
    passed.update(made[:2])
    assert progress.finished() == 16


def test_on_a_cpu_a_block_has_ended_when_it_is_marked():
    progress = BlockCounter()
    progress.mark(torch.zeros(1))
    assert progress.finished() == 1
