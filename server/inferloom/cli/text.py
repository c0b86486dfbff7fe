"""`inferloom embed` and `rerank`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from inferloom.cli import flags, tensor_files, terminal
from inferloom_client import Client

_Texts = Annotated[list[str], typer.Argument(metavar="TEXT...", help="Each argument is one text.")]
_NoTruncate = Annotated[bool, flags.flag("--no-truncate", "Refuse a text that is longer than the model takes.")]
_Version = Annotated[int | None, flags.version_flag("The version to run; by default the highest.")]


def embed(
    model: flags.ModelName,
    texts: _Texts,
    save: Annotated[Path | None, flags.flag("--save", "Write the vectors to this .npy, .npz or .json file.")] = None,
    no_truncate: _NoTruncate = False,
    timeout: flags.Timeout = 300,
    version: _Version = None,
    as_json: flags.AsJson = False,
    *,
    remote: flags.Remote,
) -> None:
    """Turn texts into vectors."""
    if save:
        tensor_files.check_writable(save)
    with remote.connect(Client) as client:
        vectors = client.embed(model, texts, truncate=not no_truncate, version=version, timeout=timeout)
    if save:
        tensor_files.write(save, {"embeddings": vectors})
    if as_json:
        terminal.print_json(vectors.tolist())
        return
    print(f"float32 {list(vectors.shape)}" + (f", saved in {save}" if save else ""))
    for vector in () if save else vectors:
        print(" ", np.array2string(vector, 116, precision=4, threshold=8, edgeitems=4, sign=" ", floatmode="fixed"))


def rerank(
    model: flags.ModelName,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="What the texts should answer.")],
    texts: _Texts,
    no_truncate: _NoTruncate = False,
    timeout: flags.Timeout = 300,
    version: _Version = None,
    as_json: flags.AsJson = False,
    *,
    remote: flags.Remote,
) -> None:
    """Rank texts by how well they answer a query, the best first."""
    with remote.connect(Client) as client:
        scores = client.rerank(model, query, texts, truncate=not no_truncate, version=version, timeout=timeout)
    order = np.argsort(-scores, kind="stable").tolist()
    if as_json:
        terminal.print_json([{"index": each, "score": scores[each].item(), "text": texts[each]} for each in order])
    else:
        terminal.print_table(("Score", "Index", "Text"), ((f"{scores[each]:.4f}", each, texts[each]) for each in order))
