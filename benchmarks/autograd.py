"""PyTorch's own gradient of a pretrained network at its input, or for MiniLM at its word embeddings.

Usage: python autograd.py NAME GIVEN.npz RESULT.npz, in an environment that has requirements-export.txt. GIVEN holds
the network's inputs, and `seed`, the gradient of its output. RESULT holds `gradient`.

For ResNet-50, GIVEN also holds another implementation's result of each ReLU, as `arr_0` and so on. RESULT then has
`aligned`, the gradient when each ReLU gives that result and so takes the same side of its kink, and `drift`, how far
each of those results is from PyTorch's own, over its largest magnitude.
"""

import sys

import numpy as np
import torch
from transformers import AutoModel, AutoModelForImageClassification

Tensors = dict[str, torch.Tensor]


def minilm(given: Tensors, seed: torch.Tensor) -> Tensors:
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    x = model.get_input_embeddings()(given.pop("input_ids"))
    return {"gradient": torch.autograd.grad(model(inputs_embeds=x, **given).last_hidden_state, x, seed)[0]}


def resnet50(given: Tensors, seed: torch.Tensor) -> Tensors:
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    x, drift = given["pixel_values"].requires_grad_(), []
    (gradient,) = torch.autograd.grad(model(x).logits, x, seed)

    def align(module: torch.nn.Module, inputs: tuple[torch.Tensor], own: torch.Tensor) -> torch.Tensor:
        other = given[f"arr_{len(drift)}"]
        drift.append(((own - other).abs().max() / own.max()).item())
        return other + (inputs[0] - inputs[0].detach()) * (other > 0)

    for module in model.modules():
        if isinstance(module, torch.nn.ReLU):
            module.register_forward_hook(align)
    (aligned,) = torch.autograd.grad(model(x).logits, x, seed)
    return {"gradient": gradient, "aligned": aligned, "drift": torch.tensor(drift)}


if __name__ == "__main__":
    name, source, destination = sys.argv[1:]
    tensors = {key: torch.from_numpy(array) for key, array in np.load(source).items()}
    results = {"minilm": minilm, "resnet50": resnet50}[name](tensors, tensors.pop("seed"))
    np.savez(destination, **{key: tensor.numpy() for key, tensor in results.items()})
