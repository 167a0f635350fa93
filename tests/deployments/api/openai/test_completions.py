import re

import openai
import pytest

from tests.support.agreement import TOLERANCE
from tests.support.chats import A, data_url, user
from tests.support.http import client_of
from tests.support.tgi import scripted

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's view of this route

CHAT = user(A, "What is this?")
TEMPLATED = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    f"<|im_start|>user\n![]({data_url(A)})What is this?<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def complete(api):
    completions = client_of(api).completions
    return lambda **fields: completions.create(**{"model": "m", "prompt": "Hello", "max_tokens": 4} | fields)


def test_a_completion_agrees_with_transformers(complete, reference):
    reply = complete(prompt=TEMPLATED, temperature=0, logprobs=2)
    [ids], [choice] = reference.generate(CHAT, max_tokens=4), reply.choices
    assert (choice.text, choice.finish_reason) == (reference.tokenizer.decode(ids, skip_special_tokens=True), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        reference.inputs(CHAT)["input_ids"].shape[1],
        4,
    )
    for own, top, row in zip(
        choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, reference.logprobs(CHAT, ids), strict=True
    ):
        assert own == pytest.approx(row.max().item(), abs=TOLERANCE)
        assert list(top.values()) == pytest.approx(row.topk(2).values.tolist(), abs=TOLERANCE)
    assert len(reply.media) == 1


def test_choices_are_numbered_prompt_by_prompt_whole_and_streamed(api, complete):
    prompts, fields = ["Hello", "The capital of"], {"n": 2, "temperature": 1, "seed": 3, "echo": True}
    whole = complete(prompt=prompts, **fields)
    texts = [choice.text for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert len(set(texts)) == 4
    assert texts == [choice.text for prompt in prompts for choice in complete(prompt=prompt, **fields).choices]
    assert all(text.startswith(prompts[index // 2]) for index, text in enumerate(texts))
    assert whole.usage.prompt_tokens == sum(len(api.engine.tokenizer.encode(prompt)) for prompt in prompts)

    *chunks, last = complete(prompt=prompts, stream=True, stream_options={"include_usage": True}, **fields)
    for index, text in enumerate(texts):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(part.text for part in parts) == text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
            whole.choices[index].finish_reason
        ]
    assert (last.choices, last.usage) == ([], whole.usage)
    api.assert_nothing_is_held()


def test_a_stop_string_is_left_out_and_offsets_follow_the_text(api, complete):
    with scripted(api, api.engine.tokenizer.encode("one 🦜 the end, or not")):
        [choice] = complete(stop=["one 🦜 x", ", or"], logprobs=0, max_tokens=50).choices
    assert (choice.text, choice.finish_reason) == ("one 🦜 the end", "stop")
    columns = choice.logprobs
    assert columns.text_offset[columns.tokens.index("t")] == choice.text.index("t")
    assert any(token.startswith("bytes:\\x") for token in columns.tokens)
    assert [list(top) for top in columns.top_logprobs] == [[token] for token in columns.tokens]


@pytest.mark.parametrize(("skip", "text"), [(None, "(1,2)"), (False, "<|box_start|>(1,2)<|box_end|>")])
def test_special_tokens(api, complete, skip, text):
    with scripted(api, api.engine.tokenizer.encode("<|box_start|>(1,2)<|box_end|><|im_end|>")):
        assert complete(max_tokens=None, extra_body={"skip_special_tokens": skip}).choices[0].text == text


@pytest.mark.parametrize(("stop", "text", "reason"), [(None, "yes, it is", "stop"), (",", "yes", "length")])
def test_a_constrained_answer_says_stop_only_if_it_is_whole(complete, stop, text, reason):
    [choice] = complete(max_tokens=20, stop=stop, extra_body={"guided_choice": ["yes, it is"]}).choices
    assert (choice.text, choice.finish_reason) == (text, reason)


def test_pixel_limits(complete):
    [image] = complete(prompt=TEMPLATED, extra_body={"mm_processor_kwargs": {"max_pixels": 56 * 84}}).media
    assert (image["processed_width"], image["processed_height"]) == (84, 28)


def test_truncate_prompt_tokens(api, complete):
    complete(prompt="one two three four", extra_body={"truncate_prompt_tokens": 2})
    assert api.last_request.token_ids.tolist() == api.engine.tokenizer.encode("one two three four")[-2:]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"echo": True, "logprobs": 0, "stream": True}, "echo"),
        ({"best_of": 3, "n": 2}, "best_of"),
        ({"n": 17}, "--max-best-of"),
        ({"prompt": ["a"] * 11, "n": 3}, "--max-client-batch-size"),
        ({"prompt": ["![](data:,)" * 33] * 2}, "--max-images"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, -2]}, "prompt[0]"),
        ({"prompt": ["fine", ""]}, "prompt[1]"),
        ({"prompt": ["fine", "![](data:,nothing)"], "stream": True}, "prompt[1] (character 0)"),
        ({"extra_body": {"typical_p": 0.1}}, "typical_p"),
    ],
)
def test_refusals_come_before_the_model_sees_anything(api, complete, fields, named):
    before = len(api.service.model.requests)
    with pytest.raises(openai.BadRequestError, match=re.escape(named)):
        complete(**fields)
    assert len(api.service.model.requests) == before


def test_leaving_a_stream_cancels_all_its_choices(api, complete):
    with complete(prompt=["a", "b"], n=2, stream=True, max_tokens=None, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    api.assert_nothing_is_held()


def test_cached_tokens_add_up_over_the_prompts(complete):
    prompts = ["x" * 40, "y" * 20]
    first, second = (complete(prompt=prompts, n=2).usage.prompt_tokens_details.cached_tokens for _ in range(2))
    assert (first, second) == (0, 32 + 16)
