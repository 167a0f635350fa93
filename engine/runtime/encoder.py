"""`EncoderRunner`: the vision encoder without the decoder, for a process that only encodes images."""

import logging

import torch

from engine.config import EngineConfig
from engine.kernels.precision import select_precision
from engine.kernels.select import select_kernels
from engine.kernels.self_check import Shapes, run_tuning_trials
from engine.layers.loader import Loader
from engine.model.vision import VisionEncoder
from engine.parallel.group import Group
from engine.parallel.plan import plan_shards
from engine.planning.sizes import largest_step
from engine.runtime.features import to_host
from engine.runtime.memory import explaining_out_of_memory
from engine.runtime.runner import open_files
from engine.runtime.synthetic import blank_image
from engine.types import ENCODER_PASS_TOKENS, Features, Image

logger = logging.getLogger(__name__)

_TUNED_TOKENS = [1 << shift for shift in reversed(range(11))]  # matmuls are tuned for each power of two of rows


class EncoderRunner:
    """It reads only the vision weights, and holds them whole on one device. It applies no adapter."""

    @torch.inference_mode()
    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        self.spec = spec = config.read_spec()
        precision, group, [whole] = select_precision(config, device), Group(), plan_shards(spec, 1)
        self.progress, text, vision = group.progress, spec.text, spec.vision
        # Kernels are chosen as one set, so the check needs the decoder's sizes too.
        heads = (text.num_heads, len(whole.kv_heads), text.head_size, len(whole.vision_heads), vision.head_size)
        shapes = Shapes(text.hidden_size, len(whole.mlp), *heads, config.page_size, rotary_size=text.rotary_size)
        self.kernels = select_kernels(config.attention_backend, shapes, device, precision.dtype, everyone=bool)
        with explaining_out_of_memory("loading the vision encoder and trying the largest image"):
            self.vision = VisionEncoder(Loader(open_files(config, spec, device), group, precision), vision, whole)
            if precision.triton:
                self._tune(shapes)
            # On a CPU the largest image would take minutes, and memory is committed only on use.
            largest = max(largest_step(config, spec).image_tokens, ENCODER_PASS_TOKENS)
            self.encode([blank_image(4 if device.type == "cpu" else largest, vision)])
        logger.info("Encoder ready: %s, %s.", device.type, precision)

    @torch.inference_mode()
    def encode(self, images: list[Image]) -> list[Features]:
        """Encode the images in one pass."""
        return [to_host(rows) for rows in self.vision(images, self.kernels)]

    def _tune(self, shapes: Shapes) -> None:
        from engine.kernels.triton.tuning import tuning

        with tuning(self.vision.device):
            run_tuning_trials(self.kernels, shapes, self.vision.device, self.vision.dtype)
            for tokens in _TUNED_TOKENS:
                self.encode([blank_image(tokens, self.spec.vision)])
