"""Exports one pretrained network as a user would: `torch.onnx.export` with its defaults and dynamic sizes.

Usage: python export.py NAME FILE, in an environment that has requirements-export.txt.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForImageClassification


def export_text_encoder(repository: str, destination: Path) -> None:
    # The exporter takes a size of 1 for a constant, and one tensor given twice for one input.
    names = ["input_ids", "attention_mask", "token_type_ids"]
    example = {name: torch.ones(2, 16, dtype=torch.int64) for name in names}
    axes = {0: "batch", 1: "sequence"}
    model = AutoModel.from_pretrained(repository)
    export(model, example, axes, ["last_hidden_state", "pooler_output"], destination)


def export_image_classifier(repository: str, destination: Path) -> None:
    example = {"pixel_values": torch.zeros(2, 3, 224, 224)}
    model = AutoModelForImageClassification.from_pretrained(repository)
    export(model, example, {0: "batch"}, ["logits"], destination)


def export(
    model: torch.nn.Module,
    example: dict[str, torch.Tensor],
    dynamic_axes: dict[int, str],
    outputs: list[str],
    destination: Path,
) -> None:
    torch.onnx.export(
        model.eval(),
        f=destination,
        kwargs=example,
        input_names=list(example),
        output_names=outputs,
        dynamic_shapes=dict.fromkeys(example, dynamic_axes),
        external_data=False,  # one file can be moved into place in one step
    )


RECIPES: dict[str, tuple[Callable[[str, Path], None], str]] = {
    "resnet50": (export_image_classifier, "microsoft/resnet-50"),
    "bert": (export_text_encoder, "google-bert/bert-base-uncased"),
    "vit": (export_image_classifier, "google/vit-base-patch16-224"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    recipe, repository = RECIPES[arguments.name]
    recipe(repository, arguments.file)


if __name__ == "__main__":
    main()
