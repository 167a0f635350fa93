"""`qwen2vl batch` itself, on a Ray cluster that outlives it."""

import secrets
import sys
from contextlib import contextmanager

from deployments.cli.server_process import running
from engine.local import Options
from tests.support.batches import scan, text_of, write_files, written
from tests.support.chats import png, user
from tests.support.cluster import cluster
from tests.support.http import wait_for

PAGES = 120
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextmanager
def batch(*arguments):
    with running([sys.executable, "-m", "deployments", "batch", *map(str, arguments)], 0, TOKEN) as job:
        yield job


def test_a_job_survives_its_own_death_and_that_of_a_shard(tiny, engine, tmp_path):
    files = {f"{first:03}.tif": scan(range(first, first + 40), "TIFF") for first in range(0, PAGES, 40)}
    folder, out = write_files(tmp_path / "in", files | {"bad.pdf": b"%PDF-1.7"}), tmp_path / "out"
    body = '{"max_tokens": 80, "temperature": 0, "repetition_detection": null}'
    with cluster(TOKEN) as (ray, nodes):
        nodes.add({"CPU": 2})
        flags = ["--model-id", tiny, "--dtype", "float32", "--max-batch-size", 1, "--ray-address", nodes.address()]
        arguments = [folder, out, "--prompt", "Read.", "--body", body, *flags]
        with batch(*arguments) as job:
            wait_for(lambda: written(out) or job.process.poll() is not None, 180, every=0.05)
            job.process.kill()
            before = written(out)
            assert 0 < len(before) < PAGES, job.log
        wait_for(lambda: nodes.placement_groups() == ["REMOVED"] and not ray.shards())

        with batch(*arguments) as job:
            wait_for(ray.shards, 180)  # now, since finding it is slow on a busy machine and the job is short
            [shard] = ray.shards()
            wait_for(lambda: len(written(out)) > len(before) or job.process.poll() is not None, 180, every=0.05)
            shard.kill()
            assert job.process.wait(180) == 0, job.log
            assert "The model replica failed, and will be replaced." in job.log
            assert f"This run answered {PAGES + 1 - len(before)} rows" in job.log
            assert f"All {PAGES + 1} rows are written, and 1 failed" in job.log
        assert nodes.placement_groups() == ["REMOVED"] * 2

    *pages, bad = written(out)
    assert [row["custom_id"] for row in pages] == [f"{n // 40 * 40:03}.tif#{n % 40 + 1}" for n in range(PAGES)]
    assert bad["custom_id"] == "bad.pdf"
    assert all(row in [*pages, bad] for row in before)
    options = Options(max_tokens=80, temperature=0)
    expected = engine.generate([engine.request(user(png(84, 56, n), "Read."), options) for n in range(PAGES)])
    assert [text_of(row) for row in pages] == [each.text for each in expected]
