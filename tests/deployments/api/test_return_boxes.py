"""`return_boxes` and a loop's ending, in all three chat formats, whole and streamed, through their real clients."""

import base64

import anthropic
import PIL.Image
import pytest

from tests.support.api import local_api
from tests.support.chats import data_url, image_part, noise, png, saved, user
from tests.support.checkpoints import load
from tests.support.http import client_of
from tests.support.responses import json_call, respond
from tests.support.steering import wanting
from tests.support.tgi import http
from tests.support.xml_templates import OURS, with_template, written

WIDE, TALL = png(200, 100), png(60, 300)
CAT = "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,200),(500,900)<|box_end|>"
CLICK = {"type": "object", "properties": {"action": {"type": "string"}, "coordinate": {"type": "array"}}}
LOOP = {"repetition_detection": {"max_pattern_size": 8, "min_count": 4}}


def chat(api, stream, files, tool=None, **fields):
    """Each of these three returns the text, the calls' ids and the object that has `boxes`."""
    request = {"model": "m", "messages": [{"role": "user", "content": [image_part(data_url(f)) for f in files]}]}
    request |= {"tools": [{"type": "function", "function": {"name": "use", "parameters": tool}}]} if tool else {}
    reply = client_of(api).chat.completions.create(**request, max_tokens=200, stream=stream, extra_body=fields)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    parts = [choice.delta if stream else choice.message for choice in choices]
    ids = [call.id for part in parts for call in part.tool_calls or [] if call.id]
    return "".join(part.content or "" for part in parts), ids, choices[-1].to_dict(warnings=False)


def responses(api, stream, files, tool=None, **fields):
    content = [{"type": "input_image", "image_url": data_url(file)} for file in files]
    tools = [{"type": "function", "name": "use", "parameters": tool}] if tool else []
    reply = respond(api, stream, input=[{"role": "user", "content": content}], tools=tools, **fields)
    text = "".join(item["content"][0]["text"] for item in reply["output"] if item["type"] == "message")
    return text, [item["call_id"] for item in reply["output"] if "call_id" in item], reply


def messages(api, stream, files, tool=None, **fields):
    sources = [{"type": "base64", "media_type": "image/png", "data": base64.b64encode(f).decode()} for f in files]
    request = {"messages": [{"role": "user", "content": [{"type": "image", "source": each} for each in sources]}]}
    request |= {"model": "m", "max_tokens": 200, "extra_body": fields}
    request |= {"tools": [{"name": "use", "input_schema": tool}] if tool else []}
    client, ending = anthropic.Anthropic(base_url=api.url, api_key="-", open_telemetry=False), None
    if stream:
        with client.messages.stream(**request) as events:
            [ending] = [event.delta for event in events if event.type == "message_delta"]
            message = events.get_final_message()
    else:
        message = client.messages.create(**request)
    assert len(message.media) == len(files)
    text = "".join(block.text for block in message.content if block.type == "text")
    return text, [block.id for block in message.content if block.type == "tool_use"], (ending or message).to_dict()


formats = pytest.mark.parametrize("ask", [chat, responses, messages])
streams = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def boxes_of(api, text, files, **fields):
    with wanting(api.engine, text):
        return chat(api, False, files, return_boxes=True, **fields)[2]["boxes"]


@formats
@streams
def test_boxes_of_the_text_and_of_a_call(api, ask, stream):
    with wanting(api.engine, f"{CAT}\n" + json_call("use", {"action": "click", "coordinate": [250, 500]})):
        text, [call_id], reply = ask(api, stream, [WIDE], CLICK, return_boxes=True)
    assert text == "cat(100,200),(500,900)"
    cat = {"coordinates": [20, 20, 100, 90], "relative": [0.1, 0.2, 0.5, 0.9], "written": [100, 200, 500, 900]}
    click = {"coordinates": [50, 50], "relative": [0.25, 0.5], "written": [250, 500]}
    assert reply["boxes"] == [
        {"type": "box", "label": "cat", "image": 0, "page": None, "tool_call_id": None} | cat,
        {"type": "point", "label": "click", "image": 0, "page": None, "tool_call_id": call_id} | click,
    ]


@formats
def test_the_list_comes_only_on_request_and_follows_the_named_units_and_image(api, ask):
    with wanting(api.engine, CAT):
        assert "boxes" not in ask(api, False, [WIDE])[2]
        [box] = ask(api, False, [WIDE, TALL], return_boxes=True, box_units=2000, box_image="last")[2]["boxes"]
    assert (box["image"], box["coordinates"]) == (1, [3, 30, 15, 135])


