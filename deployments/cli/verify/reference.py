"""transformers' own model: the right answer in `verify` and the tests, and the baseline in benchmarks.

Chats are those that `engine.local.Engine` takes: a content is text, or a list of text, image files as bytes, and
videos as lists of such files.
"""

import io
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import PIL.Image
import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    ProcessorMixin,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from engine.checkpoint.files import read_json
from engine.checkpoint.overrides import with_hf_overrides
from engine.checkpoint.spec import RopeScaling
from engine.local import Messages

GREEDY = {"do_sample": False, "temperature": None, "top_p": None, "top_k": None, "repetition_penalty": 1.0}
_UNGROUPED = "sdpa_ungrouped"
_VIDEO = re.escape("<|vision_start|><|video_pad|><|vision_end|>")
_VIDEO_TOKENS = {"shortest_edge": 128, "longest_edge": 768}  # the video processor's defaults, for each frame


class Clip(list[bytes]):
    """A video's frames, and where in it they were taken. A plain list has two frames a second."""

    def __init__(self, frames: list[bytes], metadata: VideoMetadata) -> None:
        super().__init__(frames)
        self.metadata = metadata


class _WithoutResampling(BaseVideoProcessor):
    def resize(self, *args: Any, **kwargs: Any) -> Any:
        return kwargs["size"].width, kwargs["size"].height


class _Qwen3VideoSizes(Qwen3VLVideoProcessor, _WithoutResampling):
    """Qwen3-VL's video processor, up to the point where it would need torchvision."""

    def size_of(self, frames: int, width: int, height: int) -> Any:
        video, side = torch.empty(1, frames, 3, height, width, device="meta"), self.patch_size * self.merge_size
        resize: Any = self.resize
        return resize(video, self.size, self.resample, side, self.temporal_patch_size, self.cap_pixels_per_frame)


