import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from deployments.app import bundles, engine_config
from deployments.cli.local_ray import loopback_environment
from deployments.cli.parser import build_parser
from deployments.replica.shard import Shard
from deployments.settings import Settings
from deployments.settings.definition import as_flags, flag_name
from deployments.settings.sources import SERVE_VARIABLES, load_settings, read_config_file
from engine.config import EngineConfig
from engine.errors import SetupError

ROOT = Path(__file__).parents[3]


def settings(line="", environ=None, file=None):
    return load_settings(vars(build_parser().parse_args(["serve", *line.split()])), environ or {}, file or {})


def test_a_tgi_launch_line():
    given = settings(
        "--model-id Qwen/Qwen2-VL-7B-Instruct --max-input-tokens 20000 --max-batch-prefill-tokens 20000 "
        "--max-total-tokens 20001 --num-shard 2 --trust-remote-code --cuda-graphs 0"
    )
    assert (given.model_id, given.port, given.num_shard) == ("Qwen/Qwen2-VL-7B-Instruct", 3000, 2)
    assert (given.max_input_tokens, given.max_total_tokens, given.cuda_graphs) == (20000, 20001, (0,))


def test_flags_beat_the_environment_which_beats_yaml():
    environ = {"NUM_SHARD": "2", "DTYPE": "float16", "REVISION": "", "HOSTNAME": "pod-7"}
    given = settings(
        "--num-shard 1", environ, {"num_shard": 3, "dtype": "float32", "revision": "v1", "max_pixels": None}
    )
    assert (given.num_shard, given.dtype, given.revision, given.hostname) == (1, "float16", "v1", "127.0.0.1")


@pytest.mark.parametrize(("value", "expected"), [("1,2,4", (1, 2, 4)), ("1, 2", (1, 2)), ([1, 2], (1, 2)), (0, (0,))])
def test_lists(value, expected):
    assert settings(file={"cuda_graphs": value}).cuda_graphs == expected


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"file": {"num_shards": 2}}, "'num_shards'. Did you mean 'num_shard'"),
        ({"file": {"model-id": "x"}}, "Did you mean 'model_id'"),
        ({"file": {"cuda_graphs": [True]}}, "YAML key cuda_graphs"),
        ({"environ": {"DTYPE": "int4"}}, "variable DTYPE is 'int4'.*bfloat16"),
        ({"line": "--num-shard 0"}, "--num-shard is '0'"),
    ],
)
def test_a_bad_setting_names_its_source(sources, message):
    with pytest.raises(SetupError, match=message):
        settings(**sources)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid_for_ray_and_for_us(path):
    from ray.serve.schema import ServeDeploySchema

    ServeDeploySchema.model_validate(yaml.safe_load(path.read_text()))
    assert settings(file=read_config_file(path)).port == 8000
    variables = yaml.safe_load(path.read_text())["controller_options"]["runtime_env"]["env_vars"]
    assert variables.items() >= SERVE_VARIABLES.items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plain_file_of_settings(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("port: 81\r\nnum_shard: 2\r\n".encode(encoding))
    assert read_config_file(tmp_path / "a.yaml") == {"port": 81, "num_shard": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("applications: [{args: {port: 1}}]", "http_options.port"),
        ("applications: [{deployments: []}]", "serve run"),
        ("- a", "key: value"),
        ("", "no settings"),
        ("a: [", "cannot be read"),
        ("port: 1\nnum_shard: 2\n'port': 3", "the key 'port' twice, on lines 1 and 3"),
        ("applications:\n- args:\n    dtype: auto\n    dtype: float32", "'dtype' twice, on lines 3 and 4"),
        ("lora_adapters: {a: x, a: y}", "'a' twice"),
    ],
)
def test_a_file_that_cannot_be_honoured(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(SetupError, match=message):
        read_config_file(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("line", "gpus", "expected"),
    [("", 0, ("cpu", 1)), ("", 4, ("cuda", 4)), ("", 16, ("cuda", 12)), ("--device cpu", 4, ("cpu", 1))],
)
def test_all_gpus_or_one_cpu_shard(tiny, line, gpus, expected):
    given = settings(f"--model-id {tiny} {line}")
    config = engine_config(given, gpus)
    assert (config.device, config.num_shard) == expected
    reserved = bundles(given, config)
    assert sum(bundle.get("GPU", 0) for bundle in reserved) == (config.num_shard if config.device == "cuda" else 0)
    assert sum(bundle["CPU"] for bundle in reserved) < 1


def test_a_shard_sees_its_replicas_gpus_and_takes_the_one_that_ray_assigned(monkeypatch):
    def use_gpu(index):
        raise LookupError(os.environ["CUDA_VISIBLE_DEVICES"], index)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6")
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "node"))
    monkeypatch.setattr("ray.get_gpu_ids", lambda: [6])
    monkeypatch.setattr("deployments.replica.shard.configure_logging", lambda json_output: None)
    monkeypatch.setattr("engine.runtime.device.use_gpu", use_gpu)
    shard = Shard(EngineConfig("", device="cuda"), 1, json_output=False)
    gpus = ["4", shard.host()[2], "7"]
    with pytest.raises(LookupError, match=r"'4,6,7', 1"):
        shard.load(("", 0), torch.get_num_threads(), 3, gpus)


