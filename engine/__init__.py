"""A tensor-parallel inference engine for Qwen-VL. `engine.local.Engine` runs it in this process."""

from engine.moved import keep_old_paths

keep_old_paths({"engine.inputs.tokenizer": "engine.tokenizer", "engine.inputs": "engine.prompt"})
