"""The demo checkpoint, the scenes it answers questions on, and the scripts that train and score it."""
