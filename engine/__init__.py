"""A tensor-parallel inference engine for Qwen-VL. `engine.local.Engine` runs it in this process."""
