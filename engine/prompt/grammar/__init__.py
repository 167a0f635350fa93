"""The grammars that hold an answer to a format, or to the schemas of its tools."""
