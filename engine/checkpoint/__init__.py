"""Finding a checkpoint, interpreting its config, and reading slices of its weights."""