def test_ray_gets_a_private_home_and_the_users_model_cache():
    from huggingface_hub.constants import HF_HOME

    with loopback_environment() as environment:
        home = Path(environment["HOME"])
        assert home != Path.home()
        assert (home / "ray_bootstrap_config.yaml").exists()
        assert environment["HF_HOME"] == HF_HOME
    assert not home.exists()


def test_the_docs_list_every_setting():
    documented = re.findall(r"^\| `(--[a-z0-9-]+)`", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert documented == [flag_name(name) for name in Settings.model_fields]


def from_yaml(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    return load_settings({}, {}, read_config_file(tmp_path / "a.yaml"))


def test_every_default_can_be_given_as_the_docs_spell_it(tmp_path):
    rows = re.findall(r"^\| `--([a-z0-9-]+)` \| (.*?) ?\|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert len(rows) == len(Settings.model_fields)
    for flag, cell in rows:
        name, spelled = flag.replace("-", "_"), cell.split("`")[1] if cell else ""
        assert from_yaml(tmp_path, f"{name}: {spelled}") == Settings(), flag
        assert load_settings({name: spelled}, {}, {}) == Settings(), flag


@pytest.mark.parametrize(("text", "size"), [("1.5GiB", 3 * 2**29), ("2 MB", 2_000_000), ("64 kib", 65536), ("7", 7)])
def test_sizes(text, size):
    assert settings(environ={"PAYLOAD_LIMIT": text}).payload_limit == size


@pytest.mark.parametrize("text", ["1,5 GiB", "64 Mbit", "2 GiB or so", "0 MiB"])
def test_a_size_that_could_be_misread(text):
    with pytest.raises(SetupError, match="PAYLOAD_LIMIT"):
        settings(environ={"PAYLOAD_LIMIT": text})


@pytest.mark.parametrize("typed", ["123456", "0123", "0", "1_000", "1.10", "0x1F", "12:30", "no", "2026-13-01", "auto"])
def test_text_stays_as_it_was_typed(tmp_path, typed):
    text = "api_key: X\nrevision: X\nserved_model_name: X\nallowed_media_hosts:\n- X".replace("X", typed)
    given = from_yaml(tmp_path, text)
    assert given.api_key.get_secret_value() == given.revision == typed
    assert given.served_model_name == given.allowed_media_hosts == (typed,)
    assert from_yaml(tmp_path, f"lora_adapters:\n  {typed}: org/a").lora_adapters == (f"{typed}=org/a",)


def test_a_key_may_override_one_that_was_merged_in(tmp_path):
    given = from_yaml(tmp_path, "<<: {port: 1, revision: 1.10}\nport: 2")
    assert (given.port, given.revision) == (2, "1.10")


@pytest.mark.parametrize(
    "sources",
    [
        {"line": "--served-model-name a 7 c --port 1"},
        {"line": "--served-model-name a,7 c a"},
        {"line": "--served-model-name a --served-model-name=7,c"},
        {"environ": {"SERVED_MODEL_NAME": "a, 7, c"}},
        {"file": {"served_model_name": ["a", 7, "c"]}},  # as Ray reads a Serve config
    ],
)
def test_the_models_names(sources):
    assert settings(**sources).model_names == ("a", "7", "c")


@pytest.mark.parametrize("adapters", ["x=org/x,b=org/y", "b@v2"])
def test_an_adapter_cannot_have_one_of_the_models_names(adapters):
    with pytest.raises(SetupError, match=r"adapter 'b' needs another name, since --served-model-name"):
        settings(f"--served-model-name a b --lora-adapters {adapters}")


@pytest.mark.parametrize(
    "flags",
    [
        {"quantize": "none", "lora_adapters": "none", "max_pixels": "auto"},
        {"served_model_name": "my model,-b", "cuda_graphs": "1,2", "payload_limit": "1 MiB", "hostname": "[::]"},
    ],
)
def test_settings_survive_the_command_line_that_verify_makes(flags):
    environ = {"QUANTIZE": "fp8", "LORA_ADAPTERS": "a=org/a", "MAX_PIXELS": "784"}
    given = load_settings(flags, environ, {})
    assert load_settings(vars(build_parser().parse_args(["serve", *as_flags(given)])), environ, {}) == given


def test_paths_are_settled_before_ray_gets_another_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text("allowed_local_media_path: ~/pictures")
    assert settings(file=read_config_file(Path("~/a.yaml"))).allowed_local_media_path == str(tmp_path / "pictures")
    assert settings("--allowed-local-media-path pictures").allowed_local_media_path == str(tmp_path / "pictures")
    assert not settings(environ={"ALLOWED_LOCAL_MEDIA_PATH": " "}).allowed_local_media_path


def test_a_config_may_set_only_some_of_the_variables_that_serve_sets_anyway(tmp_path):
    def written(variables):
        application = {"name": "qwen2vl", "import_path": "deployments.app:build", "args": {"num_shard": 2}}
        content = {"controller_options": {"runtime_env": {"env_vars": variables}}, "applications": [application]}
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(content))
        return tmp_path / "serve.yaml"

    assert read_config_file(written({"RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1"}))["num_shard"] == 2
    with pytest.raises(SetupError, match="controller_options"):
        read_config_file(written({"OTHER": "1"}))
