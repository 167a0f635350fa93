"""A tensor-parallel inference engine for Qwen2-VL. `engine.local.Engine` runs it in this process."""
