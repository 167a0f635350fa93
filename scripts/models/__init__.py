"""Writing checkpoints with random weights, in the layouts of the published ones."""
