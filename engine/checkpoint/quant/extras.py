"""Tensors that a checkpoint may hold beside the model's, and that no answer depends on."""

import re

# Quantizers calibrate these scales for activations and the KV cache. The engine does not use them.
_ACTIVATIONS = r"(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)"
_OBSERVED = r"(input|output|[qkv]_bmm)_quantizer\._amax|\w+_observer\..*"
# These are computed from the config, or are a training library's own notes.
_BUFFERS = r"(original_)?inv_freq|(cos|sin)_cached|position_ids|masked_bias|_extra_state"
_LEFTOVER = re.compile(rf"(.*\.)?({_ACTIVATIONS}|{_OBSERVED}|{_BUFFERS})")
# A name with one of these parts is meant for the model itself, even under a wrapper's prefix.
_OF_THE_MODEL = re.compile(r"(^|\.)(model|base_model|language_model|visual|lm_head|lora_\w+)(\.|$)")


def is_quantizer_leftover(name: str) -> bool:
    return bool(_LEFTOVER.fullmatch(name))


def is_another_head(name: str) -> bool:
    """Whether it belongs to an extra head, such as a value or draft head, which does not affect the model's output."""
    return not _OF_THE_MODEL.search(name)
