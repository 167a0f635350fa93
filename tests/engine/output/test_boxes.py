"""The notations are those of Qwen's cookbooks, and of the parsers that MinerU2.5 and Chandra publish."""

import json
import random

import pytest

from engine.checkpoint.families import read_spec
from engine.errors import RequestError
from engine.output.box_notations import Mark, marks_in_call, marks_in_text
from engine.output.boxes import Canvas

BOX, OTHER, POINT = (10, 20, 30, 40), (5, 6, 7, 8), (10, 20)


def ref(label):
    return f"<|object_ref_start|>{label}<|object_ref_end|>"


def box(numbers):
    return f"<|box_start|>{numbers}<|box_end|>"


NOTATIONS = {
    "Qwen2-VL": (
        f"{ref('a <b> cat')}{box('(10,20),(30,40)')}{box('(5, 6), (7, 8)')} and then {box('(10,20)')}",
        [(BOX, "a <b> cat"), (OTHER, "a <b> cat"), (POINT, None)],
    ),
    "two boxes between one pair of tokens": (box("(10,20),(30,40),(5,6),(7,8)"), [(BOX, None), (OTHER, None)]),
    "quad": (f"{ref('EXIT')}<|quad_start|>(10,20),(30,40),(5,6),(7,8)<|quad_end|>", [(BOX + OTHER, "EXIT")]),
    "UI-TARS": (f"Action: click(start_box='{box('(10,20)')}')", [(POINT, None)]),
    "MinerU2.5": (
        f"{box('010 020 030 040')}<|ref_start|>title<|ref_end|><|rotate_up|>\n"
        f"{box('005 006 007 008')}<|ref_start|>table<|ref_end|><|rotate_left|>",
        [(BOX, "title"), (OTHER, "table")],
    ),
    "fenced JSON": (
        'A 5" cat:\n```json\n[\n\t{"bbox_2d": [10, 20, 30, 40], "label": "a \\"}\\" \\u732b"},\n'
        '\t{"label": "nose", "point_2d": [10.5, -2]}\n]\n```',
        [(BOX, 'a "}" 猫'), ((10.5, -2), "nose")],
    ),
    "text spotting": ('[{"bbox_2d": [10, 20, 30, 40], "text_content": "Total"}]', [(BOX, "Total")]),
    "Python's quotes": ("[{'bbox_2d': [10, 20, 30, 40], 'label': 'cat'}]", [(BOX, "cat")]),
    "nested objects": (
        '{"bbox_2d": [10, 20, 30, 40], "parts": [{"label": "ear", "bbox": [5, 6, 7, 8]}], "label": "cat"}',
        [(BOX, "cat"), (OTHER, "ear")],
    ),
    "lists in lists": (
        '[{"bbox_2d": [[10, 20, 30, 40], [5, 6, 7, 8]]}, {"bbox": [[5, 6], [7, 8]]}, {"point_2d": [[10, 20], [1, 2]]}]',
        [(BOX, None), (OTHER, None), (OTHER, None), (POINT, None), ((1, 2), None)],
    ),
    "braces left out": (
        '{"bbox_2d": [10, 20, 30, 40], "label": "a", "bbox_2d": [5, 6, 7, 8], "label": "b"}',
        [(BOX, "a"), (OTHER, "b")],
    ),
    "after a prefill": (
        '"point_2d": [10, 20], "label": "a"}, {"point_2d": [1, 2], "label": "b"}]',
        [(POINT, "a"), ((1, 2), "b")],
    ),
    "half a character": ('{"point_2d": [10, 20], "label": "\\ud83d"}', [(POINT, "?")]),
    "points in XML": (
        '```xml\n<points x1="10" y1="20" x2="1.5" y2="2" alt="eyes">the eyes</points>\n```<point x="3" y="4" alt="a"/>',
        [(POINT, "the eyes"), ((1.5, 2), "the eyes"), ((3, 4), "a")],
    ),
    "QwenVL HTML": (
        '```html\n<html><body>\n<h2 data-bbox="10 20 30 40">Title</h2> \n'
        ' <div class="image" data-bbox="5 6 7 8"><img data-bbox="5 6 7 8"/></div></body></html>',
        [(BOX, "h2"), (OTHER, "image")],
    ),
    "QwenVL Markdown": ("# Title\n<!-- Table (10, 20, 30, 40) -->\n\\begin{tabular}", [(BOX, "Table")]),
    "Chandra": (
        '<div data-bbox="[10, 20, 30, 40]" data-label="Section-Header"><h1>Title</h1></div>',
        [(BOX, "Section-Header")],
    ),
    "a call that the prompt asked for as text": (
        '<tool_call>\n{"name": "mobile_use", "arguments": '
        '{"action": "swipe", "coordinate": [10, 20], "coordinate2": [1, 2]}}\n</tool_call>',
        [(POINT, "swipe"), ((1, 2), "swipe")],
    ),
    "the same in XML": (
        "<tool_call>\n<function=computer_use>\n<parameter=action>\nleft_click\n</parameter>\n"
        "<parameter=coordinate>\n[10, 20]\n</parameter>\n</function>\n</tool_call>",
        [(POINT, "left_click")],
    ),
}


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_notation_is_read_and_no_cut_invents_a_mark(name):
    text, expected = NOTATIONS[name]
    assert marks_in_text(text) == expected
    for length in range(len(text)):
        numbers = [mark.numbers for mark in marks_in_text(text[:length])]
        assert numbers == [each for each, _ in expected[: len(numbers)]], text[:length]


