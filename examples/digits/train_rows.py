"""Trains a recurrent network that reads a digit one row of pixels at a time, and writes rows.onnx beside this file.

It needs what train.py needs, and learns from the same images.
"""

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from train import BATCH, EPOCHS, FULL_INK, HERE

MEMORY = 32


class Reader(nn.Module):
    """One row [batch, 8] and the memory of those before it, to probabilities and the next memory."""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(8, MEMORY), nn.Linear(MEMORY, 10)

    def forward(self, row: torch.Tensor, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        memory = self.cell(row / FULL_INK, memory)
        return self.head(memory).softmax(dim=1), memory


def read(reader: Reader, images: torch.Tensor) -> list[torch.Tensor]:
    """The probabilities after each row."""
    memory, guesses = torch.zeros(len(images), MEMORY), []
    for row in images.unbind(dim=1):
        probabilities, memory = reader(row, memory)
        guesses.append(probabilities)
    return guesses


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32), torch.tensor(digits.target)
    seen, held_out = train_test_split(range(len(labels)), test_size=0.2, stratify=digits.target, random_state=0)

    reader = Reader()
    optimizer = torch.optim.AdamW(reader.parameters(), lr=1e-2)
    for _ in range(EPOCHS):
        for rows in torch.tensor(seen)[torch.randperm(len(seen))].split(BATCH):
            optimizer.zero_grad()
            sum(nn.functional.nll_loss(each.log(), labels[rows]) for each in read(reader, images[rows])).backward()
            optimizer.step()
    correct = (read(reader, images[held_out])[-1].argmax(dim=1) == labels[held_out]).sum()
    print(f"{correct} of {len(held_out)} held-out digits are classified correctly")

    program = torch.onnx.export(
        reader.eval(),
        (torch.zeros(2, 8), torch.zeros(2, MEMORY)),
        input_names=["row", "memory"],
        output_names=["probabilities", "next_memory"],
        dynamic_shapes=({0: "batch"}, {0: "batch"}),
        verbose=False,
    )
    ClearMetadataAndDocStringPass()(program.model)
    program.save(HERE / "rows.onnx", external_data=False)


if __name__ == "__main__":
    main()
