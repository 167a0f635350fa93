"""The tags with which Qwen's models mark reasoning and tool calls. Prompts, grammars and parsers must agree on them."""

THINKING_BEGINS, THINKING_ENDS = "<think>\n", "</think>"

# In the JSON notation, a call is CALL_BEGINS, BEFORE_NAME, the tool's name, BEFORE_ARGUMENTS, an object and CALL_ENDS.
CALL_BEGINS, BEFORE_NAME, BEFORE_ARGUMENTS, CALL_ENDS = (
    "<tool_call>",
    '\n{"name": "',
    '", "arguments": ',
    "}\n</tool_call>",
)

# In the XML notation, a call is CALL_BEGINS, FUNCTION_BEGINS, the tool's name, NAME_ENDS, the arguments, FUNCTION_ENDS
# and XML_CALL_ENDS. An argument is PARAMETER_BEGINS, its key, NAME_ENDS, its value and PARAMETER_ENDS.
FUNCTION_BEGINS, FUNCTION_ENDS, XML_CALL_ENDS = "\n<function=", "</function>", "\n</tool_call>"
PARAMETER_BEGINS, NAME_ENDS, PARAMETER_ENDS = "<parameter=", ">\n", "\n</parameter>\n"
# Qwen3.5's template spells these values as Python does, and later ones as JSON does.
SPELLINGS = {"null": ("null", "None"), "true": ("true", "True"), "false": ("false", "False")}
