"""A batch job from its input to its output folder, with the rows answered in this process."""

import asyncio
import json
import random
import shutil
from dataclasses import fields

import httpx
import pytest
from openai.types.chat import ChatCompletion
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from deployments.batch.answers import Answered, Answerer, Task, Unavailable
from deployments.batch.cluster import for_hardware
from deployments.batch.job import SHAPING_SETTINGS, Job
from deployments.batch.output import OutputFolder
from deployments.batch.pipeline import until_all_are_answered
from deployments.batch.rows import Page, output_line
from deployments.batch.storage import Location
from deployments.cli.parser import build_parser
from deployments.ingress.errors import unavailable
from deployments.ingress.service import Service
from deployments.settings import Settings
from deployments.telemetry.metrics import Tally
from deployments.telemetry.requests import RequestObserver
from engine.config import EngineConfig
from engine.errors import SetupError
from scripts.models.standin import write_standin
from tests.support.api import LocalModel
from tests.support.batches import chat_line, scan, text_of, write_files, written
from tests.support.chats import data_url, image_part, png
from tests.support.hub import using_a_mock_hub

GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": True}


@pytest.fixture
def run(tiny, engine, tmp_path):
    """Runs a job, or the first `most` of its rows, into tmp_path/out."""

    async def answer(job, rows, model):
        await model.listen("127.0.0.1")
        service = Service(job.settings, engine.spec, engine.tokenizer, model, RequestObserver(Tally()))
        return await asyncio.gather(*map(Answerer(service, job.task).answer, rows))

    def run(source, prompt=None, body=None, dpi=None, most=None, model=None, out=None, **settings):
        with OutputFolder(out or Location.of(str(tmp_path / "out"))) as output:
            task = Task(Location.of(str(source)), body or {}, prompt, dpi)
            job = Job(Settings(model_id=str(tiny), **settings), task, output)
            job.asked = list(job.rows())[:most]
            job.write(asyncio.run(answer(job, job.asked, model or LocalModel(engine))))
        return job

    return run


@pytest.fixture
def lines(tmp_path):
    def lines(*texts, ending="\n", encoding="utf-8"):
        (tmp_path / "in.jsonl").write_bytes(ending.join(texts).encode(encoding))
        return tmp_path / "in.jsonl"

    return lines


def served(api, url, body):
    return httpx.post(api.url + url, json=body, timeout=60).raise_for_status().json()


def test_each_page_gets_the_answer_that_the_server_gives(run, api, tmp_path):
    files = {"a.pdf": scan([1, 2]), "deep/er/b é.tif": scan([3, 4], "TIFF"), "c.png": png(84, 56, 5)}
    job = run(write_files(tmp_path / "in", files | {".DS_Store": b"x"}), "Read it.", GREEDY)

    rows = written(tmp_path / "out")
    ids = ["a.pdf#1", "a.pdf#2", "c.png#1", "deep/er/b é.tif#1", "deep/er/b é.tif#2"]
    assert [row["custom_id"] for row in rows] == ids
    for row in rows:
        name, page = row["custom_id"].split("#")
        part = {"type": "file", "file": {"file_data": data_url(files[name]), "pages": page}}
        content = [part, {"type": "text", "text": "Read it."}]
        expected = served(api, "/v1/chat/completions", GREEDY | {"messages": [{"role": "user", "content": content}]})
        reply = ChatCompletion.model_validate(row["response"]["body"])
        assert (row["error"], row["response"]["status_code"]) == (None, 200)
        assert reply.media == expected["media"]
        logprobs = [token["logprob"] for token in expected["choices"][0]["logprobs"]["content"]]
        assert [token.logprob for token in reply.choices[0].logprobs.content] == pytest.approx(logprobs, abs=1e-4)
    assert "All 5 rows are written, and 0 failed. 5 answers were cut short (length: 5)." in job.progress.summary()


