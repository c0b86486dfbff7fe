"""Seeded inputs for the networks: the same arguments always give the same arrays."""

import numpy as np

Tensors = dict[str, np.ndarray]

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


def sentences(count: int, *, seed: int = 0) -> list[Tensors]:
    """One-sentence requests, no two of one length, drawn like real traffic: log-normal round 18 tokens, 4 to 96."""
    lengths = np.arange(4, 97)
    density = np.exp(-0.5 * (np.log(lengths / 18) / 0.5) ** 2) / lengths
    chosen = np.random.default_rng(seed).choice(lengths, count, replace=False, p=density / density.sum())
    return [text(1, int(length), seed=seed + index) for index, length in enumerate(chosen)]
