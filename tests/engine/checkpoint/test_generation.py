"""Which tokens end an answer, which template is used, and the generation config's defaults."""

import json

import pytest
from transformers import AutoModelForImageTextToText, AutoTokenizer, ProcessorMixin

from deployments.cli.verify.reference import GREEDY, Reference
from engine.checkpoint.families import read_spec
from engine.checkpoint.vocabulary import token_ids
from engine.errors import SetupError
from engine.local import Options
from engine.tokenizer import Tokenizer
from tests.support.chats import user
from tests.support.checkpoints import load

END_OF_TEXT, END_OF_TURN = 256, 258
CHAT = user("Hi")
ONLY_END_OF_TEXT = {"eos_token_id": END_OF_TEXT}
NO_END = {"eos_token_id": ...}


@pytest.mark.parametrize(
    "files",
    [
        {"generation_config": ONLY_END_OF_TEXT},
        {"generation_config": {"eos_token_id": []}},
        {"generation_config": None, "config": ONLY_END_OF_TEXT},
        {"generation_config": NO_END, "config": NO_END},
        {"generation_config": ONLY_END_OF_TEXT, "tokenizer_config": {"eos_token": "<|endoftext|>"}},
        {"generation_config": ONLY_END_OF_TEXT, "tokenizer_config": {"added_tokens_decoder": ...}},
    ],
    ids=str,
)
def test_an_answer_stops_where_the_template_ends_a_turn(changed, files):
    answer = load(changed(**files)).chat(user("Hi"), Options(max_tokens=8, logit_bias={END_OF_TURN: 100}))
    assert (answer.finish_reason, len(answer.outputs)) == ("stop", 1)


@pytest.mark.parametrize(
    ("config", "older"),
    [
        ({"eos_token": "<|box_end|>"}, {}),
        ({"eos_token": {"__type": "AddedToken", "content": "<|box_end|>"}}, {}),
        ({"eos_token": ...}, {}),
        ({"added_tokens_decoder": ...}, {"eos_token": {"content": "<|box_end|>"}}),
        ({}, {"eos_token": "<|box_end|>"}),
    ],
    ids=str,
)
def test_the_tokenizers_end_token_is_the_one_that_transformers_finds(changed, config, older):
    folder = changed(generation_config={"eos_token_id": 5}, tokenizer_config=config, special_tokens_map=older)
    assert read_spec(folder).eos_token_ids == {5, END_OF_TURN, AutoTokenizer.from_pretrained(folder).eos_token_id}


def test_qwen3_5_ends_on_both_tokens_without_a_generation_config(changed):
    folder = changed("qwen3_5", generation_config=None, config=NO_END)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["eos_token_id"] = END_OF_TEXT  # as in the published configs
    (folder / "config.json").write_text(json.dumps(config))
    assert read_spec(folder).eos_token_ids == {END_OF_TEXT, END_OF_TURN}


def test_a_template_of_another_format_adds_no_end(changed):
    plain = {"chat_template": "{{ messages[0].content }}"}
    folder = changed(
        generation_config=ONLY_END_OF_TEXT, chat_template=plain, tokenizer_config={"eos_token": "<|endoftext|>"}
    )
    assert read_spec(folder).eos_token_ids == {END_OF_TEXT}


def test_a_grammar_can_end_when_no_config_names_an_end(changed):
    folder = changed("qwen3_vl", generation_config=NO_END)
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["eos_token_id"]
    (folder / "config.json").write_text(json.dumps(config))
    answer = load(folder).chat(user("Hi"), Options(max_tokens=8, grammar='start: "ok"'))
    assert (answer.text, answer.finish_reason) == ("ok", "stop")


def test_added_tokens_in_the_older_files(changed):
    folder = changed(
        tokenizer_config={"added_tokens_decoder": ...},
        added_tokens={"<|image_pad|>": 268, "<|video_pad|>": 269, "<note>": 270},
        special_tokens_map={"extra_special_tokens": ["<|image_pad|>", "<|video_pad|>"]},
    )
    added = AutoTokenizer.from_pretrained(folder).added_tokens_decoder
    assert {i: token_ids(folder, {token.content}) for i, token in added.items()} == {i: [i] for i in range(256, 271)}


