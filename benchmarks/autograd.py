"""PyTorch's own gradient of a pretrained network at its input, or for MiniLM at its word embeddings.

Usage: python autograd.py NAME GIVEN.npz RESULT.npz, in an environment that has requirements-export.txt. GIVEN holds
the network's inputs, and `seed`, the gradient of its output. RESULT holds `gradient`.

For ResNet-50, GIVEN also holds another implementation's result of each ReLU, as `arr_0` and so on. RESULT then has
`aligned`, the gradient when each ReLU gives that result and so takes the same side of its kink, and `drift`, how far
each of those results is from PyTorch's own, over its largest magnitude. `plain` is PyTorch's
gradient without oneDNN, which rounds differently.

`resnet50-float64` exports that network in double precision, to RESULT.onnx, and gives its gradient.
"""

import sys
from functools import partial
from pathlib import Path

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
    with torch.backends.mkldnn.flags(enabled=False):
        (plain,) = torch.autograd.grad(model(x).logits, x, seed)

    def align(module: torch.nn.Module, inputs: tuple[torch.Tensor], own: torch.Tensor) -> torch.Tensor:
        other = given[f"arr_{len(drift)}"]
        drift.append(((own - other).abs().max() / own.max()).item())
        return other + (inputs[0] - inputs[0].detach()) * (other > 0)

    for module in model.modules():
        if isinstance(module, torch.nn.ReLU):
            module.register_forward_hook(align)
    (aligned,) = torch.autograd.grad(model(x).logits, x, seed)
    return {"gradient": gradient, "plain": plain, "aligned": aligned, "drift": torch.tensor(drift)}


def resnet50_float64(file: Path, given: Tensors, seed: torch.Tensor) -> Tensors:
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval().double()
    x = given["pixel_values"]
    torch.onnx.export(model, (x,), file, input_names=["pixel_values"], external_data=False)
    return {"gradient": torch.autograd.grad(model(x.requires_grad_()).logits, x, seed)[0]}


if __name__ == "__main__":
    name, source, destination = sys.argv[1:]
    tensors = {key: torch.from_numpy(array) for key, array in np.load(source).items()}
    in_float64 = partial(resnet50_float64, Path(destination).with_suffix(".onnx"))
    gradients = {"minilm": minilm, "resnet50": resnet50, "resnet50-float64": in_float64}
    results = gradients[name](tensors, tensors.pop("seed"))
    np.savez(destination, **{key: tensor.numpy() for key, tensor in results.items()})
