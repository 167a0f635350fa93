"""Tool calling in the Hermes format of Qwen's models: its fields, prompt, grammar and reader."""
