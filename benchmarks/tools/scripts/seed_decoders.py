"""Makes small decoders with seeded weights, and exports them. Usage: seed_decoders.py TEXT_FILE FOLDER.

Each gets a folder, in which `original` is for transformers and `optimum` has the ONNX file.
"""

import sys
from pathlib import Path

import torch
from optimum.exporters.onnx import main_export, onnx_export_from_model
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_WIDE = _SIZES | {"intermediate_size": 128, "max_position_embeddings": 256}
_GROUPED = _WIDE | {"num_key_value_heads": 2}
_WINDOWED = _GROUPED | {"sliding_window": 24}
_GEMMA = _WINDOWED | {"head_dim": 32, "query_pre_attn_scalar": 24, "tie_word_embeddings": False}
ARCHITECTURES = {
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 32},
    "phi3": _GROUPED | {"original_max_position_embeddings": 256},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "mistral": _WINDOWED,
    "granite": _GROUPED | {"attention_multiplier": 0.2, "residual_multiplier": 0.7},
    "phi": _WIDE | {"hidden_size": 128},
    "gpt_neox": _WIDE,
    "gptj": _SIZES | {"rotary_dim": 8},
    "gpt_neo": _SIZES | {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 24},
    "opt": _SIZES | {"ffn_dim": 128, "init_std": 0.15},
    "falcon": _SIZES,
    "gpt_bigcode": _SIZES,
    "bloom": _SIZES,
    "mpt": _SIZES,
    "olmo2": _GROUPED,
    "stablelm": _GROUPED,
}

if __name__ == "__main__":
    text_file, root = sys.argv[1:]
    trained = ByteLevelBPETokenizer()
    trained.train(text_file, vocab_size=384, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<end>")
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    for name, sizes in ARCHITECTURES.items():
        torch.manual_seed(0)
        # With the usual small weights attention would be nearly even, and a wrong mask or angle would change no token.
        config = AutoConfig.for_model(name, vocab_size=len(tokenizer), initializer_range=0.15, **ids, **sizes)
        original, exported = Path(root, name, "original"), Path(root, name, "optimum")
        (model := AutoModelForCausalLM.from_config(config, attn_implementation="eager")).save_pretrained(original)
        tokenizer.save_pretrained(original)
        options = {"task": "text-generation-with-past", "do_validation": False}
        # Loaded by its name, a model would get the attention that leaves a soft cap out.
        if "attn_logit_softcapping" in sizes:
            onnx_export_from_model(model.eval(), exported, preprocessors=[tokenizer], **options)
            tokenizer.save_pretrained(exported)
        else:
            main_export(str(original), exported, **options)
