"""Commands in the style of Qwen's model cards and vLLM's recipes. `vllm_serve_flags.txt` has vLLM 0.32's flags."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import constants

from deployments.cli.parser import build_parser
from deployments.settings import Settings
from deployments.settings.definition import as_flags, flag_name, to_engine_config
from deployments.settings.sources import load_settings, read_launch
from deployments.settings.tgi_flags import TGI_FLAGS
from deployments.settings.vllm_flags import SHARED_SETTINGS, VLLM_FLAGS

ALL_FLAGS = {name.replace("-", "_") for name in Path(__file__).with_name("vllm_serve_flags.txt").read_text().split()}
AS_VLLM = {"model_id": "org/m", "port": 8000, "num_shard": 1}
RERANKER = {"architectures": ["Qwen3VLForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 262144}
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
LONG_VIDEOS = {"videos_kwargs": {"size": {"longest_edge": 469762048, "shortest_edge": 4096}}}

# Each has the flags after the model, the settings that they mean, and how many of them have no effect.
COMMANDS = [
    ("", {}, 0),
    (
        """--host 0.0.0.0 --port 8001 --tensor-parallel-size 4 --mm-encoder-tp-mode data
        --limit-mm-per-prompt '{"image":2,"video":0}'""",
        {"hostname": "0.0.0.0", "port": 8001, "num_shard": 4, "max_images": 2, "max_videos": 0},
        1,
    ),
    ("--data-parallel-size 4", {"min_replicas": 4}, 0),
    ("-tp 2 -dp 4 --no-enable-expert-parallel", {"num_shard": 2, "min_replicas": 4}, 0),
    ("-tp 2 -dp 4 -ep", {"num_shard": 8}, 0),
    (
        "-dp 8 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 --enable-prefix-caching",
        {"num_shard": 8, "language_model_only": True},
        1,
    ),
    (
        """--tensor-parallel 8 --enable-expert-parallel --async-scheduling --mm-processor-cache-type shm
        --media-io-kwargs '{"video": {"num_frames": -1}}'""",
        {"num_shard": 8},
        2,
    ),
    (
        "--limit-mm-per-prompt.video 0 --gpu-memory-utilization 0.95 --max-num-seqs 128 --limit-mm-per-prompt.image=3",
        {"max_videos": 0, "max_images": 3, "cuda_memory_fraction": 0.95, "max_batch_size": 128},
        0,
    ),
    ("--dtype half --limit-mm-per-prompt image=5,video=0", {"dtype": "float16", "max_images": 5, "max_videos": 0}, 0),
    ("""--limit_mm_per_prompt '{"image": {"count": 0, "width": 512}, "audio": 0}'""", {"max_images": 0}, 1),
    (
        """--max-model-len 262144 --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder
        --kv-cache-dtype fp8_e4m3 --default-chat-template-kwargs '{"enable_thinking": false}'""",
        {
            "max_total_tokens": 262144,
            "kv_cache_dtype": "fp8_e4m3fn",
            "default_chat_template_kwargs": {"enable_thinking": False},
        },
        3,
    ),
    (
        "--max-model-len 32k --max_num_batched_tokens=2K",
        {"max_total_tokens": 32000, "max_batch_prefill_tokens": 2048},
        0,
    ),
    ("--max-model-len 25.6k", {"max_total_tokens": 25600}, 0),
    ("--max-model-len -1", {}, 0),
    ("--max-model-len auto --no-trust-remote-code --no-enable-sleep-mode", {}, 0),
    (
        """--speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}'""",
        {"speculate": 2, "speculative_method": "mtp"},
        0,
    ),
    (
        """--speculative-config '{"method":"mtp","num_speculative_tokens":3,"moe_backend":"triton"}'
        --load-format fastsafetensors --moe-backend marlin --enable-chunked-prefill --trust-remote-code""",
        {"speculate": 3, "speculative_method": "mtp", "trust_remote_code": True},
        3,
    ),
    ("-sc.method ngram --spec-tokens 4", {"speculate": 4, "speculative_method": "ngram"}, 0),
    (
        """--pipeline-parallel-size 1 --mm-processor-kwargs '{"max_pixels":1003520}' --disable-chunked-mm-input
        --guided-decoding-backend xgrammar --attention-backend ROCM_AITER_FA -O3 -cc.custom_ops+=-rms_norm""",
        {"mm_processor_kwargs": {"max_pixels": 1003520}},
        5,
    ),
    (f"--mm-processor-kwargs '{json.dumps(LONG_VIDEOS)}'", {"mm_processor_kwargs": LONG_VIDEOS}, 0),
    (f"--rope-scaling '{json.dumps(YARN)}'", {"hf_overrides": {"rope_scaling": YARN}}, 0),
    ("--hf-overrides.text_config.rope_theta 1e6", {"hf_overrides": {"text_config": {"rope_theta": 1e6}}}, 0),
    ("--runner pooling --tokenizer org/m", {"task": "pooling"}, 0),
    ("--runner pooling --convert embed", {"task": "embed"}, 0),
    ("--convert classify", {"task": "rerank"}, 0),
    ("--task score", {"task": "rerank"}, 0),
    ("""--runner pooling --pooler-config '{"task": "token_embed"}'""", {"task": "token-embed"}, 0),
    (f"--runner pooling --hf_overrides '{json.dumps(RERANKER)}'", {"task": "pooling", "hf_overrides": RERANKER}, 0),
    (
        "-q awq_marlin --enforce_eager --no-enable-prefix-caching --served-model-name a b",
        {"quantize": "awq", "cuda_graphs": (0,), "prefix_caching": False, "served_model_name": ("a", "b")},
        0,
    ),
    ("--quantization moe_wna16 --cudagraph-capture-sizes 1 2", {"cuda_graphs": (1, 2)}, 1),
    (
        """--enable-lora --lora-modules a=org/a '{"name": "b", "path": "org/b"}' --allowed-origins '["*"]'""",
        {"lora_adapters": ("a=org/a", "b=org/b"), "cors_allow_origin": ("*",)},
        1,
    ),
    (
        """--generation-config vllm --override-generation-config '{"top_k": 20}'""",
        {"override_generation_config": NEUTRAL | {"top_k": 20}},
        0,
    ),
    ("-tp 2 --num-shard 2 --max-model-len 1K --max-total-tokens 1024", {"num_shard": 2, "max_total_tokens": 1024}, 0),
]


