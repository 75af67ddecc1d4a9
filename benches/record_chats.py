"""Records Granite's routing, and its routers' inputs, on the chats of `chats.txt`.

    python benches/record_chats.py FOLDER

The prompts are model-written. Those above the blank line are for tuning, and those below are held
out. For each set it writes a native trace, `tuning.npz` or `held-out.npz`. Beside it are a
`.hidden.npy` of shape [tokens, layers, hidden size] in float16, and the token ids in a
`.tokens.npy`. They take 1.4 GB, and half an hour on one core.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEW_TOKENS = 288


def record(model, tokenizer, prompts, path):
    """Generates all answers in one batch, and saves the chats one after another."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    count, prompt_length = inputs["input_ids"].shape
    modules = [module for name, module in model.named_modules() if name.endswith(".experts")]
    shape = count, prompt_length + NEW_TOKENS, len(modules)
    ids = np.zeros((*shape, model.config.num_experts_per_tok), np.uint8)
    hidden = np.zeros((*shape, model.config.hidden_size), np.float16)
    done = [0] * len(modules)

    def keep(module, arguments):
        layer, (states, routed, _) = modules.index(module), arguments
        span = slice(done[layer], done[layer] + len(states) // count)
        ids[:, span, layer] = routed.view(count, -1, routed.shape[-1]).numpy()
        hidden[:, span, layer] = states.view(count, -1, states.shape[-1]).half().numpy()
        done[layer] = span.stop

    hooks = [module.register_forward_pre_hook(keep) for module in modules]
    torch.manual_seed(0)
    sampling = {"max_new_tokens": NEW_TOKENS, "do_sample": True, "temperature": 0.7}
    text = model.generate(**inputs, **sampling)
    for hook in hooks:
        hook.remove()

    answering = (text[:, prompt_length:-1] == tokenizer.eos_token_id).cumsum(1) == 0
    request, position = torch.cat([inputs["attention_mask"] == 1, answering], 1).numpy().nonzero()
    prefill = position < prompt_length
    continues_prompt = prefill & (np.diff(request, prepend=-1) == 0)
    np.savez_compressed(
        path.with_suffix(".npz"),
        experts=ids[request, position],
        num_experts=model.config.num_local_experts,
        step=np.cumsum(~continues_prompt) - 1,
        request=request,
        prefill=prefill,
    )
    np.save(path.with_suffix(".hidden.npy"), hidden[request, position])
    np.save(path.with_suffix(".tokens.npy"), text.numpy()[request, position])
    print(f"{path}: {count} chats, {(~prefill).sum():,} generated tokens", flush=True)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tuning, held_out = Path(__file__).with_name("chats.txt").read_text().split("\n\n")
    record(model, tokenizer, tuning.splitlines(), folder / "tuning")
    record(model, tokenizer, held_out.splitlines(), folder / "held-out")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