def test_the_marker_places_the_page_and_the_body_may_add_messages_and_sizes(run, api, tmp_path):
    system = {"role": "system", "content": "Be brief."}
    body = GREEDY | {"messages": [system], "mm_processor_kwargs": {"max_pixels": 4 * 784}, "return_token_ids": True}
    run(write_files(tmp_path / "in", {"c.png": png(280, 280)}) / "c.png", "Before <image> after", body)

    [row] = written(tmp_path / "out")
    content = [
        {"type": "text", "text": "Before "},
        image_part(data_url(png(280, 280))),
        {"type": "text", "text": " after"},
    ]
    expected = served(api, "/v1/chat/completions", body | {"messages": [system, {"role": "user", "content": content}]})
    assert row["custom_id"] == "c.png#1"
    assert row["response"]["body"]["prompt_token_ids"] == expected["prompt_token_ids"]
    assert row["response"]["body"]["media"][0]["tokens"] == 4


def test_dpi_sets_the_size_of_a_pdfs_pages(run, tmp_path):
    run(write_files(tmp_path / "in", {"a.pdf": scan([1])}), "Read.", GREEDY, dpi=300)
    [page] = written(tmp_path / "out")[0]["response"]["body"]["media"]
    assert (page["processed_width"], page["processed_height"]) == (168, 112)


def test_a_bad_file_gives_an_error_row(run, tmp_path):
    files = {
        "big.png": png(280, 280),
        "cut.pdf": scan([1])[:200],
        "empty.png": b"",
        "good.png": png(56, 56),
        "n.txt": b"Hi",
    }
    (write_files(tmp_path / "in", files) / "link.pdf").symlink_to("nowhere")
    (tmp_path / "in" / "loop").symlink_to(".")
    job = run(tmp_path / "in", "Read.", GREEDY, max_download_bytes=100_000)

    errors = {row["custom_id"]: row["error"] and row["error"]["message"] for row in written(tmp_path / "out")}
    assert errors.pop("good.png#1") is None
    assert list(errors) == ["big.png", "cut.pdf", "empty.png", "link.pdf", "loop", "n.txt#1"]
    assert all(name.removesuffix("#1") in message for name, message in errors.items())
    assert "--max-download-bytes" in errors["big.png"]
    assert "6 failed (invalid_request_error: 6)" in job.progress.summary()


def test_a_file_that_was_past_a_limit_does_not_make_the_input_another(run, tmp_path):
    folder = write_files(tmp_path / "in", {"a.png": png(56, 56), "big.png": png(280, 280)})
    run(folder, "Read.", GREEDY, most=1, max_download_bytes=100_000)
    run(folder, "Read.", GREEDY)
    assert "in a job of its own" in written(tmp_path / "out")[1]["error"]["message"]


def test_lines_reach_their_routes_with_the_default_body_under_their_own(run, lines, api, tmp_path):
    bodies = {
        "/v1/completions": {"prompt": "Once", "max_tokens": 3},
        "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": None, "n": 2},
    }
    requests = [
        json.dumps({"custom_id": url, "method": "POST", "url": url, "body": body}) for url, body in bodies.items()
    ]
    run(lines(*requests), body={"temperature": 0, "max_completion_tokens": 2})

    completion, response, chat = (row["response"]["body"] for row in written(tmp_path / "out"))
    expected = served(api, "/v1/completions", bodies["/v1/completions"] | {"temperature": 0})
    assert completion["choices"] == expected["choices"]
    assert response["object"] == "response"
    assert chat["usage"]["completion_tokens"] == 4


def test_a_lines_own_length_and_nulls_win_and_repairs_are_counted(run, lines, tmp_path):
    stuck = {"max_tokens": 9, "allowed_token_ids": [40]}
    asked = lines(chat_line("a", **stuck), chat_line("b", **stuck, repetition_detection=None, repetition_retries=None))
    rule = {"repetition_detection": {"max_pattern_size": 1, "min_count": 3}, "repetition_retries": 1}
    job = run(asked, body=rule | {"max_completion_tokens": 20})
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in written(tmp_path / "out")] == [3, 9]
    assert "1 answers looped" in job.progress.summary()


