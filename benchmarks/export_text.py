"""Saves a text model with an ONNX file, as a user would, and what its own library answers.

Usage: python export_text.py TASK:REPOSITORY FOLDER, in an environment with requirements-export.txt. FOLDER has
texts.json, and gets the model's files, onnx/model.onnx and answers.json. A reranker scores every pair of the texts.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Positional(nn.Module):
    def __init__(self, model: nn.Module, inputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs = model, inputs

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.inputs, tensors, strict=True)))[0]


def export(model: nn.Module, tokenizer: transformers.PreTrainedTokenizerBase, output: str, folder: Path) -> None:
    example = dict(tokenizer(["A short one.", "And one that is longer."], padding=True, return_tensors="pt"))
    (folder / "onnx").mkdir()
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    torch.onnx.export(
        Positional(model, [*example]).eval(),
        tuple(example.values()),
        folder / "onnx/model.onnx",
        input_names=[*example],
        output_names=[output],
        dynamic_axes=axes | {output: {0: "batch"} if output == "logits" else axes["input_ids"]},
        dynamo=False,
    )


def rebuilt(folder: Path) -> SentenceTransformer:
    """MiniLM under other modules, in the files that this version of the library writes."""
    torch.manual_seed(0)
    pooling = modules.Pooling(384, ("cls", "max", "weightedmean", "lasttoken", "mean_sqrt_len_tokens"))
    stages = [modules.Transformer(_MINILM, max_seq_length=40), pooling, modules.Dense(5 * 384, 64)]
    SentenceTransformer(modules=stages, prompts={"query": "query: "}, default_prompt_name="query").save(str(folder))
    return SentenceTransformer(str(folder))


def embed(name: str, texts: list[str], folder: Path) -> object:
    if name == "rebuilt":
        model = rebuilt(folder)
    else:
        model = SentenceTransformer(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
        snapshot_download(name, allow_patterns=["*.json"], local_dir=folder)
    answers = model.encode(texts).tolist()
    export(model[0].auto_model, model.tokenizer, "last_hidden_state", folder)
    return answers


def score(task: str, name: str, texts: list[str], folder: Path) -> object:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for part in (model.config, tokenizer):
        part.save_pretrained(folder)

    @torch.no_grad()
    def logits(*parts: str) -> torch.Tensor:
        return model(**tokenizer(*([part] for part in parts), truncation=True, return_tensors="pt")).logits[0]

    if task == "rerank":
        answers: list = [[logits(query, text).sigmoid().item() for text in texts] for query in texts]
    else:
        labels = model.config.id2label
        answers = [{labels[at]: each for at, each in enumerate(logits(text).softmax(0).tolist())} for text in texts]
    export(model, tokenizer, "logits", folder)
    return answers


def main() -> None:
    (task, name), folder = sys.argv[1].split(":"), Path(sys.argv[2])
    texts = json.loads((folder / "texts.json").read_text())
    answers = embed(name, texts, folder) if task == "embed" else score(task, name, texts, folder)
    (folder / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
