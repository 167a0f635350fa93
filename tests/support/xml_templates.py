"""Chat templates that write tool calls in the XML notation: Qwen's published ones, and one that imitates them."""

import json
import shutil
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "shared/data/checkpoints"
PUBLISHED = {
    "3.5": "Qwen3.5-small/chat_template.jinja",
    "3.6": "templates/qwen3_6.jinja",
    "3.8": "templates/qwen3_8.jinja",
}
NAMES = ["ours", *PUBLISHED]
OURS = r"""
{%- if reasoning_effort is defined %}
    {%- if reasoning_effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('No such effort.') }}{% endif %}
    {{- 'Effort: ' ~ reasoning_effort ~ '\n' }}
{%- endif %}
{%- if tools %}{{ '<|im_start|>system\nYou can call ' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- if 'user' not in messages | map(attribute='role') %}{{ raise_exception('No user query.') }}{% endif %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('Too late.') }}{% endif %}
    {{- '<|im_start|>' ~ ('user\n<tool_response>\n' if m.role == 'tool' else m.role ~ '\n') }}
    {%- if m.reasoning_content %}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif %}
    {%- for part in ([{'text': m.content}] if m.content is string else m.content) %}
        {%- if 'text' in part %}{{ part.text }}
        {%- elif m.role == 'system' %}{{ raise_exception('System message cannot contain media.') }}
        {%- else %}<|vision_start|><|image_pad|><|vision_end|>
        {%- endif %}
    {%- endfor %}
    {%- for call in m.tool_calls | default([]) | map(attribute='function') %}
        {{- ('\n\n' if m.content else '') if loop.first else '\n' }}
        {{- '<tool_call>\n<function=' ~ call.name ~ '>\n' }}
        {%- for key, value in call.arguments.items() %}
            {%- set bare = value is string or value is not iterable %}
            {{- '<parameter=' ~ key ~ '>\n' ~ (value if bare else value | tojson) ~ '\n</parameter>\n' }}
        {%- endfor %}
        {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- ('\n</tool_response>' if m.role == 'tool' else '') ~ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' ~ ('' if enable_thinking else '\n</think>\n\n') }}
{%- endif %}"""


def xml_template(name):
    if name == "ours":
        return OURS
    if not (path := FOLDER / PUBLISHED[name]).exists():
        pytest.skip(f"Qwen's published template is not at {path}")
    return path.read_text()


def with_template(checkpoint, folder, template):
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return folder


def written(tokenizer, name, content, *calls):
    """An answer with these calls as that template writes it, by way of transformers' `tokenizer`."""
    tool_calls = [{"function": {"name": tool, "arguments": arguments}} for tool, arguments in calls]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": content, "tool_calls": tool_calls}]
    text = tokenizer.apply_chat_template(messages, chat_template=xml_template(name), tokenize=False)
    answer = text.partition("<|im_start|>assistant\n")[2]
    return answer.removeprefix("<think>\n\n</think>\n\n").removesuffix("<|im_end|>\n")
