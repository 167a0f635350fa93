"""No mistake in the settings makes the command print a secret."""

import traceback

import pytest

from deployments.cli import parser
from deployments.settings import Settings
from deployments.settings.redaction import without_secrets
from deployments.settings.sources import check_serve_args
from engine.errors import SetupError

SECRET = "90817263"


@pytest.fixture
def refusal(monkeypatch, capsys):
    """All that the command prints as it refuses to start."""
    monkeypatch.setattr(parser, "configure_logging", lambda: None)
    monkeypatch.setattr(parser, "_serve", parser._settings)

    def run(*words):
        with pytest.raises(SystemExit) as ended:
            parser.main([word.replace("KEY", SECRET) for word in words])
        return "".join(capsys.readouterr()) + str(ended.value)

    return run


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("api_key: [KEY]", "api_key is not valid"),
        ("api_key: {a: KEY}", "api_key is not valid"),
        ("api_key: 'KEY\nport: 1", "line 1, column 10"),
        ("api_key: @KEY", "line 1, column 10"),
        ("api_key: *KEY", "line 1, column 10"),
        ("api_key: !KEY", "line 1, column 10"),
        ("api_key: KEY: a", "line 1, column 18"),
        ("api_key: KEY\n\tport: 1", "line 2"),
        ("port: 1\napi_key:KEY\nspeculate: 1", "line 2"),
        ("apikey: !!int aKEY", "in quotes"),
        ("apikey: !!bool KEY", "in quotes"),
        ("api_key: KEY\x01", "control characters"),
        ("{api_key:KEY}", "Did you mean 'api_key'"),
        ("api_key: KEY\napi_key: KEY", "'api_key' twice"),
        ("port:\n  api_key: KEY", "port is not valid"),
        ("port: 80\n  api_key:KEY", "port is '80 api_key:***"),
        ("dtype: api_key=KEY", "dtype is 'api_key=***"),
        ("applications: [{args: {api_key: KEY}}]", "in the variable API_KEY"),
        ("applications: [{args: {api-key: KEY}}]", "in the variable API_KEY"),
        ("otlp_endpoint: http://me:KEY@localhost:4317", "OTEL_EXPORTER_OTLP_HEADERS"),
        ("allowed_media_hosts: [null, 'me:KEY@localhost']", "***@localhost"),
    ],
)
def test_in_a_file(refusal, tmp_path, monkeypatch, text, says):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text(text.replace("KEY", SECRET))
    printed = refusal("serve", "--config", "a.yaml")
    assert says in printed
    assert SECRET not in printed


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["serve", "--apikey", "KEY"], "unrecognized arguments: --apikey"),
        (["serve", "--hub-token=KEY"], "unrecognized arguments: --hub-token"),
        (["serve", "org/model", "--hf-token", "KEY"], "in the variable HF_TOKEN"),
        (["serve", "org/model", "--api_key", "a", "KEY"], "1 argument(s) belong to no flag"),
        (["serve", "--otlp-traces-endpoint", "me:a/KEY@localhost:4317"], "OTEL_EXPORTER_OTLP_HEADERS"),
        (["serve", "--api-key KEY"], "unrecognized arguments: --api-key"),
        (["serve", "--api-key", "a", "KEY"], "1 argument(s) belong to no flag"),
        (["--api-key", "KEY", "serve"], "invalid choice (choose from"),
        (["serve", "--port", "https://me:KEY@localhost"], "https://***@localhost"),
        (["serve", "--otlp-endpoint", "me:a/KEY@localhost:4317"], "OTEL_EXPORTER_OTLP_HEADERS"),
    ],
)
def test_in_a_flag(refusal, words, says):
    printed = refusal(*words)
    assert says in printed
    assert SECRET not in printed


def test_in_a_variable(refusal, monkeypatch):
    monkeypatch.setenv("PORT", f"tcp://me:{SECRET}@localhost:1")
    assert "PORT is 'tcp://***@localhost:1'" in refusal("serve")


def test_in_any_error_that_ends_the_command(refusal, monkeypatch):
    def fail(args):
        raise SetupError(f"Fetching https://me:p@{SECRET}@localhost/a?token={SECRET} failed.")

    monkeypatch.setattr(parser, "_serve", fail)
    assert refusal("serve") == "qwen2vl: Fetching https://***@localhost/a?token=*** failed."


def test_in_a_traceback_from_python():
    for attempt in (lambda: Settings(api_key=[SECRET]), lambda: check_serve_args({"api_key": int(SECRET)})):
        with pytest.raises((ValueError, SetupError)) as raised:
            attempt()
        assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "message",
    [
        "--lora-adapters has 'a=org/adapter@v2', but each must be NAME=PATH.",
        "The YAML key api_key is not valid: Input should be a valid string.",
        "The config has an unknown key: rope_theta.",
        "The tokenizer has no eos_token: name one.",
        "Cannot reach http://127.0.0.1:3000/v1: refused.",
    ],
)
def test_a_message_without_a_secret_is_unchanged(message):
    assert without_secrets(message) == message
