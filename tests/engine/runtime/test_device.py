import pytest
import torch

from engine.errors import SetupError
from engine.runtime.device import use_gpu

BUILT_FOR = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]  # torch 2.11's default wheel


@pytest.fixture
def card(monkeypatch):
    def pretend(capability, built=BUILT_FOR):
        answers = {"init": None, "get_device_capability": capability, "get_arch_list": built, "current_device": 0}
        for name, answer in (answers | {"get_device_name": "card"}).items():
            monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return pretend


@pytest.mark.parametrize(
    ("capability", "built"), [((8, 9), BUILT_FOR), ((12, 1), BUILT_FOR), ((13, 0), ["compute_90"])]
)
def test_a_later_card_runs_its_generations_code(card, capability, built):
    card(capability, built)
    assert use_gpu() == torch.device("cuda", 0)


def test_a_v100_is_refused_with_the_reason(card):
    card((7, 0))
    with pytest.raises(SetupError, match="is sm_70, and this torch is built for sm_75"):
        use_gpu()


def test_an_old_driver_is_explained(card, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(SetupError, match=r"too old \(found version 12020\)\. This torch is built for CUDA 13\.0"):
        use_gpu()
