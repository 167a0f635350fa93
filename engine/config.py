"""`EngineConfig`: the choices that shape a running model, and the limits that follow from them."""

import logging
from dataclasses import dataclass, replace
from typing import Literal

from engine.checkpoint.files import Checkpoint
from engine.checkpoint.spec import ModelSpec, read_spec
from engine.errors import DoesNotFit, SetupError
from engine.types import Limits, pages_for

logger = logging.getLogger(__name__)

Device = Literal["cpu", "cuda"]
DType = Literal["auto", "bfloat16", "float16", "float32"]
AttentionBackend = Literal["auto", "flash-attn", "torch-flash", "triton", "torch"]
Quantize = Literal["int8"]


@dataclass(frozen=True)
class EngineConfig:
    """Each field is the setting of the same name in docs/configuration.md."""

    model_id: str
    revision: str | None = None
    device: Device = "cpu"
    dtype: DType = "auto"
    num_shard: int = 1
    attention_backend: AttentionBackend = "auto"
    cuda_graphs: tuple[int, ...] | None = None
    cuda_memory_fraction: float = 1.0
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int = 4096
    max_batch_total_tokens: int | None = None
    max_batch_size: int = 128
    min_pixels: int | None = None
    max_pixels: int | None = None
    quantize: Quantize | None = None
    speculate: int = 0
    prefix_caching: bool = True
    max_cached_image_tokens: int = 16384

    def __post_init__(self) -> None:
        required = self.required_length
        if self.max_input_tokens and self.max_total_tokens and self.max_input_tokens >= self.max_total_tokens:
            raise SetupError(
                f"--max-input-tokens ({self.max_input_tokens}) must be less than "
                f"--max-total-tokens ({self.max_total_tokens}), to leave room for an answer."
            )
        if self.max_batch_total_tokens and self.max_batch_total_tokens < required:
            raise SetupError(
                f"--max-batch-total-tokens ({self.max_batch_total_tokens}) is the size of the KV cache, "
                f"and must hold one request of {required} tokens."
            )

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model_id, self.revision)

    @property
    def required_length(self) -> int:
        """The request length that the user asked for. A cache that cannot hold it is an error."""
        return self.max_total_tokens or (self.max_input_tokens or 1) + 1

    @property
    def page_size(self) -> int:
        """FlashAttention takes only multiples of 256. On a CPU, small pages waste less."""
        return 16 if self.device == "cpu" and self.attention_backend in ("auto", "torch") else 256

    def least_length(self, spec: ModelSpec) -> int:
        """The shortest context worth starting with: the one asked for, or else a few pages of text and an image."""
        asked = self.max_total_tokens or self.max_input_tokens
        return self.required_length if asked else min(self.wanted_length(spec), 2048)

    def wanted_length(self, spec: ModelSpec) -> int:
        """The longest request to serve, memory permitting."""
        length = self.max_total_tokens or max(spec.text.trained_length, self.required_length)
        return min(length, self.max_batch_total_tokens or length)

    def read_spec(self) -> ModelSpec:
        """The checkpoint's spec, under this config's pixel limits."""
        spec = read_spec(self.checkpoint.metadata_folder())
        # One limit given alone pushes the checkpoint's other limit out of its way.
        max_pixels = self.max_pixels or max(spec.vision.max_pixels, self.min_pixels or 0)
        min_pixels = self.min_pixels or min(spec.vision.min_pixels, max_pixels)
        if min_pixels > max_pixels:
            raise SetupError(f"--min-pixels ({min_pixels}) must not exceed --max-pixels ({max_pixels}).")
        return replace(spec, vision=replace(spec.vision, min_pixels=min_pixels, max_pixels=max_pixels))

    def graph_sizes(self) -> list[int]:
        """The batch sizes of the static decode path. A batch is padded to the next one."""
        if self.cuda_graphs is not None:
            sizes = [size for size in self.cuda_graphs if size]
        elif self.device == "cuda":
            sizes = [1, 2, 4, *range(8, 64, 8), *range(64, self.max_batch_size + 32, 32)]
        else:
            sizes = []
        return sorted({min(size, self.max_batch_size) for size in sizes})

    def limits(self, spec: ModelSpec, cache_tokens: int) -> Limits:
        """The limits that hold when the KV cache has room for `cache_tokens`."""
        page_size = self.page_size
        if cache_tokens < self.least_length(spec):
            raise DoesNotFit(
                f"After the weights and the largest step, memory is left for {cache_tokens} tokens of KV cache, "
                f"which is too little for a request of {self.least_length(spec)}. Lower --max-total-tokens, "
                "--max-pixels or --max-batch-prefill-tokens, or give the model more memory."
            )
        total = min(self.wanted_length(spec), cache_tokens)
        return Limits(
            max_input_tokens=self.max_input_tokens or total - 1,
            max_total_tokens=total,
            max_batch_prefill_tokens=self.max_batch_prefill_tokens,
            max_batch_size=self.max_batch_size,
            num_pages=pages_for(min(cache_tokens, self.max_batch_total_tokens or cache_tokens), page_size),
            page_size=page_size,
            prefix_caching=self.prefix_caching,
            max_cached_image_tokens=self.max_cached_image_tokens,
            speculate=self.speculate,
        )

    def warn_about(self, limits: Limits, spec: ModelSpec) -> None:
        total, cache_tokens = limits.max_total_tokens, limits.num_pages * limits.page_size
        if total > spec.text.trained_length:
            logger.warning(
                "--max-total-tokens %d is past the trained length of %d. Longer requests are served, "
                "but their answers may be worse.",
                total,
                spec.text.trained_length,
            )
        if total < self.wanted_length(spec):
            logger.warning("Memory limits a request to %d tokens, of the model's %d.", total, self.wanted_length(spec))
        if cache_tokens < (self.max_batch_total_tokens or 0):
            logger.warning("Memory limits the KV cache to %d tokens, below --max-batch-total-tokens.", cache_tokens)
