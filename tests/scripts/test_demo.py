import subprocess
import sys

from engine.local import Engine, EngineConfig
from scripts.demo_model.score import score
from scripts.run_demo import TOY
from tests.support.api import local_api


def test_the_demo_answers_its_questions():
    ended = subprocess.run([sys.executable, "-m", "scripts.run_demo"], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    for expected in ("2 cpu shard(s)", "There are three shapes.", "The square is blue.", "is at the top right."):
        assert expected in ended.stdout


def test_the_toy_is_small_and_scores_95_percent_on_unseen_scenes():
    assert sum(path.stat().st_size for path in TOY.iterdir()) <= 5_000_000
    with local_api(Engine(EngineConfig(str(TOY)))) as api:
        assert min(score(api.url, count=500, seed=11).values()) >= 0.95
