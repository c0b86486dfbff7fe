"""Works out a model's task from its tensors and its files, as sentence-transformers and transformers would.

Whatever would change an answer and is not understood raises InvalidArgumentError, which says why there is no task.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from inferloom.errors import InvalidArgumentError
from inferloom.serving.text.files import (
    Companions,
    DenseConfig,
    LibraryConfig,
    Module,
    NetworkConfig,
    SentenceConfig,
    TokenizerConfig,
)
from inferloom.serving.text.heads import ACTIVATIONS, Head, Stage
from inferloom.serving.text.settings import POOLINGS, TextSettings
from inferloom_client.descriptors import UNKNOWN, Description, TensorDescriptor, signature

INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")

_MODULES = "modules.json"
_USUAL_LENGTH, _NO_LENGTH = 512, 10**9
# These count positions from 2.
_ROBERTA_TYPES = ("camembert", "data2vec-text", "longformer", "mpnet", "roberta", "xlm-roberta", "xlm-roberta-xl")
_POOLING_SWITCHES = dict(
    zip(
        POOLINGS,
        ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"),
        strict=True,
    )
)


@dataclass(frozen=True)
class Recipe:
    task: str
    # The network's output, and what is done to it.
    output: str
    stages: Sequence[Stage]
    # For the log.
    summary: str
    labels: Sequence[str] = ()
    normalizes: bool = False
    # How many of an embedding's elements are kept, if not all.
    dimensions: int | None = None
    # Goes before every text.
    prompt: str = ""
    lower_case: bool = False
    max_length: int = _USUAL_LENGTH
    keeps_end: bool = False


def find_recipe(description: Description, files: Companions, settings: TextSettings) -> Recipe:
    _check_inputs(description.inputs)
    config, library = files.optional("config.json", NetworkConfig), _library(files)
    sentence = files.optional("sentence_bert_config.json", SentenceConfig)
    tokenizer = files.optional("tokenizer_config.json", TokenizerConfig)
    scores = _scores(description.outputs, config, settings)
    if scores and settings.task != "embed":
        recipe = _scoring(scores, config, settings)
    elif settings.task in (None, "embed"):
        recipe = _embedding(description.outputs, config, files, settings)
    else:
        raise InvalidArgumentError(
            f"no output has a fixed number of scores for each text: {_list(description.outputs)}"
        )
    return replace(
        recipe,
        prompt=library.prompts.get(library.default_prompt_name or "") or "",
        lower_case=sentence.do_lower_case,
        max_length=settings.max_length or sentence.max_seq_length or _max_length(config, tokenizer),
        keeps_end=tokenizer.truncation_side == "left",
    )


def _check_inputs(inputs: Sequence[TensorDescriptor]) -> None:
    if INPUTS[0] not in (each.tensor_name for each in inputs):
        raise InvalidArgumentError(f"it has no input named {INPUTS[0]!r}")
    for each in inputs:
        name, shape = each.tensor_name, each.user_shape
        if name not in INPUTS and not each.optional:
            raise InvalidArgumentError(f"it needs the input {name!r}, and a tokeniser gives {', '.join(INPUTS)}")
        if name in INPUTS and shape not in (None, (1, UNKNOWN), (UNKNOWN, UNKNOWN)):
            raise InvalidArgumentError(
                f"input {name!r} is {signature(each)}; export it as [batch, sequence], with a dynamic sequence"
            )


def _max_length(config: NetworkConfig, tokenizer: TokenizerConfig) -> int:
    positions = config.max_position_embeddings or config.n_positions or 0
    stated = (tokenizer.model_max_length or 0, positions - 2 * (config.model_type in _ROBERTA_TYPES))
    return int(min((length for length in stated if 0 < length < _NO_LENGTH), default=_USUAL_LENGTH))


def _scores(
    outputs: Sequence[TensorDescriptor], config: NetworkConfig, settings: TextSettings
) -> TensorDescriptor | None:
    is_stated = settings.task in ("rerank", "classify") or any(
        name.endswith("ForSequenceClassification") for name in config.architectures or ()
    )
    candidates = [each for each in outputs if each.tensor_name == "logits"] or outputs[:is_stated]
    return next((each for each in candidates if _width(each, 2)), None)


def _scoring(scores: TensorDescriptor, config: NetworkConfig, settings: TextSettings) -> Recipe:
    name, count = scores.tensor_name, _width(scores, 2)
    is_multi_label = config.problem_type == "multi_label_classification"
    if (settings.task or ("rerank" if count == 1 and not is_multi_label else "classify")) == "rerank":
        if count != 1:
            raise InvalidArgumentError(f"output {name!r} has {count} scores for each text, and reranking needs one")
        return Recipe("rerank", name, [Head.sigmoid], f"the sigmoid of {name}")
    labels = [str((config.id2label or {}).get(index, f"LABEL_{index}")) for index in range(count)]
    if len(set(labels)) < count:
        raise InvalidArgumentError("config.json gives two labels the same name")
    if config.problem_type == "regression":
        return Recipe("classify", name, [], f"{name} as they are", labels)
    stage = Head.sigmoid if is_multi_label or count == 1 else Head.softmax
    return Recipe("classify", name, [stage], f"the {stage.__name__} of {name}", labels)


def _embedding(
    outputs: Sequence[TensorDescriptor], config: NetworkConfig, files: Companions, settings: TextSettings
) -> Recipe:
    if (library := _library(files)).model_type != LibraryConfig().model_type:
        raise InvalidArgumentError(f"it is a {library.model_type} of sentence-transformers, with no output of scores")
    hidden = config.hidden_size or config.dim or config.d_model
    named = [each for each in outputs if each.tensor_name in ("last_hidden_state", "token_embeddings")]
    sized = [each for each in outputs if each.tensor_name != "logits" and hidden in (None, _width(each, 3))]
    tokens = next((each for each in named + sized if _width(each, 3)), None)
    pooled = next((each for each in outputs if each.tensor_name == "sentence_embedding" and _width(each, 2)), None)
    modules = [each for each in files.optional(_MODULES, list[Module]) if each.kind not in ("Transformer", "Dropout")]
    kinds = [module.kind for module in modules]
    normalizes = kinds[-1:] == ["Normalize"]
    modules = modules[: len(modules) - normalizes]

    # Some exports hold the modules already, and then come without their weights.
    if pooled and not (tokens and (settings.pooling or kinds[: len(modules)] == ["Pooling"])):
        output, stages, summary = pooled.tensor_name, [], pooled.tensor_name
    elif tokens is None:
        raise InvalidArgumentError(f"no output has a vector for each token or scores for each text: {_list(outputs)}")
    elif _MODULES not in files:
        mode, normalizes = settings.pooling or "mean", True
        output, stages = tokens.tensor_name, [partial(Head.pool, modes=[mode])]
        summary = f"{mode} pooling" + (f" (assumed, since there is no {_MODULES})" * (not settings.pooling))
    elif kinds[:1] != ["Pooling"]:
        raise InvalidArgumentError(f"{_MODULES} has no Pooling after the network")
    else:
        modes = [settings.pooling] if settings.pooling else _pooling_modes(modules[0], files, library)
        output, stages = tokens.tensor_name, [partial(Head.pool, modes=modes)]
        stages += [_stage(module, files) for module in modules[1:]]
        summary = ", ".join([f"{' and '.join(modes)} pooling", *kinds[1 : len(modules)]])
    normalizes = normalizes if settings.normalize is None else settings.normalize
    return Recipe(
        "embed",
        output,
        [*stages, *[Head.normalize] * normalizes],
        summary + ", normalised" * normalizes,
        normalizes=normalizes,
        dimensions=library.truncate_dim,
    )


def _pooling_modes(module: Module, files: Companions, library: LibraryConfig) -> list[str]:
    config = files.json(name := f"{module.path}/config.json", dict[str, Any])
    if config.get("include_prompt") is False and library.prompts.get(library.default_prompt_name or ""):
        raise InvalidArgumentError(f"{name} leaves the default prompt out of the pooling, which is not supported")
    switched = [mode for mode, key in _POOLING_SWITCHES.items() if config.get(f"pooling_mode_{key}")]
    given = config.get("pooling_mode") or switched or "mean"
    modes = given if isinstance(given, list) else [given]
    if not all(mode in POOLINGS for mode in modes):
        raise InvalidArgumentError(f"{name} asks for the pooling {given!r}; expected some of {', '.join(POOLINGS)}")
    return modes


def _stage(module: Module, files: Companions) -> Any:
    if module.kind == "Normalize":
        return Head.normalize
    if module.kind != "Dense":
        raise InvalidArgumentError(f"{_MODULES} lists a {module.kind} after the pooling, which is not supported")
    config = files.json(name := f"{module.path}/config.json", DenseConfig)
    activation = config.activation_function.rpartition(".")[2]
    if activation not in ACTIVATIONS or config.use_residual:
        wanted = "a residual" if config.use_residual else f"the activation {activation}"
        raise InvalidArgumentError(f"{name} asks for {wanted}, which is not supported")
    weights = files.weights(name := f"{module.path}/model.safetensors")
    if np.ndim(weights.get("linear.weight", 0)) != 2:
        raise InvalidArgumentError(f"{name} has no matrix named linear.weight")
    return partial(Head.dense, weight=weights["linear.weight"], bias=weights.get("linear.bias"), activation=activation)


def _library(files: Companions) -> LibraryConfig:
    return files.optional("config_sentence_transformers.json", LibraryConfig)


def _width(tensor: TensorDescriptor, rank: int) -> int:
    """The last size of a tensor of floats that has this rank. 0 if it is another, or if the size is not fixed."""
    shape = tensor.user_shape or ()
    return max(shape[-1], 0) if len(shape) == rank and "float" in tensor.data_type.name else 0


def _list(outputs: Sequence[TensorDescriptor]) -> str:
    return ", ".join(f"{each.tensor_name} is {signature(each)}" for each in outputs[:3])
