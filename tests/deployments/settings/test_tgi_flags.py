import os
import re
from pathlib import Path

import pytest
from huggingface_hub import constants

from deployments.cli.local_ray import loopback_environment
from deployments.settings import Settings
from deployments.settings.definition import flag_name
from deployments.settings.tgi_flags import TGI_FLAGS

# The options of text-generation-launcher 3.3.6.
LAUNCHER = """
    model-id revision validation-workers sharded num-shard quantize speculate dtype kv-cache-dtype trust-remote-code
    max-concurrent-requests max-best-of max-stop-sequences max-top-n-tokens max-input-tokens max-input-length
    max-total-tokens waiting-served-ratio max-batch-prefill-tokens max-batch-total-tokens max-waiting-tokens
    max-batch-size cuda-graphs hostname port prometheus-port shard-uds-path master-addr master-port
    huggingface-hub-cache weights-cache-override disable-custom-kernels cuda-memory-fraction rope-scaling rope-factor
    json-output otlp-endpoint otlp-service-name cors-allow-origin api-key watermark-gamma watermark-delta ngrok
    ngrok-authtoken ngrok-edge tokenizer-config-path disable-grammar-support env max-client-batch-size lora-adapters
    usage-stats payload-limit enable-prefill-logprobs graceful-termination-timeout
""".split()


def given(outcome):
    flags = {name: flag for name, flag in TGI_FLAGS.items() if flag.outcome == outcome}
    return [(name, flag_name(name) + ("" if flag.switch else " 7")) for name, flag in flags.items()]


def test_every_launcher_flag_is_a_setting_or_in_the_table():
    names = {name.replace("-", "_") for name in LAUNCHER}
    assert set(TGI_FLAGS) == names - set(Settings.model_fields)


def test_the_migration_page_says_what_the_code_does():
    page = (Path(__file__).parents[3] / "docs/migration.md").read_text()
    rows = re.findall(r"^\| `--([a-z-]+)` \| (\w+) \| (.*?) \|$", page, re.MULTILINE)
    assert [(name, outcome.lower(), why.replace("`", "")) for name, outcome, why in rows] == [
        (flag_name(name)[2:], flag.outcome, flag.reason) for name, flag in TGI_FLAGS.items()
    ]
    same = re.search(r"^These are \[settings\].*?:\n(.*?)\n\n", page, re.MULTILINE | re.DOTALL)[1]
    assert sorted(re.findall(r"`--([a-z-]+)`", same) + [name for name, *_ in rows]) == sorted(LAUNCHER)


@pytest.mark.parametrize(("name", "line"), given("notice"))
def test_a_moot_flag_changes_nothing_and_says_so(launch, name, line):
    assert launch(line) == (Settings(), [f"{flag_name(name)} has no effect here. {TGI_FLAGS[name].reason}"])


@pytest.mark.parametrize(("name", "line"), given("refused"))
def test_a_refusal_gives_the_reason(launch, name, line):
    with pytest.raises(SystemExit, match=re.escape(f"{flag_name(name)} cannot be used. {TGI_FLAGS[name].reason}")):
        launch(line)
    with pytest.raises(SystemExit, match=f"variable {name.upper()} cannot be used"):
        launch(**{name.upper(): "true"})


def test_all_refusals_come_at_once(launch):
    with pytest.raises(SystemExit, match=r"(?s)--max-top-n-tokens is '21'.*--ngrok"):
        launch("--ngrok --max-top-n-tokens 21")


def test_what_asks_for_nothing_and_other_programs_variables_pass_in_silence(launch):
    foreign = {"MASTER_ADDR": "a", "MASTER_PORT": "1", "ENV": "production", "PROMETHEUS_PORT": "tcp://10.0.0.1:9090"}
    assert launch("--speculate 0", NGROK="false", QUANTIZE="", **foreign) == (Settings(), [])


@pytest.mark.parametrize(
    ("line", "variables", "expected"),
    [
        ("--max-input-length 99", {"MAX_INPUT_TOKENS": "5"}, {"max_input_tokens": 99}),
        ("--max-input-tokens 99", {"MAX_INPUT_LENGTH": "5"}, {"max_input_tokens": 99}),
        ("", {"MAX_INPUT_LENGTH": "99"}, {"max_input_tokens": 99}),
        ("--sharded false", {}, {"num_shard": 1}),
        ("--sharded true --num-shard 2", {}, {"num_shard": 2}),
        ("-p 80 -g 5", {}, {"port": 80, "graceful_termination_timeout": 5}),
        ("--cors-allow-origin a --cors-allow-origin b,c", {}, {"cors_allow_origin": ("a", "b", "c")}),
    ],
)
def test_flags_that_work(launch, line, variables, expected):
    assert launch(line, **variables) == (Settings(**expected), [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-input-length 5 --max-input-tokens 6", "--max-input-length contradicts --max-input-tokens"),
        ("--sharded false --num-shard 2", "--sharded contradicts --num-shard"),
        ("--sharded perhaps", "must be true or false"),
    ],
)
def test_contradictions(launch, line, message):
    with pytest.raises(SystemExit, match=message):
        launch(line)


def test_the_hub_cache_reaches_rays_processes(launch, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "restored afterwards")
    launch(f"--huggingface-hub-cache {tmp_path}")
    with loopback_environment() as environment:
        assert environment["HF_HUB_CACHE"] == os.environ["HF_HUB_CACHE"] == str(tmp_path)


def test_help_points_to_the_page_instead_of_listing_them(launch, capsys):
    with pytest.raises(SystemExit):
        launch("--help")
    text = capsys.readouterr().out
    assert "docs/migration.md" in text
    assert "--ngrok" not in text
