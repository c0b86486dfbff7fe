"""Writes down what transformers generates. Usage: decode_greedily.py CASES_FILE ANSWERS_FILE.

A case has a `source`, a `count` of tokens to make, and `requests`, each with a `prompt` or `messages`.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def answers(source: str, count: int, requests: list[dict]) -> list[dict]:
    tokenizer = AutoTokenizer.from_pretrained(source)
    # Only eager attention applies a soft cap.
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    model.generation_config.eos_token_id = None
    found = []
    for request in requests:
        if "messages" in request:
            prompt = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True)
        else:
            prompt = tokenizer.encode(request["prompt"])
        ids = torch.tensor([prompt])
        made = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
        found.append({"prompt": prompt, "tokens": made[0, len(prompt) :].tolist()})
    return found


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: answers(**case) for name, case in cases.items()}))
