"""The tags with which Qwen's models mark reasoning and tool calls. Prompts, grammars and parsers must agree on them."""

THINKING_BEGINS, THINKING_ENDS = "<think>\n", "</think>"

# A call is CALL_BEGINS, BEFORE_NAME, the tool's name, BEFORE_ARGUMENTS, a JSON object and CALL_ENDS.
CALL_BEGINS, BEFORE_NAME, BEFORE_ARGUMENTS, CALL_ENDS = (
    "<tool_call>",
    '\n{"name": "',
    '", "arguments": ',
    "}\n</tool_call>",
)
