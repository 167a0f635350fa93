"""The stand-in for Qwen3.5-0.8B against the published files, without writing its weights."""

import json
from collections import defaultdict
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from scripts.models.standin_qwen3_5 import TEMPLATE, model_config, tensor_shapes

PUBLISHED = Path(__file__).parents[3] / "shared/data/checkpoints/Qwen3.5-small"
pytestmark = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published files")


def test_it_has_the_published_shape():
    published, ours = json.loads((PUBLISHED / "config.json").read_text()), model_config(defaultdict(int))
    assert tensor_shapes(ours) == tensor_shapes(published)
    assert ours["text_config"]["rope_parameters"] == published["text_config"]["rope_parameters"]


@pytest.mark.parametrize("options", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
def test_its_template_renders_a_chat_as_the_published_one_does(options):
    chat = [
        {"role": "system", "content": " Be brief.\n"},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it? "}]},
        {"role": "assistant", "content": "<think>\nIt purrs.\n</think>\n\nA cat."},
        {"role": "user", "content": [{"type": "text", "text": " And this?"}, {"type": "video"}]},
    ]
    ours, published = (
        render_jinja_template([chat, chat[1:2]], chat_template=template, add_generation_prompt=True, **options)
        for template in (TEMPLATE, (PUBLISHED / "chat_template.jinja").read_text())
    )
    assert ours == published
