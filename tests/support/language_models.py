"""Tiny language models with random weights, and what transformers answers with them in-process."""

import functools
import os
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

WORDS = "the a cat dog sat on mat and ran far from home end stop it is".split()  # noqa: SIM905
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def can_batch():
    return bool(find_spec("transformers")) and not version("transformers").startswith("4.")


def skip_without(device):
    import pytest
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def sentencepiece_tokenizer():
    """As Llama 2's: a word's token has its leading space, and rare characters are several bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = ["<unk>", "</s>", "▁", *(f"▁{word}" for word in WORDS), *"abcdefghijklmnopqrstuvwxyz"]
    pieces += [f"<0x{byte:02X}>" for byte in sorted({*"é€🙂:\n".encode()})]
    inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    special = {"unk_token": "<unk>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **special)


def tiny(kind="llama", config=(), **generation):
    """It says only words and letters, and never ends unless `eos_token_id` is given."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    tokenizer = sentencepiece_tokenizer()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind not in ("gpt2", "bloom"):
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    if kind != "bloom":
        sizes |= {"max_position_embeddings": 4096}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    others = {"vocab_size": len(tokenizer), "initializer_range": 0.3, "tie_word_embeddings": False}
    torch.manual_seed(0)
    settings = sizes | ids | others | dict(config)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings)).eval()
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids("z") + 1 :] = 0
    model.generation_config = GenerationConfig(**generation)
    return model, tokenizer


def watched(folder, **keywords):
    """Logs the tokens of each step in `steps`, and obeys the files `slow` and `raise`."""
    model, tokenizer = tiny(**keywords)

    def before_step(_, inputs):
        with open(Path(folder, "steps"), "a") as log:
            print(inputs[0].numel(), file=log)
        if os.path.exists(f"{folder}/slow"):
            time.sleep(0.05)
        if os.path.exists(order := f"{folder}/raise"):
            raise {"error": RuntimeError, "exit": SystemExit}[Path(order).read_text()]("as told")

    model.get_input_embeddings().register_forward_pre_hook(before_step)
    return model, tokenizer


def faulting_once(order):
    """If that file exists, the next step that runs Python reads out of bounds on the GPU."""
    model, tokenizer = tiny()

    def before_step(_, inputs):
        if os.path.exists(order):
            os.unlink(order)
            return inputs[0] + 10**6
        return None

    model.get_input_embeddings().register_forward_pre_hook(before_step)
    return model, tokenizer


def reciting(text):
    """At position n, it says token n + 1 of the text, and then ends."""
    import torch

    model, tokenizer = tiny("gpt2", {"hidden_size": 64}, eos_token_id=1)
    ids = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    with torch.no_grad():
        for weights in model.parameters():
            weights.zero_()
        model.transformer.ln_f.weight.fill_(1)
        for position, token in enumerate(ids[1:]):
            model.transformer.wpe.weight[position, position] = 1
            model.lm_head.weight[token, position] = 1
    return model, tokenizer


def blind_to_its_batch():
    """It drops the mask that keeps the requests of a batch apart."""
    model, tokenizer = tiny()

    def drop_mask(_, args, kwargs):
        if (mask := kwargs["attention_mask"]) is not None and "read_index" in kwargs:
            return args, kwargs | {"attention_mask": mask * 0}
        return None

    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(drop_mask, with_kwargs=True)
    return model, tokenizer


def own_ids(model, prompt, count, **settings):
    import torch

    ids = torch.tensor([prompt], device=model.device)
    settings = {"do_sample": False, "max_new_tokens": count} | settings
    made = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return made[0, len(prompt) :].tolist()


def own_text(model, tokenizer, prompt, count):
    if isinstance(prompt, str):
        ids = tokenizer(prompt)["input_ids"]
    else:
        chat = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)
        ids = chat["input_ids"]
    decode = functools.partial(
        tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return decode(ids + own_ids(model, ids, count)).removeprefix(decode(ids))