def test_a_bad_line_gives_an_error_row_that_names_the_cause(run, lines, tmp_path):
    good = json.loads(chat_line("good"))
    cases = {
        chat_line("first"): None,
        '{"custom_id": "cut': "Line 2 is not valid JSON",
        "[1]": "must be a JSON object",
        chat_line("first", "Again"): "the same custom_id as line 1",
        chat_line(None): "has no custom_id",
        json.dumps(good | {"custom_id": "url", "url": "/v1/moderations"}): "must be one of /v1/chat/completions",
        json.dumps(good | {"custom_id": "get", "method": "GET"}): "must be POST",
        json.dumps(good | {"custom_id": "body", "body": "Hi"}): "a body that is a JSON object",
        chat_line("stream", stream=True): "stream must be false",
        chat_line("cold", temperature=-1): "temperature",
        chat_line("huge", "x" * 3000): "--payload-limit",
        chat_line("\ud800 last"): None,
    }
    run(lines(*cases), payload_limit=2000)

    rows = written(tmp_path / "out")
    assert [row["id"] for row in rows] == [f"batch_req_{number + 1}" for number in range(len(cases))]
    for row, cause in zip(rows, cases.values(), strict=True):
        assert cause in row["error"]["message"] if cause else row["error"] is None
        assert (row["response"]["status_code"] == 200) == (cause is None)
    assert [row["custom_id"] for row in rows[-3:]] == ["cold", None, "\ud800 last"]


def test_a_file_from_windows_gives_the_same_answers(run, lines, tmp_path):
    run(lines(chat_line("a"), chat_line("b", "Bye")))
    clean = [text_of(row) for row in written(tmp_path / "out")]
    shutil.rmtree(tmp_path / "out")
    run(lines(chat_line("a"), " ", chat_line("b", "Bye"), "", "", ending="\r\n", encoding="utf-8-sig"))
    assert [text_of(row) for row in written(tmp_path / "out")] == clean


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
def test_a_file_that_is_not_jsonl_is_refused_whole(run, lines, tmp_path, encoding):
    text = chat_line("a") + "\n" if encoding == "utf-16" else json.dumps([json.loads(chat_line("a"))], indent=1)
    with pytest.raises(SetupError, match=r"No line of .* is a request.*Line 1 is not valid JSON in UTF-8"):
        run(lines(text, encoding=encoding))
    assert not (tmp_path / "out").exists()


def test_rows_wait_for_memory_and_do_not_fail(run, lines, tmp_path):
    run(lines(*(chat_line(n) for n in range(4))), max_held_bytes=2**20)
    assert [row["error"] for row in written(tmp_path / "out")] == [None] * 4


def test_a_lost_model_stops_the_job_and_writes_no_error_row(run, lines, engine, tmp_path):
    class Lost(LocalModel):
        async def limits(self):
            raise unavailable("No model replica was ready.")

    with pytest.raises(Unavailable, match="No model replica"):
        run(lines(chat_line("a")), model=Lost(engine))
    assert written(tmp_path / "out") == []


def test_a_job_goes_on_from_what_is_written(run, tmp_path):
    folder = write_files(tmp_path / "in", {"a.pdf": scan([1, 2, 3]), "bad.pdf": b"%PDF-", "c.png": png(56, 56)})
    out = Location.of(str(folder / "answers"))  # inside the input, where it must not be taken for more of it
    run(folder, "Read.", GREEDY, most=2, out=out)
    (folder / "answers" / ".unfinished").write_text('{"id": "batch_req_3", "cus')

    job = run(folder, "Read.", GREEDY, out=out, max_batch_size=2, num_shard=2)
    assert [row.custom_id for row in job.asked] == ["a.pdf#3", "bad.pdf", "c.png#1"]
    assert [row["id"] for row in written(folder / "answers")] == [f"batch_req_{n}" for n in range(1, 6)]
    job = run(folder, "Read.", GREEDY, out=out)
    assert job.asked == []
    assert "All 5 rows are written, and 1 failed" in job.progress.summary()