def test_a_long_label_does_not_multiply_the_reply():
    assert marks_in_text(ref("a" * 5000) + box("(10,20)") * 2) == [(POINT, "a" * 1024)] * 2


def test_a_box_is_kept_when_only_its_label_was_cut_off():
    assert marks_in_text('```json\n[{"bbox_2d": [10, 20, 30, 40], "label": "ca') == [(BOX, None)]


@pytest.mark.parametrize(
    "text",
    [
        "The line runs from (1,2),(3,4) to [5, 6, 7, 8].",
        '{"city": "Bern", "coordinate": [46.9, 7.4], "x": 1, "y": 2}',
        '{"bbox_3d": [1, 2, 3, 4, 5, 6, 7, 8, 9], "bbox_2d": [1, 2, 3], "point_2d": "none", "bbox": [1, 2]}',
        box("(x1,y1),(x2,y2)") + box("") + box(f"(1,{'9' * 5000})") + box("nan inf") + "<|ref_start|>a<|ref_end|>",
    ],
    ids=["prose", "a map", "wrong lengths", "no numbers"],
)
def test_other_numbers_are_no_marks(text):
    assert marks_in_text(text) == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"action": "left_click", "coordinate": [10, 20]}, [(POINT, "left_click")]),
        ({"label": "the sign", "bbox_2d": [10, 20, 30, 40], "img_idx": 0}, [(BOX, "the sign")]),
        ({"y": 20, "x": 10}, [(POINT, "tool")]),
        ({"x": 10, "y": 20, "width": 5, "height": 5}, []),
        ({"action": "type", "text": '{"coordinate": [1, 2]}'}, []),
    ],
)
def test_the_arguments_of_a_call(arguments, expected):
    assert marks_in_call("tool", json.dumps(arguments)) == expected


def test_shuffled_and_looping_answers_are_read_without_an_error():
    """A pattern that backtracks would not get through the long ones."""
    rng, texts = random.Random(0), [text for text, _ in NOTATIONS.values()]
    for _ in range(500):
        pieces = (text[(start := rng.randrange(len(text))) : start + 40] for text in rng.choices(texts, k=8))
        assert all(len(mark.numbers) in (2, 4, 8) for mark in marks_in_text("".join(pieces)))
    for loop in ("{", "[", " ", "a", '"a":"\\', "<a ", "<|box_start|>", "<!-- ", "<parameter=a>"):
        assert marks_in_text('"bbox": [<a ' + loop * (100_000 // len(loop)) + ">") == []


def image(width, height, **more):
    return {"type": "image", "width": width, "height": height, "processed_width": 500, "processed_height": 250} | more


def placed(media, units=1000, which=None, numbers=(100, 200, 500, 250)):
    found = Canvas(media, units, which).place(Mark(numbers, None))
    return found.image, found.coordinates, found.relative


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        (1000, [200, 200, 1000, 250]),
        (1024, [195.31, 195.31, 976.56, 244.14]),
        ("processed_pixels", [400, 800, 2000, 1000]),
        ("original_pixels", [100, 200, 500, 250]),
    ],
)
def test_units(units, expected):
    assert placed([image(2000, 1000)], units)[:2] == (0, expected)


def test_a_pdf_page_is_in_points_and_a_tiff_page_in_pixels():
    pdf = Canvas([image(1275, 1650, page=7, page_width=612, page_height=792)], 1000).place(Mark((500, 250), None))
    tiff = Canvas([image(1275, 1650, page=2)], 1000).place(Mark((200, 100), None))
    assert [(each.page, each.coordinates) for each in (pdf, tiff)] == [(7, [306, 198]), (2, [255, 165])]


def test_corners_are_ordered_and_kept_on_the_picture():
    found = Canvas([image(200, 100)], 1000).place(Mark((1200, 900, -5, 100), None))
    assert (found.coordinates, found.written) == ([0, 10, 200, 90], [1200, 900, -5, 100])


def test_with_several_pictures_a_box_has_what_is_true_of_all():
    wide, small, relative = image(2000, 1000), image(100, 100, processed_width=28), [0.1, 0.2, 0.5, 0.25]
    video = wide | {"type": "video"}
    assert placed([wide, wide]) == placed([video]) == (None, [200, 200, 1000, 250], relative)
    assert placed([wide, small]) == placed([]) == placed([], which="last") == (None, None, relative)
    assert placed([wide, small], "processed_pixels") == (None, None, None)
    assert placed([wide, small, video], which="last") == (1, [10, 20, 50, 25], relative)
    assert placed([wide, small], which=0) == (0, [200, 200, 1000, 250], relative)
    with pytest.raises(RequestError, match="box_image is 1, but that is a video"):
        placed([wide, video], which=1)


@pytest.mark.parametrize(
    ("family", "units"),
    [("tiny", 1000), ("qwen2_5_vl", "processed_pixels"), ("qwen3_vl", 1000), ("qwen3_5", 1000)],
)
def test_each_familys_units(standin, family, units):
    assert read_spec(standin(family)).vision.box_units == units
