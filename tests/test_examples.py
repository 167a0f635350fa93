"""Each script in examples/, run against the demo's toy model."""

import json
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from engine.local import Engine, EngineConfig
from scripts.demo_model.scenes import unseen_examples
from tests.support.api import local_api
from tests.support.responses import answering, json_call

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def toy():
    engine = Engine(EngineConfig(str(ROOT / "scripts/demo_model/checkpoint"), device="cpu", dtype="float32"))
    with local_api(engine, api_key="secret") as api:
        yield api


@pytest.fixture
def run(toy, monkeypatch, capsys, tmp_path):
    """Runs a script in this process, and returns the lines that it printed after drawing its files."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("OPENAI_BASE_URL", f"{toy.url}/v1")
    monkeypatch.setenv("API_KEY", "secret")

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return [line for line in capsys.readouterr().out.splitlines() if not line.startswith("Drawing ")]

    return run


def prompt_of(api):
    return b"".join(map(api.engine.tokenizer.token_bytes, api.last_request.token_ids.tolist())).decode()


def test_chat(run):
    assert run("chat.py") == ["> Where is the red circle?", "The red circle is at the top right."]


def test_two_images(run):
    assert run("two_images.py")[-1] == "The yellow square is in the second image."


@pytest.mark.parametrize(("script", "index"), [("chat.py", 0), ("two_images.py", 4)])
def test_a_users_own_files_question_and_url(run, toy, script, index, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{toy.url}/wrong")
    example = unseen_examples(5)[index]
    paths = [tmp_path / f"no suffix {n}" for n in range(len(example.images))]
    for image, path in zip(example.images, paths, strict=True):
        image.save(path, "PNG")
    assert run(script, *paths, "--question", example.question, "--base-url", f"{toy.url}/v1")[-1] == example.answer


def test_video(run, toy):
    _, *answer = run("video.py")
    assert "<|video_pad|>" in prompt_of(toy)
    assert "".join(answer)


def test_searching_pages(run, make_engine, monkeypatch):
    with local_api(make_engine(task="embed")) as api:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{api.url}/v1")
        scores, pages = zip(*map(str.split, run("search_pages.py")), strict=True)
    assert sorted(Path(page).name for page in pages) == ["one-shape.png", "three-shapes.png"]
    assert 1 >= float(scores[0]) > float(scores[1]) >= -1


def test_json_extraction(run):
    subjects = json.loads("\n".join(run("extract_json.py")))["subjects"]
    assert {tuple(subject) for subject in subjects} == {("name", "colour", "side")}


def test_tools(run, toy):
    _, call, *_ = run("tools.py")
    arguments = json.loads(call.removeprefix("zoom(").removesuffix(")"))
    assert list(arguments) == ["corner"]
    assert "<|image_pad|>" in prompt_of(toy).rpartition("<tool_response>")[2]
    assert len(toy.last_request.spans) == 2


def test_screenshot_agent(run, toy):
    assert run("screenshot_agent.py", "--max-output-tokens", 64)[1] == "screenshot({})"
    assert "<|image_pad|>" in prompt_of(toy).rpartition("<tool_response>")[2]


def test_the_screenshot_agent_sees_what_its_click_did(run, toy, tmp_path):
    Image.new("RGB", (224, 56), "white").save(screen := tmp_path / "wide.png")
    with answering(toy, json_call("screenshot", {}), json_call("click", {"x": 750, "y": 270}), "Done."):
        assert run("screenshot_agent.py", screen)[1:] == ["screenshot({})", 'click({"x": 750, "y": 270})', "Done."]
    before, after = (span.image.pixels for span in toy.last_request.spans)
    rows, columns, _ = (before != after).nonzero()
    assert (columns.mean() / after.shape[1], rows.mean() / after.shape[0]) == pytest.approx((0.75, 0.27), abs=0.02)
