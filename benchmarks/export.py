"""Exports one network as a user would: `torch.onnx.export` with its defaults and dynamic sizes.

Usage: python export.py NAME FILE, in an environment that has requirements-export.txt. A NAME that ends in
`-torchscript` goes through PyTorch's older exporter.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import nn

_OLDER_EXPORTER = "-torchscript"


class Recipe(NamedTuple):
    model: nn.Module
    # The exporter takes a size of 1 for a constant, and one tensor given twice for one input.
    example: dict[str, torch.Tensor]
    dynamic_axes: dict[str, dict[int, str]]
    outputs: list[str]


def text_encoder(repository: str) -> Recipe:
    names = ["input_ids", "attention_mask", "token_type_ids"]
    example = {name: torch.ones(2, 16, dtype=torch.int64) for name in names}
    axes = dict.fromkeys(names, {0: "batch", 1: "sequence"})  # noqa: RUF024
    return Recipe(
        transformers.AutoModel.from_pretrained(repository), example, axes, ["last_hidden_state", "pooler_output"]
    )


def image_classifier(repository: str) -> Recipe:
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    return Recipe(model, {"pixel_values": torch.zeros(2, 3, 224, 224)}, {"pixel_values": {0: "batch"}}, ["logits"])


class CachedDecoder(nn.Module):
    """A language model that takes and gives its key-value cache as plain tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, position_ids: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        answer = self.model(input_ids, past_key_values=cache, attention_mask=attention_mask, position_ids=position_ids)
        return answer.logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def decoder(repository: str) -> Recipe:
    model = transformers.AutoModelForCausalLM.from_pretrained(repository)
    config = model.config
    cached = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    example = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
    }
    axes = {name: {0: "batch", 1: "total" if name == "attention_mask" else "sequence"} for name in example}
    for name in cached:
        example[f"past.{name}"] = torch.zeros(2, config.n_head, 5, config.n_embd // config.n_head)
        axes[f"past.{name}"] = {0: "batch", 2: "past"}
    return Recipe(CachedDecoder(model), example, axes, ["logits", *(f"present.{name}" for name in cached)])


def speech_encoder(repository: str) -> Recipe:
    model = transformers.WhisperModel.from_pretrained(repository).encoder
    example = {"input_features": torch.zeros(2, 80, 3000)}
    return Recipe(model, example, {"input_features": {0: "batch"}}, ["last_hidden_state"])


class UNet(nn.Module):
    """Three halvings, undone by a transposed convolution, a bilinear resize and a nearest-neighbour one."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([self._block(3, 16), self._block(16, 32), self._block(32, 64)])
        self.bottom = nn.Sequential(nn.Conv2d(64, 128, 3, padding=1), nn.GroupNorm(8, 128), nn.SiLU())
        bilinear = nn.Sequential(nn.Conv2d(64, 32, 1), nn.Upsample(scale_factor=2, mode="bilinear"))
        nearest = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(32, 16, 1), nn.InstanceNorm2d(16, affine=True))
        self.grow = nn.ModuleList([nn.ConvTranspose2d(128, 64, 4, 2, 1), bilinear, nearest])
        self.up = nn.ModuleList([self._block(128, 64), self._block(64, 32), self._block(32, 16)])
        self.head = nn.Sequential(nn.Conv2d(16, 12, 3, padding=1, padding_mode="reflect"), nn.PixelShuffle(2))

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        x, skips = pixel_values, []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def mobilenet() -> nn.Module:
    return transformers.MobileNetV2ForImageClassification(
        transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    )


def untrained(create: Callable[[], nn.Module], axes: dict[int, str], output: str) -> Recipe:
    """Seeded weights. Batch norms get the statistics of some noise, so that no layer's values die away."""
    torch.manual_seed(0)
    model = create().train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.normal_(module.bias, 1.0, 0.2)
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return Recipe(model, {"pixel_values": torch.zeros(2, 3, 224, 224)}, {"pixel_values": axes}, [output])


def export(recipe: Recipe, destination: Path, is_older: bool) -> None:
    model, example, axes, outputs = recipe
    if isinstance(model, CachedDecoder):
        listed = list(axes.values())
        arguments = {"args": tuple(example.values()), "dynamic_shapes": (*listed[:3], tuple(listed[3:]))}
    else:
        arguments = {"args": (), "kwargs": example, "dynamic_shapes": axes}
    if is_older:
        arguments |= {"dynamo": False, "dynamic_shapes": None, "dynamic_axes": axes}
    # One file can be moved into place in one step.
    torch.onnx.export(
        model.eval(), f=destination, input_names=list(example), output_names=outputs, external_data=False, **arguments
    )


RECIPES: dict[str, Callable[[], Recipe]] = {
    "resnet50": partial(image_classifier, "microsoft/resnet-50"),
    "bert": partial(text_encoder, "google-bert/bert-base-uncased"),
    "vit": partial(image_classifier, "google/vit-base-patch16-224"),
    "distilgpt2": partial(decoder, "distilbert/distilgpt2"),
    "whisper": partial(speech_encoder, "openai/whisper-tiny"),
    "mobilenet": partial(untrained, mobilenet, {0: "batch"}, "logits"),
    "unet": partial(untrained, UNet, {0: "batch", 2: "height", 3: "width"}, "image"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*RECIPES, *(name + _OLDER_EXPORTER for name in RECIPES)])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    recipe = RECIPES[arguments.name.removesuffix(_OLDER_EXPORTER)]()
    export(recipe, arguments.file, arguments.name.endswith(_OLDER_EXPORTER))


if __name__ == "__main__":
    main()