class Reference:
    def __init__(
        self,
        checkpoint: str | Path,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
        streamed: bool = False,
        rope: RopeScaling | None = None,
        hf_overrides: dict[str, Any] | None = None,
        chat_template: str | None = None,
        **pixel_limits: Any,
    ) -> None:
        """With `streamed`, layers visit the device one at a time, so any model runs in float32 on one card, slowly."""
        self._device = device
        options = {"dtype": "auto", "attn_implementation": _UNGROUPED} if streamed else {"dtype": dtype}
        config = AutoConfig.from_pretrained(checkpoint)
        if hf_overrides:
            config = config.from_dict(with_hf_overrides(read_json(Path(checkpoint, "config.json")), hf_overrides))
        if rope:  # flags may have changed it
            length = {"original_max_position_embeddings": rope.original_length} if rope.kind == "yarn" else {}
            config.text_config.rope_parameters |= {"rope_type": rope.kind, "factor": float(rope.factor), **length}
        self.model: Any = AutoModelForImageTextToText.from_pretrained(checkpoint, config=config, **options)
        if streamed:
            _stream_layers(self.model, device, dtype)
        else:
            self.model.to(device)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)
        if pixel_limits:  # like the server's flags, they hold whatever the files say
            pixel_limits["do_resize"] = True
        self.images: Any = Qwen2VLImageProcessorPil.from_pretrained(checkpoint, **pixel_limits)
        self._template = chat_template or ProcessorMixin.get_processor_dict(checkpoint)[0].get("chat_template")
        if isinstance(self._template, dict):
            self._template = self._template["default"]
        self._videos = _video_settings(Path(checkpoint))

    def inputs(self, *chats: Messages) -> dict[str, torch.Tensor]:
        """Returns the chats as one batch, padded on the left."""
        files: list[bytes] = []
        clips: list[list[bytes]] = []
        prompts = []
        for chat in chats:
            messages = []
            for message in chat:
                content = message["content"]
                if not isinstance(content, str):
                    files += [part for part in content if isinstance(part, bytes)]
                    clips += [part for part in content if isinstance(part, list)]
                    kinds: dict[type, str] = {bytes: "image", list: "video", Clip: "video"}
                    content = [
                        {"type": "text", "text": p} if isinstance(p, str) else {"type": kinds[type(p)]} for p in content
                    ]
                messages.append({"role": message["role"], "content": content})
            rendered = self.tokenizer.apply_chat_template(
                messages, chat_template=self._template, add_generation_prompt=True
            )
            prompts.append(rendered["input_ids"])

        pictures = [PIL.Image.open(io.BytesIO(file)) for file in files]
        inputs = dict(self.images(images=pictures, return_tensors="pt")) if pictures else {}
        if clips:
            patches, grids = zip(*map(self.video, clips), strict=True)
            inputs |= {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.stack(grids)}
        config, depth = self.model.config, self.images.temporal_patch_size
        image, video, metadata = config.image_token_id, config.video_token_id, list(map(_metadata, clips))
        if clips and config.model_type == "qwen2_5_vl":
            inputs["second_per_grid_ts"] = torch.tensor([depth / each.sampled_fps for each in metadata])
        sizes = {
            pad: iter([int(grid.prod()) // self.images.merge_size**2 for grid in inputs.get(name, [])])
            for pad, name in ((image, "image_grid_thw"), (video, "video_grid_thw"))
        }
        if clips and config.model_type.startswith("qwen3"):
            del sizes[video]
            videos = iter(self._with_timestamps(inputs["video_grid_thw"], metadata))
            texts = (re.sub(_VIDEO, lambda _: next(videos), self.tokenizer.decode(ids)) for ids in prompts)
            prompts = [self.tokenizer.encode(text) for text in texts]
        prompts = [[t for i in ids for t in ([i] * next(sizes[i]) if i in sizes else [i])] for ids in prompts]
        inputs |= self.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == image).int() + 2 * (inputs["input_ids"] == video).int()
        return {name: tensor.to(self._device) for name, tensor in inputs.items()}

    def _with_timestamps(self, grids: torch.Tensor, metadata: list[VideoMetadata]) -> list[str]:
        """Returns each video's text as Qwen3-VL's processor writes it.

        That class cannot be built without torchvision.
        """
        from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor

        processor = Qwen3VLProcessor.__new__(Qwen3VLProcessor)
        vars(processor).update(video_processor=self.images, video_token="<|video_pad|>")
        vars(processor).update(vision_start_token="<|vision_start|>", vision_end_token="<|vision_end|>")
        videos = {"video_grid_thw": grids, "video_metadata": metadata}
        return [processor.replace_video_token(videos, index) for index in range(len(grids))]

    def video(self, frames: list[bytes]) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns patches and a grid. The video processor needs torchvision, so frames use the image processor."""
        depth, area = self.images.temporal_patch_size, self.images.patch_size**2
        pictures = [PIL.Image.open(io.BytesIO(file)) for file in frames + frames[-1:] * (-len(frames) % depth)]
        stills = self._stills(pictures, len(frames))
        _, rows, columns = stills["image_grid_thw"][0].tolist()
        once = stills["pixel_values"].view(-1, depth, rows * columns, 3, depth, area)[..., 0, :]  # a still is repeated
        return once.permute(0, 2, 3, 1, 4).reshape(-1, 3 * depth * area), torch.tensor([len(once), rows, columns])

    def _stills(self, pictures: list[Any], count: int) -> Any:
        """Sizes and normalizes the pictures as the checkpoint's video processor would for `count` frames."""
        side, settings = self.images.patch_size * self.images.merge_size, self._videos
        size = {edge: tokens * side**2 for edge, tokens in _VIDEO_TOKENS.items()}
        if settings is None:
            return self.images(images=pictures, size=size, do_resize=True, return_tensors="pt")
        patches = {key: getattr(self.images, key) for key in ("patch_size", "merge_size", "temporal_patch_size")}
        qwen3 = self.model.config.model_type.startswith("qwen3")
        if not settings.get("video_processor_type", "Qwen3" if qwen3 else "Qwen2").startswith("Qwen3"):
            frames = Qwen2VLImageProcessorPil.from_dict({"size": size} | settings | patches)  # it has the same keys
            return frames(images=pictures, return_tensors="pt")
        videos: Any = _Qwen3VideoSizes(**settings | patches)
        if videos.do_resize:
            pictures = [picture.resize(videos.size_of(count, *picture.size), videos.resample) for picture in pictures]
        colours = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
        options = {key: getattr(videos, key) or False for key in colours}
        return self.images(images=pictures, do_resize=False, return_tensors="pt", **options)

    @torch.inference_mode()
    def logprobs(self, chat: Messages, answer: list[int]) -> torch.Tensor:
        """[len(answer), vocab]: the distribution from which each token of `answer` was to be sampled."""
        self.model.model.rope_deltas = None  # it would keep those of the last prompt that had an image
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN would round a float32 patch embedding to TF32
            prompt = self.model(**self.inputs(chat), use_cache=True, logits_to_keep=1)
        logits = [prompt.logits[0]]
        if answer[:-1]:  # apart from the prompt, since an answer may hold the image token
            earlier = torch.tensor([answer[:-1]], device=self._device)
            name = "cache" if "cache" in prompt else "past_key_values"  # transformers is renaming it
            logits.append(self.model(input_ids=earlier, **{name: prompt[name]}).logits[0])
        return torch.cat(logits).float().log_softmax(dim=-1).cpu()

    @torch.inference_mode()
    def generate(self, *chats: Messages, max_tokens: int, **overrides: Any) -> list[list[int]]:
        """Decodes greedily, unless `overrides` say otherwise."""
        inputs = self.inputs(*chats)
        sequences = self.model.generate(**inputs, **GREEDY | overrides, max_new_tokens=max_tokens)
        return sequences[:, inputs["input_ids"].shape[1] :].tolist()


def _video_settings(folder: Path) -> dict[str, Any] | None:
    """Returns None if there are only image settings. transformers falls back on those, and the server does not."""
    nested = read_json(folder / "processor_config.json", required=False).get("video_processor")
    if nested is None and not (folder / "video_preprocessor_config.json").exists():
        return None
    return BaseVideoProcessor.get_video_processor_dict(folder)[0]


def _metadata(frames: list[bytes]) -> VideoMetadata:
    if isinstance(frames, Clip):
        return frames.metadata
    return VideoMetadata(len(frames), fps=2, frames_indices=list(range(len(frames))))


def _ungrouped_sdpa(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Given grouped heads in float32, torch on a GPU builds the whole score matrix: 179 GB at 40,000 tokens."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    without_groups: Any = SimpleNamespace(is_causal=module.is_causal)
    return sdpa_attention_forward(without_groups, q, k, v, *args, **kwargs)


AttentionInterface.register(_UNGROUPED, _ungrouped_sdpa)
AttentionMaskInterface.register(_UNGROUPED, sdpa_mask)


def _stream_layers(model: Any, device: str, dtype: torch.dtype) -> None:
    """Keep the decoder's layers as they are stored, and move each to `device` and `dtype` only while it runs."""
    layers = model.model.language_model.layers
    stored = {parameter: parameter.data for parameter in layers.parameters()}
    for parameter in model.parameters():
        if parameter not in stored:
            parameter.data = parameter.data.to(device, dtype)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)

    def bring(layer: torch.nn.Module, *_: Any) -> None:
        for parameter in layer.parameters():
            parameter.data = stored[parameter].to(device, dtype)

    def put_back(layer: torch.nn.Module, *_: Any) -> None:
        for parameter in layer.parameters():
            parameter.data = stored[parameter]

    for layer in layers:
        layer.register_forward_pre_hook(bring)
        layer.register_forward_hook(put_back, always_call=True)
