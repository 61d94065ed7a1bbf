"""A script for an interpreter that has torch and transformers.

python in_transformers.py download NAME    prints the model's folder
python in_transformers.py compare A B      fails unless both load whole and compute the same
python in_transformers.py logits FOLDER... leaves logits.npy in each model's folder, or refused.txt
"""

import sys
import traceback
from pathlib import Path


def loaded(folder):
    import transformers

    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        # The grouped kernel needs wider experts than some samples have.
        folder,
        output_loading_info=True,
        experts_implementation="eager",
    )
    assert not loading["missing_keys"] and not loading["mismatched_keys"], loading
    return model


def outputs(folder):
    import torch
    import transformers

    model = loaded(folder)
    with torch.no_grad():
        logits = model(torch.arange(3, 19)[None]).logits
    if not (Path(folder) / "tokenizer.json").exists():
        return logits, ""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    return logits, tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])


def download(name):
    from huggingface_hub import snapshot_download

    print(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def compare(*folders):
    for a, b in zip(folders[::2], folders[1::2], strict=True):
        (expected, text), (found, other_text) = outputs(a), outputs(b)
        assert expected.equal(found) and text == other_text, b
        print(text)


def logits(*folders):
    import numpy as np
    import torch
    from in_mindformers import TOKENS

    for folder in map(Path, folders):
        try:
            with torch.no_grad():
                found = loaded(folder)(torch.tensor(TOKENS).long()).logits
            np.save(folder / "logits.npy", found[0].float().numpy())
        except Exception:
            (folder / "refused.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    {"download": download, "compare": compare, "logits": logits}[sys.argv[1]](*sys.argv[2:])
