"""The fields that TGI's clients read. Unlike the test against TGI's published schemas, these need no outside file.

The shapes list what `text-generation` 0.7.0 validates, and what `langchain-huggingface` 1.3.0 and LiteLLM 1.115.1 look
up. `InferenceClient` itself is no check of them, since it gives None for a field that is missing.
"""

import jsonschema
import pytest
from huggingface_hub import InferenceClient

from tests.support.tgi import events_of, http, scripted

TEXT, WHOLE, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))


def having(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def some(item):
    return {"type": "array", "items": item, "minItems": 1}


TOKEN = having(id=WHOLE, text=TEXT, logprob=NUMBER, special={"type": "boolean"})
ENDING = {"finish_reason": {"enum": ["length", "eos_token", "stop_sequence"]}, "generated_tokens": WHOLE, "seed": WHOLE}
SEQUENCE = ENDING | {"prefill": {"type": "array"}, "tokens": some(TOKEN), "top_tokens": some(some(TOKEN))}
CHAT_HEAD = {"id": TEXT, "object": TEXT, "created": WHOLE, "model": TEXT, "system_fingerprint": TEXT}
USAGE = having(prompt_tokens=WHOLE, completion_tokens=WHOLE, total_tokens=WHOLE)
HI = [{"role": "user", "content": "Hi"}]

# `text-generation` sends every parameter, whether it was set or not.
UNSET = "repetition_penalty frequency_penalty seed temperature top_k top_p truncate typical_p best_of grammar"
PARAMETERS = {
    **dict.fromkeys(UNSET.split()),
    **dict.fromkeys(["return_full_text", "watermark", "decoder_input_details"], False),
    **{"stop": [], "details": True, "do_sample": True, "max_new_tokens": 2, "top_n_tokens": 2},
}


def generate(api, stream, **parameters):
    return http.post(api.url, json={"inputs": "Hi", "parameters": PARAMETERS | parameters, "stream": stream})


def test_a_whole_answer_is_a_list_with_details(api):
    details = having(**SEQUENCE, best_of_sequences=some(having(generated_text=TEXT, **SEQUENCE)))
    jsonschema.validate(generate(api, False, best_of=2).json(), some(having(generated_text=TEXT, details=details)))


def test_only_a_streams_last_event_has_the_text_and_the_details(api):
    with scripted(api, api.engine.tokenizer.encode("ab")):
        first, last = events_of(generate(api, True))
    step = {"token": TOKEN, "top_tokens": some(TOKEN)}
    jsonschema.validate(first, having(**step, generated_text=NULL, details=NULL))  # LiteLLM stops at either
    jsonschema.validate(last, having(**step, generated_text={"const": "ab"}, details=having(**ENDING)))


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_has_its_message_and_type_at_the_top(api, stream):
    response = generate(api, stream, watermark=True)
    assert response.status_code == 422
    jsonschema.validate(response.json(), having(error=TEXT, error_type={"const": "validation"}))


def test_a_whole_chat(api):
    unset = dict.fromkeys(["logit_bias", "logprobs", "top_logprobs", "n", "tools", "tool_choice"])
    body = unset | {"model": "tgi", "messages": [HI[0] | {"name": None, "tool_calls": None}], "max_tokens": 2}
    choice = having(index=WHOLE, message=having(role=TEXT, content=TEXT), logprobs=NULL, finish_reason=TEXT)
    reply = http.post(f"{api.url}/v1/chat/completions", json=body).json()
    jsonschema.validate(reply, having(**CHAT_HEAD, choices=some(choice), usage=USAGE))


def test_a_streamed_chat_as_langchain_reads_it_from_the_inference_client(api):
    client, options = InferenceClient(base_url=api.url, api_key="-"), {"include_usage": True}
    *chunks, last = client.chat_completion(HI, max_tokens=2, stream=True, stream_options=options)
    jsonschema.validate(chunks, some(having(**CHAT_HEAD, choices=some(having(delta=having(content=TEXT))))))
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert chunks[-1]["choices"][0]["finish_reason"] in ("stop", "length")
    jsonschema.validate(last, having(choices={"const": []}, usage=USAGE))