@streams
def test_each_choice_has_its_own_boxes(api, stream):
    pattern = {"regex": r'\{"point_2d": \[[1-9]00, [1-9]00\]\}'}
    fields = {"return_boxes": True, "structured_outputs": pattern}
    content = [image_part(data_url(png(100, 100)))]
    reply = client_of(api).chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": content}],
        n=3,
        temperature=50,
        seed=0,
        stream=stream,
        extra_body=fields,
    )
    texts, points = [""] * 3, {}
    for choice in (chunk.choices[0] for chunk in reply) if stream else reply.choices:
        texts[choice.index] += (choice.delta if stream else choice.message).content
        if choice.finish_reason:
            points[choice.index] = [round(10 * value) for value in choice.boxes[0]["coordinates"]]
    assert len(set(texts)) == 3
    assert texts == [f'{{"point_2d": {points[index]}}}' for index in range(3)]


def test_qwen2_5_counts_the_pixels_that_it_saw(make_engine):
    with local_api(make_engine("qwen2_5_vl")) as api:
        resized = {"resized_width": 112, "resized_height": 56}
        [box] = boxes_of(api, '{"bbox_2d": [28, 14, 56, 56]}', [WIDE], mm_processor_kwargs=resized)
    assert box["coordinates"] == [50, 25, 100, 100]


def test_a_photo_is_measured_upright(api):
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    [box] = boxes_of(api, CAT, [saved(noise(200, 100), "JPEG", exif=exif)])
    assert box["coordinates"] == [10, 40, 50, 180]


def test_a_pdf_page_is_measured_in_points_at_any_resolution(api):
    pages = saved(noise(72, 72), "PDF", save_all=True, append_images=[noise(100, 50)], resolution=72)
    for dpi in (72, 150):
        content = [{"type": "file", "file": {"file_data": data_url(pages), "pages": "2", "dpi": dpi}}]
        [box] = boxes_of(api, CAT, [], messages=[{"role": "user", "content": content}])
        assert (box["image"], box["page"], box["coordinates"]) == (0, 2, [10, 10, 50, 45])


def test_without_a_server(engine):
    with wanting(engine, CAT):
        completion = engine.chat(user(TALL, WIDE, "Where?"))
    assert [(box.label, box.image, box.coordinates) for box in completion.boxes()] == [("cat", None, None)]
    assert completion.boxes(units=2000, image=1)[0].coordinates == [10, 10, 50, 45]


def test_a_stop_string_that_holds_text_back_moves_no_box_token(api):
    [box] = boxes_of(api, CAT, [WIDE], stop=["cat!", ")!", "<|box_end|>"])
    assert (box["label"], box["written"]) == ("cat", [100, 200, 500, 900])


def test_reasoning_has_no_boxes_and_a_call_in_xml_has(tiny, tmp_path, reference):
    call = written(reference.tokenizer, "ours", "", ("use", {"action": "click", "coordinate": [250, 500]}))
    with local_api(load(with_template(tiny, tmp_path, OURS), max_total_tokens=4096)) as api:
        [box] = boxes_of(api, f"{CAT}\n</think>\n\n{call}", [WIDE], tool=CLICK, enable_thinking=True)
    assert (box["label"], box["coordinates"]) == ("click", [50, 50])


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"box_units": "pixels"}, "box_units: Input should be a number from 1 up"),
        ({"box_units": 0}, "box_units: Input should be a number from 1 up"),
        ({"box_image": -1}, "box_image: Input should be an index from 0 up, or 'last'"),
        ({"box_image": 1, "stream": True}, "box_image is 1, but"),
        ({"box_units": 1024, "return_boxes": False}, "box_units: It needs return_boxes"),
    ],
)
def test_refusals(api, fields, problem):
    body = {"messages": [{"role": "user", "content": [image_part(data_url(WIDE))]}], "return_boxes": True}
    response = http.post(f"{api.url}/v1/chat/completions", json=body | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, next(iter(fields)))
    assert error["message"].startswith(problem)


@formats
@streams
def test_a_loop_does_not_pass_for_a_whole_answer_and_keeps_its_boxes(api, ask, stream):
    with wanting(api.engine, CAT + "ab" * 50):
        text, _, reply = ask(api, stream, [WIDE], return_boxes=True, **LOOP)
    in_its_own_terms = {
        chat: {"stop_reason": "repetition_detected"},
        responses: {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}},
        messages: {"stop_reason": "max_tokens"},
    }
    assert reply.items() >= (in_its_own_terms[ask] | {"finish_reason": "repetition"}).items()
    assert all(item["status"] == "incomplete" for item in reply.get("output", []))
    assert (text.count("ab"), len(reply["boxes"])) == (4, 1)


@formats
def test_a_whole_reply_counts_its_retries(api, ask):
    with wanting(api.engine, "ab" * 50):
        assert ask(api, False, [WIDE], repetition_retries=1, **LOOP)[2]["repetition_retries"] == 1