def test_each_template_gives_way_as_in_transformers(changed):
    named = [{"name": "tool_use", "template": "for tools"}, {"name": "default", "template": "the tokenizer's"}]
    folder = changed(
        processor_config={"chat_template": "the processor's"},
        chat_template={"chat_template": "the older file's"},
        tokenizer_config={"chat_template": named},
    )
    (folder / "chat_template.jinja").write_text("the newer file's")
    for name in ("processor_config.json", "chat_template.json", "chat_template.jinja"):
        assert Tokenizer(folder).render(user("Hi")) == ProcessorMixin.get_processor_dict(folder)[0]["chat_template"]
        (folder / name).unlink()
    assert Tokenizer(folder).render(user("Hi")) == AutoTokenizer.from_pretrained(folder).get_chat_template()


def test_without_a_generation_config_the_models_config_gives_the_defaults(changed):
    given = {"do_sample": True, "temperature": 0.6, "top_k": 7, "repetition_penalty": 1.2}
    folder = changed(generation_config=None, config=given)
    ours, theirs = read_spec(folder).generation, AutoModelForImageTextToText.from_pretrained(folder).generation_config
    assert (ours.temperature, ours.top_k, ours.repetition_penalty) == (0.6, 7, 1.2)
    assert (theirs.temperature, theirs.top_k, theirs.repetition_penalty) == (0.6, 7, 1.2)


def test_limits_and_bans_in_the_generation_config_act_as_in_generate(changed, reference):
    plain = reference.generate(CHAT, max_tokens=12)[0]
    for settings in (
        {"max_new_tokens": 5},
        {"suppress_tokens": [plain[0]], "max_new_tokens": 12},
        {"bad_words_ids": [[plain[1]]], "max_new_tokens": 12},
    ):
        folder = changed(generation_config=settings)
        theirs = Reference(folder)
        inputs = theirs.inputs(CHAT)
        expected = theirs.model.generate(**inputs, **GREEDY)[0, inputs["input_ids"].shape[1] :].tolist()
        assert load(folder).chat(CHAT, Options(temperature=0)).token_ids == expected != plain


def test_a_request_overrules_the_generation_config(changed):
    given = {"max_new_tokens": 5, "stop_strings": "END", "no_repeat_ngram_size": 3, "suppress_tokens": [7, 8]}
    spec = read_spec(changed(generation_config=given))

    def resolved(**options):
        rules = Options(**options).resolve(spec, room=100)
        return rules.max_tokens, rules.stop, rules.no_repeat_ngram_size, rules.logit_bias

    assert resolved() == (5, ("END",), 3, {7: -100, 8: -100})
    assert resolved(max_tokens=9, stop=[], no_repeat_ngram_size=0, logit_bias={8: 0}) == (9, (), 0, {7: -100, 8: 0})


def test_a_setting_that_is_not_applied_is_named_in_the_log(changed, caplog):
    load(changed(generation_config={"num_beams": 4, "typical_p": 1.0, "bad_words_ids": [[1, 2]]}))
    assert "have num_beams, bad_words_ids, which this server does not apply" in caplog.text


@pytest.mark.parametrize(
    ("files", "key"),
    [
        ({"generation_config": {"eos_token_id": "<|im_end|>"}}, "eos_token_id"),
        ({"generation_config": {"temperature": "0.7"}}, "temperature"),
        ({"generation_config": {"stop_strings": [1]}}, "stop_strings"),
        ({"chat_template": {"chat_template": [{"name": "rag", "template": "x"}]}}, "chat_template"),
        ({"config": {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}}, "use_sliding_window"),
        ({"config": {"transformers_weights": "../model.safetensors"}}, "transformers_weights"),
        ({"adapter_config": {"peft_type": "LORA"}}, "adapter_config.json"),
    ],
)
def test_what_is_unclear_is_named(changed, files, key):
    with pytest.raises(SetupError, match=key):
        load(changed(**files))
