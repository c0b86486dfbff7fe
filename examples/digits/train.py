"""Trains the digit classifier, and writes digits.onnx and seven.json beside this file.

    pip install torch onnxscript scikit-learn
    python examples/digits/train.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository): 1,797 images of 8x8 pixels, each pixel from 0 (paper) to 16 (ink).
"""

import json
from pathlib import Path

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

HERE = Path(__file__).parent
FULL_INK = 16
EPOCHS = 30
BATCH = 32


class Classifier(nn.Module):
    """Images [batch, 1, 8, 8], with pixels as the data set has them, to one score for each digit."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(32 * 4 * 4, 32),
            nn.ReLU(),
            nn.Linear(32, 10),
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.layers(image / FULL_INK)


def train(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    classifier = Classifier()
    optimizer = torch.optim.AdamW(classifier.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(classifier(images[rows]), labels[rows]).backward()
            optimizer.step()
        schedule.step()
    return nn.Sequential(classifier, nn.Softmax(dim=1)).eval()


def export(network: nn.Module, example: torch.Tensor, destination: Path) -> None:
    program = torch.onnx.export(
        network,
        (example,),
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    # The exporter gives every node a stack trace, with the paths of the machine that ran it.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(destination, external_data=False)


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    seen, held_out = train_test_split(range(len(labels)), test_size=0.2, stratify=digits.target, random_state=0)

    network = train(images[seen], labels[seen])
    images, labels = images[held_out], labels[held_out]
    correct = (network(images).argmax(dim=1) == labels).sum()
    print(f"{correct} of {len(labels)} held-out digits are classified correctly")

    export(network, images, HERE / "digits.onnx")
    seven = images[labels == 7][:1]
    (HERE / "seven.json").write_text(json.dumps({"image": seven.tolist()}) + "\n")


if __name__ == "__main__":
    main()