@pytest.mark.parametrize(("line", "expected", "moot"), COMMANDS)
def test_a_command_starts_as_typed(launch, line, expected, moot):
    settings, logged = launch(f"org/m {line}")
    assert settings == Settings(**AS_VLLM | expected)
    assert len(logged) == moot
    assert all("no effect here" in notice or "only the count" in notice for notice in logged)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model-id org/other", "--model contradicts --model-id"),
        ("-tp 2 --num-shard 4", "--tensor-parallel-size contradicts --num-shard"),
        ("-tp 2 -dp 2 -ep --num-shard 2", "--data-parallel-size contradicts --num-shard"),
        ("--limit-mm-per-prompt.image 1 --max-images 2", "--limit-mm-per-prompt contradicts --max-images"),
        ("--no-enable-prefix-caching --prefix-caching", "--enable-prefix-caching contradicts --prefix-caching"),
        ("--enforce-eager --cudagraph-capture-sizes 1", "--enforce-eager contradicts --cudagraph-capture-sizes"),
        ("--runner generate --convert embed", "--runner contradicts --convert"),
        ("--runner pooling --task generate", "--runner contradicts --task"),
        ("-sc.method mtp --spec-method ngram", "--spec-method contradicts --speculative-config"),
        ("--gpu-memory-utilization 2", "--gpu-memory-utilization is not valid.*less than or equal to 1"),
        ("--max-model-len 1.5K", "--max-model-len is not valid"),
        ("-tp 0", "--tensor-parallel-size is not valid"),
        ("--hf-overrides [1]", "--hf-overrides is .*JSON object"),
        ("--limit-mm-per-prompt 5", "--limit-mm-per-prompt is not valid.*JSON object"),
        ("--limit-mm-per-prompt images=5", "cannot have 'images' here. These work: image, video"),
        ("-q gguf", "cannot have 'gguf' here"),
        ("-sc.method eagle3 -sc.model org/draft", "cannot have 'eagle3' here"),
        ("-sc.method mtp -sc.model org/draft", "cannot name a draft model"),
        ("--pooler-config.pooling_type MEAN", "cannot set pooling_type"),
        ("--media-io-kwargs.image.rgba_background_color [0,0,0]", "cannot have 'image.rgba_background_color'"),
        ("--attention-backend tritn", "--attention-backend is 'tritn'"),
        ("--chat-template missing.jinja", "--chat-template is 'missing.jinja': should be a Jinja template"),
        ("-pp 2 --load-format dummy --ssl-keyfile k", "(?s)--pipeline.* cannot be used.*--load-format.*--ssl-keyfile"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_own_name(launch, line, message):
    with pytest.raises(SystemExit, match=message):
        launch(f"org/m {line}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("org/m --limit-mm-per-prompt.video --port 1", "expected a value"),
        ("org/m --hf-overrides {} --hf-overrides.a 1", "either whole or key by key"),
        ("org/m --max-num 1", "unrecognized arguments: --max-num"),
        ("--port 1 org/m", "Give the model first"),
    ],
)
def test_a_line_that_cannot_be_read(launch, capsys, line, message):
    with pytest.raises(SystemExit):
        launch(line)
    assert message in capsys.readouterr().err


