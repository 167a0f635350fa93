"""The quantized formats that checkpoints are stored in."""
