"""Seeded inputs for the networks: the same arguments always give the same arrays."""

from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

Tensors = dict[str, np.ndarray]

PROSE = Path(__file__).with_name("prose.txt")

# MiniLM and BERT share a vocabulary. The ids below the words are special or were never trained.
_PADDING, _START, _END = 0, 101, 102
_WORDS = (1000, 30522)


def text(batch: int, length: int, *, padded: bool = False, seed: int = 0) -> Tensors:
    """Token rows for MiniLM and BERT. With `padded`, each row ends early at a length of its own."""
    random = np.random.default_rng(seed)
    ends = random.integers(2, length, batch) if padded else np.full(batch, length)
    mask = np.arange(length) < ends[:, None]
    ids = np.where(mask, random.integers(*_WORDS, (batch, length)), _PADDING)
    ids[np.arange(batch), ends - 1] = _END
    ids[:, 0] = _START
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def images(batch: int, *, seed: int = 0) -> Tensors:
    """Noise at the scale of normalised photos, for ResNet-50 and ViT."""
    return {"pixel_values": np.random.default_rng(seed).standard_normal((batch, 3, 224, 224), dtype=np.float32)}


def sentences(count: int, *, seed: int = 0, repeating: bool = False) -> list[Tensors]:
    """One-sentence requests of log-normal round 18 tokens, 4 to 96. Lengths differ unless `repeating`."""
    lengths = np.arange(4, 97)
    density = np.exp(-0.5 * (np.log(lengths / 18) / 0.5) ** 2) / lengths
    chosen = np.random.default_rng(seed).choice(lengths, count, replace=repeating, p=density / density.sum())
    return [text(1, int(length), seed=seed + index) for index, length in enumerate(chosen)]


def noise(name: str, *shape: int, seed: int = 0) -> Tensors:
    return {name: np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)}


def prose(tokenizer_file: Path, length: int, *, chapter: int = 1) -> list[int]:
    """The ids of a story, told as often as it takes. Chapters differ from their first tokens on."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file)).compile()
    heading, story = (tokenizer.encode(each).ids for each in (f"{chapter}\n\n", PROSE.read_text()))
    return list(islice(chain(heading, cycle(story)), length))


def decoding(batch: int, length: int, past: int, *, seed: int = 0) -> Tensors:
    """New tokens for DistilGPT-2, after `past` that are in its cache."""
    random = np.random.default_rng(seed)
    feeds = {
        "input_ids": random.integers(0, 50257, (batch, length)),
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
    }
    names = (f"past.{layer}.{part}" for layer in range(6) for part in ("key", "value"))
    return feeds | {name: random.standard_normal((batch, 12, past, 64), dtype=np.float32) for name in names}


def piper_phonemes(count: int, *, seed: int = 0) -> Tensors:
    """Letters between Piper's start and end marks, with a gap after each. With no noise, every run is the same."""
    ids = np.zeros(2 * count + 3, np.int64)
    ids[::2] = [1, *np.random.default_rng(seed).integers(14, 39, count), 2]
    return {"input": ids[None], "input_lengths": np.array([len(ids)]), "scales": np.array([0, 1, 0], np.float32)}


def kokoro_phonemes(count: int, *, seed: int = 0) -> Tensors:
    """Letters between Kokoro's end marks, and one of its voices."""
    ids = np.array([[0, *np.random.default_rng(seed).integers(50, 69, count), 0]])
    style = np.loadtxt(Path(__file__).with_name("kokoro_voice.txt"), np.float32).reshape(1, 256)
    return {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}


def written_lines(height: int, width: int) -> Tensors:
    """Black text on white, scaled to between -1 and 1, for the OCR networks."""
    page = Image.new("RGB", (width, height), "white")
    lines = "\n".join(f"{number} quick brown foxes jump over the lazy dog" for number in range(2, 2 + height // 40))
    ImageDraw.Draw(page).multiline_text((4, 4), lines, "black", font_size=28, spacing=14)
    return {"x": (np.asarray(page, np.float32) / 127.5 - 1).transpose(2, 0, 1)[None].copy()}


def file_bytes(batch: int, *, seed: int = 0) -> Tensors:
    """The first and last kilobyte of some files, for Magika."""
    return {"bytes": np.random.default_rng(seed).integers(32, 127, (batch, 2048), np.int32)}