def test_every_flag_of_vllms_works_or_says_why_not():
    assert ALL_FLAGS - {*VLLM_FLAGS, *SHARED_SETTINGS, *TGI_FLAGS} == {"config"}
    assert set(Settings.model_fields) >= SHARED_SETTINGS
    parser = build_parser()
    for outcome, says in (("notice", "has no effect here"), ("refused", "cannot be used")):
        flags = {name: flag for name, flag in VLLM_FLAGS.items() if flag.outcome == outcome}
        words = [w for name, flag in flags.items() for w in (flag_name(name), *["77"] * (flag.takes != "nothing"))]
        try:
            settings, said, _ = read_launch(vars(parser.parse_args(["serve", *words])), {}, {})
        except Exception as error:
            settings, said = None, str(error).splitlines()
        assert settings == (Settings() if outcome == "notice" else None)
        assert said == [f"{flag_name(name)} {says}. {flag.reason}" for name, flag in flags.items()]


def test_the_migration_page_names_every_flag_that_works():
    page = (Path(__file__).parents[3] / "docs/migration.md").read_text().partition("## From vLLM")[2]
    works = {name for name, flag in VLLM_FLAGS.items() if flag.outcome == "works"}
    assert set(map(flag_name, works)) - set(re.findall(r"--[a-z-]+", page)) == set()


@pytest.mark.parametrize("command", ["plan", "verify"])
def test_the_other_commands_take_the_same_flags(command):
    words = [command, "org/m", "-tp", "2", "--max_model_len", "1K", *["--gpu", "L4"] * (command == "plan")]
    settings = read_launch(vars(build_parser().parse_args(words)), {}, {}).settings
    assert settings == Settings(**AS_VLLM | {"num_shard": 2, "max_total_tokens": 1024})


def test_vllms_defaults_hold_only_for_its_style_and_yield_to_every_source(launch):
    assert launch("--model-id org/m --max-num-seqs 2")[0] == Settings(model_id="org/m", max_batch_size=2)
    assert launch("--model org/m")[0] == Settings(**AS_VLLM)
    assert launch("org/m", PORT="81", NUM_SHARD="auto")[0] == Settings(model_id="org/m", port=81)


def test_stray_variables_do_nothing(launch):
    names = [*VLLM_FLAGS, "task", "chat_template", "language_model_only", "hf_overrides", "mm_processor_kwargs"]
    assert launch(**{name.upper(): "1" for name in names}) == (Settings(), [])
    assert "clients need no key" in launch(VLLM_API_KEY="k")[1][0]


def test_vllms_yaml_file(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "restored afterwards")
    (tmp_path / "vllm.yaml").write_text(
        f"""
        model: org/m
        tensor-parallel-size: 2
        max_model_len: 32K
        api-key: 0123
        dtype: half
        uvicorn-log-level: info
        enable-prefix-caching: false
        limit-mm-per-prompt: {{video: 0}}
        hf-overrides: {{text_config: {{rope_theta: 10}}}}
        download-dir: {tmp_path}
        """
    )
    settings, logged = launch(f"--config {tmp_path}/vllm.yaml -tp 4")
    expected = {"num_shard": 4, "max_total_tokens": 32768, "api_key": "0123", "dtype": "float16", "max_videos": 0}
    expected |= {"prefix_caching": False, "hf_overrides": '{"text_config": {"rope_theta": 10}}'}
    assert settings == Settings(**AS_VLLM | expected)
    assert [notice.partition(" has")[0] for notice in logged] == ["The YAML key uvicorn_log_level"]
    assert str(tmp_path) == constants.HF_HUB_CACHE


def test_a_template_is_read_once_and_the_new_settings_reach_every_process(launch, tmp_path):
    (file := tmp_path / "t.jinja").write_text(template := " {{ messages }}\n")
    settings, _ = launch(f"org/m --chat-template {file} --hf-overrides.a 1 --limit-mm-per-prompt image=0,video=0")
    file.unlink()
    config = to_engine_config(settings, "cpu", 1)
    assert (config.chat_template, config.hf_overrides, config.language_model_only) == (template, '{"a": 1}', True)
    assert load_settings(vars(build_parser().parse_args(["serve", *as_flags(settings)])), {}, {}) == settings


def test_help_lists_ours_and_points_to_the_page(launch, capsys):
    with pytest.raises(SystemExit):
        launch("--help")
    text = capsys.readouterr().out
    assert text.index("--num-shard") < text.index("vLLM's flags")
    assert "--tensor-parallel-size" not in text