def test_every_run_uses_the_commits_of_the_first(tiny, lines, tmp_path, monkeypatch):
    settings = Settings(model_id="someone/model", lora_adapters="a=someone/model")
    task = Task(Location.of(str(lines(chat_line("a")))), {}, None, None)
    with using_a_mock_hub(monkeypatch, tmp_path / "home") as hub:
        first = hub.push("someone/model", tiny)
        for _ in range(2):
            with OutputFolder(Location.of(str(tmp_path / "out"))) as output:
                _, config = for_hardware(Job(settings, task, output).settings, gpus=0)
            assert (config.revision, config.lora_adapters) == (first, (f"a=someone/model@{first}",))
            hub.push("someone/model", tiny)


def test_version_1_of_the_folder_opens(run, lines, tiny, tmp_path):
    """The folder is spelled out here, so that no change to the code can change it too."""
    source = lines(*(f'{{"custom_id":"{name}","body":{{"messages":[]}}}}' for name in "ab"))
    digest = "8caae4d25d26f29276ad5f7ea788df57de5514fe7e6f4ae917a7214911e3ee49"
    manifest = {"format": "qwen2vl-batch", "version": 1, "settings": {"--model-id": str(tiny)}, "commit": None}
    manifest["input"] = {"sha256": digest, "rows": 2, "pages": None}
    row = '{"id": "batch_req_2", "custom_id": "b", "response": {"status_code": 200, "body": {}}, "error": null}\n'
    write_files(
        tmp_path / "out", {"_job.json": json.dumps(manifest).encode(), "part-000001-0a1b2c3d.jsonl": row.encode()}
    )
    assert [row.number for row in run(source).asked] == [1]

    (tmp_path / "out" / "_job.json").write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(SetupError, match="format version 2, which needs a newer release"):
        run(source)


def test_a_folder_from_other_input_or_settings_is_refused(run, tmp_path):
    folder = write_files(tmp_path / "in", {"a.png": png(56, 56), "b.png": png(56, 56, 1)})
    run(folder, "Read.", GREEDY, most=1)
    for change, cause in [
        ({"prompt": "Say."}, '--prompt was "Read.", and is now "Say."'),
        ({"body": GREEDY | {"max_tokens": 5}}, "--body was"),
        ({"dpi": 72}, "--dpi was not given, and is now 72"),
        ({"max_pixels": 10_000}, "--max-pixels was not given"),
    ]:
        with pytest.raises(SetupError, match=cause):
            run(folder, **{"prompt": "Read.", "body": GREEDY} | change)
    for files in ({"b.png": png(56, 56, 2)}, {"b.png": png(56, 56, 1), "c.png": png(56, 56)}):
        with pytest.raises(SetupError, match="made from other input"):
            run(write_files(folder, files), "Read.", GREEDY)
    assert len(written(tmp_path / "out")) == 1


def test_a_model_that_was_trained_further_in_its_folder_is_refused(tiny, lines, tmp_path):
    model, task = shutil.copytree(tiny, tmp_path / "model"), Task(Location.of(str(lines(chat_line("a")))))

    def start():
        with OutputFolder(Location.of(str(tmp_path / "out"))) as output:
            Job(Settings(model_id=str(model)), task, output)

    start()
    (model / "README.md").write_text("Notes.")
    start()
    write_standin("tiny", model, seed=1)
    with pytest.raises(SetupError, match="other files of the model"):
        start()


def test_every_engine_setting_is_known_to_shape_answers_or_not():
    harmless = """device num_shard attention_backend cuda_graphs cuda_memory_fraction max_batch_prefill_tokens
    max_batch_total_tokens max_batch_size speculate speculative_method prefix_caching max_cached_image_tokens
    max_recurrent_states allow_runtime_lora_updating max_loras max_lora_rank""".split()
    assert {field.name for field in fields(EngineConfig)} - set(SHAPING_SETTINGS) == set(harmless)
    assert set(SHAPING_SETTINGS) <= Settings.model_fields.keys()


