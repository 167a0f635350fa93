"""Choosing, decoding and resizing the frames of a video."""
