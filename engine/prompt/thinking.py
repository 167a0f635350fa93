"""Whether a model thinks before it answers, and for how long. The rules are the same for every wire format."""

from dataclasses import replace

from engine.prompt.chat import Chat
from engine.prompt.options import Options
from engine.tags import THINKING_BEGINS, THINKING_ENDS

# What an effort means to a model whose template has no levels of its own. The higher efforts set no limit.
EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 8192}


def with_thinking_if_budgeted(chat: Chat, budget: int | None) -> Chat:
    """A budget asks for thinking, unless the chat's own switch says otherwise."""
    return replace(chat, thinking=True) if chat.thinking is None and (budget or 0) > 0 else chat


def thinking_budget(chat: Chat, options: Options, template_has_levels: bool) -> int | None:
    """The most tokens of reasoning, or None for no limit."""
    if (budget := options.thinking_token_budget) is not None:
        return None if budget < 0 else budget
    return None if template_has_levels else EFFORT_BUDGETS.get(chat.reasoning_effort or "")


def ends_inside_a_thought(prompt: str) -> bool:
    """Whether the prompt's last turn opens a thought and does not close it."""
    _, opened, thought = prompt.rpartition("<|im_start|>")[2].rpartition(THINKING_BEGINS.strip())
    return bool(opened) and THINKING_ENDS not in thought