def test_mistakes_are_refused_before_the_output_is_touched(run, lines, tmp_path):
    folder = write_files(tmp_path / "in", {"a.png": png(56, 56)})
    (tmp_path / "none").mkdir()
    for arguments, cause in [
        ((tmp_path / "missing", "Read."), "does not exist"),
        ((tmp_path / "none", "Read."), "holds no files"),
        ((folder,), "--prompt"),
        ((lines(chat_line("a")), "Read."), "--prompt is for pictures"),
        ((folder, "Read.", {"temperature": -1}), "--body is not valid.*temperature"),
        ((folder, "Read.", {"max_token": 4}), "Did you mean max_tokens"),
        ((folder, "Read.", {"stream": True}), "stream must be false"),
    ]:
        with pytest.raises(SetupError, match=cause):
            run(*arguments)
    assert not (tmp_path / "out").exists()
    with pytest.raises(SetupError, match=r"holds files, but no _job\.json"):
        run(folder, "Read.", out=Location.of(str(folder)))


def test_two_runs_never_write_together(tmp_path):
    job = {"settings": {}, "input": {"sha256": ""}}
    with OutputFolder(disk := Location.of(str(tmp_path / "disk"))) as first, OutputFolder(disk) as second:
        first.claim(job)
        with pytest.raises(SetupError, match="Another job is writing"):
            second.claim(job)

    (tmp_path / "bucket").mkdir()
    bucket = Location(SubTreeFileSystem(str(tmp_path), LocalFileSystem()), "bucket")  # it takes the path without locks
    with OutputFolder(bucket) as first, OutputFolder(bucket) as second:
        first.claim(job)
        second.claim(job)
        with pytest.raises(SetupError, match="taken over"):
            first.write([output_line(1, "a", 200, {})])
        second.write([output_line(1, "a", 200, {})])
    assert len(written(tmp_path / "bucket")) == 1


@pytest.mark.parametrize("seed", range(20))
def test_only_a_row_that_ends_its_worker_fails(seed):
    rng = random.Random(seed)
    rows = [Page(n, f"{n}.png", 1, 1, 1) for n in range(1, rng.randint(2, 200))]
    deadly = set(rng.sample(rows, min(len(rows), seed % 3)))

    def run(some, at_once, block_size):
        for start in range(0, len(some), at_once):
            together, before = some[start : start + at_once], some[max(0, start - at_once) : start]
            if not deadly.intersection(before + together):  # the next rows may be sent to the dead worker
                answers = [Answered(output_line(row.number, row.custom_id, 200, {}), 1) for row in together]
                yield from answers + answers[:1]  # Ray Data may deliver a block twice

    answers = [json.loads(each.line) for each in until_all_are_answered(rows, run, 64, Task(None))]
    assert sorted(row["custom_id"] for row in answers) == sorted(row.custom_id for row in rows)
    assert {row["custom_id"] for row in answers if row["error"]} == {row.custom_id for row in deadly}


@pytest.mark.parametrize(
    ("given", "gpus", "replicas", "shards"),
    [({}, 8, 8, 1), ({"num_shard": 2}, 7, 3, 2), ({"max_replicas": 16}, 8, 16, 1), ({"device": "cpu"}, 8, 1, 1)],
)
def test_all_the_gpus_are_used(tiny, given, gpus, replicas, shards):
    settings, config = for_hardware(Settings(model_id=str(tiny), **given), gpus)
    assert (settings.replicas, settings.ingress_replicas[1], config.num_shard) == ((replicas,) * 2, replicas, shards)


def test_the_command_takes_its_paths_and_the_flags_of_serve():
    args = build_parser().parse_args("batch in out --model m -tp 2 --body.max_tokens 9 --prompt Read".split())
    assert (args.input, args.output, args.model, args.body) == ("in", "out", "m", {"max_tokens": 9})
