"""Train the demo checkpoint from scratch, on a CPU.

    python -m scripts.demo_model.train [--out FOLDER] [--seed N]

The model is transformers' Qwen2VLForConditionalGeneration. Answers alone are too thin a signal to
teach it to see in minutes, so it learns in two stages:

1. The vision tower learns to name the shape and colour in each quarter, through a throwaway head.
2. The language model learns to answer from the frozen tower's tokens. The tower is never taught
   where a token lies, so places and the order of images are left to the language model.
"""

import argparse
import functools
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoTokenizer, Qwen2VLForConditionalGeneration
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.qwen2_vl.modeling_qwen2_vl import apply_rotary_pos_emb_vision
from transformers.vision_utils import get_vision_position_ids

from scripts.demo_model.scenes import COLOURS, KINDS, PLACES, SHAPES, Scene, ask, image_count, random_scene, render
from scripts.models.standin import SPECIAL, Shape, byte_tokenizer, random_weights, write_checkpoint

# A low rope_theta lets every frequency turn noticeably across an image only four tokens wide.
SHAPE = Shape(
    hidden=128, mlp=256, layers=4, heads=8, kv_heads=2, mrope=[2, 3, 3], theta=30.0, tied=True, vocab=512,
    v_dim=64, v_depth=3, v_heads=8,
)  # fmt: skip
SIDE = 112
# The slack keeps rounding in the resize rule from turning some square pictures into 84 or 140 pixels.
MIN_PIXELS, MAX_PIXELS = (SIDE - 1) ** 2, (SIDE + 1) ** 2
GRID = torch.tensor([[1, 8, 8]])
# The index in PLACES of each of an image's 4 x 4 tokens.
QUARTER = torch.tensor([row // 2 * 2 + column // 2 for row in range(4) for column in range(4)])
VISION_BATCH = 48
TEXT_BATCH = 16
QUESTIONS_PER_ROW = 6
IGNORE = -100


def make_tokenizer(rng: random.Random) -> Tokenizer:
    """A vocabulary with room for every word of the task as one token."""
    corpus = ["system\nYou are a helpful assistant.", "user", "assistant"]
    for kind in KINDS * 500:
        corpus += ask(rng, kind, [random_scene(rng) for _ in range(image_count(kind))]) or ()
    return byte_tokenizer(corpus, SHAPE.vocab - len(SPECIAL))


def draw_pool(rng: random.Random, count: int) -> tuple[list[Scene], Tensor]:
    """Scenes and their 64 patches of bytes, resized and ordered as Qwen2-VL's image processor does it."""
    scenes = [random_scene(rng) for _ in range(count)]
    patches = np.empty((count, 64, 3, 14 * 14), np.uint8)
    for n, scene in enumerate(scenes):
        pixels = np.asarray(render(scene).resize((SIDE, SIDE), Image.Resampling.BICUBIC))
        patches[n] = pixels.reshape(4, 2, 14, 4, 2, 14, 3).transpose(0, 3, 1, 4, 6, 2, 5).reshape(64, 3, -1)
    return scenes, torch.from_numpy(patches)


def see(visual: Any, patches: Tensor) -> Tensor:
    """The tower's forward pass, batched over images of one size. transformers' runs them one by one, slowly."""
    mean, std = torch.tensor([OPENAI_CLIP_MEAN, OPENAI_CLIP_STD])[..., None] * 255
    # A still image is the same frame twice, so the two frames' kernels add up.
    kernel = visual.patch_embed.proj.weight.sum(2).flatten(1)
    x = F.linear(patches.float().sub_(mean).div_(std).flatten(2), kernel).float()
    cos, sin = visual.rotary_emb(x, get_vision_position_ids(GRID, 2))
    for block in visual.blocks:
        q, k, v = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, SHAPE.v_heads, -1)).unbind(2)
        q, k = apply_rotary_pos_emb_vision(q, k, cos, sin)
        x = x + block.attn.proj(attend(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2).flatten(2))
        x = x + block.mlp(block.norm2(x))
    return visual.merger(x).view(len(patches), len(QUARTER), -1).float()


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Every patch attends to every patch of its own image."""
    return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v


def fit(name: str, body: nn.Module, head: nn.Module, steps: int, rate: float, loss_of: Callable[[int], Tensor]) -> None:
    """Train the hidden matrices with Muon, which needs far fewer steps than AdamW, and the rest with AdamW."""
    matrices = [module.weight for module in body.modules() if isinstance(module, nn.Linear)]
    rest = [p for p in (*body.parameters(), *head.parameters()) if all(p is not m for m in matrices)]
    optimizers = [
        torch.optim.Muon(matrices, rate, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, rate / 2, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 40, 1.0, (1 - n / steps) / 0.6))
        for optimizer in optimizers
    ]
    start, total = time.monotonic(), 0.0
    for step in range(1, steps + 1):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(step)
        loss.backward()
        nn.utils.clip_grad_norm_([*matrices, *rest], 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        total += loss.item()
        if step % 100 == 0:
            print(f"{name} {step}/{steps}: loss {total / 100:.4f}, {time.monotonic() - start:.0f} s", flush=True)
            total = 0.0


def train_vision(visual: Any, rng: random.Random, scene_count: int, steps: int) -> None:
    scenes, patches = draw_pool(rng, scene_count)
    labels = torch.zeros(scene_count, len(PLACES), 2, dtype=torch.long)  # class 0 is an empty quarter
    for n, scene in enumerate(scenes):
        for figure in scene.figures:
            classes = [1 + SHAPES.index(figure.shape), 1 + list(COLOURS).index(figure.colour)]
            labels[n, PLACES.index(figure.place)] = torch.tensor(classes)
    sizes = [1 + len(SHAPES), 1 + len(COLOURS)]
    head = nn.Linear(SHAPE.hidden, sum(sizes))

    def loss_of(step: int) -> Tensor:
        batch = torch.randint(scene_count, (VISION_BATCH,))
        shape, colour = head(see(visual, patches[batch])).flatten(0, 1).split(sizes, -1)
        wanted = labels[batch][:, QUARTER].flatten(0, 1)
        return F.cross_entropy(shape, wanted[:, 0]) + F.cross_entropy(colour, wanted[:, 1])

    fit("vision", visual, head, steps, 3e-3, loss_of)


class Packer:
    """Packs several questions behind one copy of the images.

    Each question sees the images but no other question, and has the positions it would have alone.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.encode = functools.cache(tokenizer.encode)
        self.frames = {images: self._frame(images) for images in (1, 2)}

    def _frame(self, images: int) -> tuple[list[int], Tensor, str]:
        """The tokens before the question, their positions, and the text between question and answer."""
        content = [*[{"type": "image"}] * images, {"type": "text", "text": "QUESTION"}]
        chat = [{"role": "user", "content": content}]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        before, between = text.replace("<|image_pad|>", "<|image_pad|>" * len(QUARTER)).split("QUESTION")
        ids = torch.tensor([self.encode(before)])
        is_image = (ids == self.model.config.image_token_id).int()
        positions, _ = self.model.model.get_rope_index(ids, is_image, GRID.expand(images, -1))
        return self.encode(before), positions, between

    def pack(self, images: int, rows: Iterable[list[tuple[str, str]]]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Token ids, next-token labels, M-RoPE positions and the attention mask."""
        prefix, prefix_positions, between = self.frames[images]
        start, tables = int(prefix_positions.max()) + 1, []
        for row in rows:
            table = [(token, IGNORE, 0, 0) for token in prefix]
            for turn, (question, answer) in enumerate(row, 1):
                asked, answered = self.encode(question + between), self.encode(answer + "<|im_end|>")
                pairs = zip(asked + answered[:-1], [IGNORE] * (len(asked) - 1) + answered, strict=True)
                table += [(token, label, start + n, turn) for n, (token, label) in enumerate(pairs)]
            tables.append(table)
        # Round the length up, because a matmul kernel is built for each distinct length.
        length = -(-max(map(len, tables)) // 8) * 8
        padded = np.array([table + [(0, IGNORE, 0, -1)] * (length - len(table)) for table in tables])
        ids, labels, positions, turns = torch.from_numpy(padded).unbind(-1)
        positions = positions.repeat(3, 1, 1)
        positions[:, :, : len(prefix)] = prefix_positions
        mask = ((turns[:, :, None] == turns[:, None]) | (turns[:, None] == 0)).tril()
        return ids, labels, positions, mask[:, None]


def train_text(model: Any, tokenizer: Any, rng: random.Random, scene_count: int, steps: int) -> None:
    # Use fresh scenes, so that the language model sees the tower's real errors and not examples that it memorized.
    scenes, patches = draw_pool(rng, scene_count)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        features = torch.cat([see(model.model.visual, batch) for batch in patches.split(VISION_BATCH)])
    text, packer = model.model.language_model, Packer(model, tokenizer)
    # A throwaway head asks the first layer for each image token's quarter and image, so that the
    # later layers have something to look up from the first steps on.
    head = nn.Sequential(nn.RMSNorm(SHAPE.hidden), nn.Linear(SHAPE.hidden, 2 * len(PLACES)))

    def loss_of(step: int) -> Tensor:
        images = 2 if step % 4 == 0 else 1
        kinds = [kind for kind in KINDS if image_count(kind) == images]
        picks: list[int] = []
        rows: list[list[tuple[str, str]]] = []
        while len(rows) < TEXT_BATCH:
            pick = rng.sample(range(scene_count), images)
            asked = [ask(rng, kind, [scenes[n] for n in pick]) for kind in rng.choices(kinds, k=QUESTIONS_PER_ROW)]
            if any(asked):
                picks += pick
                rows.append([pair for pair in asked if pair])
        ids, labels, positions, mask = packer.pack(images, rows)
        is_image, is_answer = ids == model.config.image_token_id, labels != IGNORE
        x = text.embed_tokens(ids).masked_scatter(is_image[..., None], features[picks])
        rope = text.rotary_emb(x, positions)
        x = text.layers[0](x, attention_mask=mask, position_embeddings=rope)
        where = torch.cat([QUARTER + n * len(PLACES) for n in range(images)]).repeat(TEXT_BATCH)
        hint = F.cross_entropy(head(x[is_image]), where)
        for layer in text.layers[1:]:
            x = layer(x, attention_mask=mask, position_embeddings=rope)
        return F.cross_entropy(model.lm_head(text.norm(x[is_answer])), labels[is_answer]) + 0.1 * hint

    fit("text", text, head, steps, 3e-3, loss_of)


def published_weights(model: nn.Module) -> dict[str, Tensor]:
    """The weights under their published names. The tied output head is not among the parameters."""
    return {
        name.replace("model.visual.", "visual.").replace("model.language_model.", "model."): p.detach().bfloat16()
        for name, p in model.named_parameters()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "checkpoint")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scenes", type=int, default=40_000, help="scenes drawn for each stage")
    parser.add_argument("--vision-steps", type=int, default=2000)
    parser.add_argument("--text-steps", type=int, default=2500)
    args = parser.parse_args()

    start = time.monotonic()
    torch.manual_seed(args.seed)
    rng = random.Random(f"train {args.seed}")
    vocabulary = make_tokenizer(rng).to_str()

    def write(out: Path, weights: dict[str, Tensor]) -> None:
        write_checkpoint(out, SHAPE, weights, Tokenizer.from_str(vocabulary), MIN_PIXELS, MAX_PIXELS)

    # Training reads its configuration and chat template from the very files that it will ship.
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), random_weights(SHAPE, args.seed))
        model = Qwen2VLForConditionalGeneration(AutoConfig.from_pretrained(folder)).float()
        tokenizer = AutoTokenizer.from_pretrained(folder)

    train_vision(model.model.visual, rng, args.scenes, args.vision_steps)
    train_text(model, tokenizer, rng, args.scenes, args.text_steps)
    write(args.out, published_weights(model))
    print(f"{args.out}: {model.num_parameters():,} parameters, {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
