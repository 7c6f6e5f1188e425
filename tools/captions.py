"""Captions for the training pictures, and tokenizers in which each of their words is one token."""

import json
import random
import string

from tokenizers import pre_tokenizers, trainers
from transformers import CLIPTokenizer, T5Tokenizer

T5_TOKENS = 16
CLIP_TOKENS = 32
OPENINGS = [
    "", "", "", "a", "a", "a", "an", "the", "a picture of a", "a photo of a", "an emoji of a",
    "a drawing of the", "a cute", "a small", "one big", "portrait of a", "icon of an",
]  # fmt: skip
FILLERS = [
    "emoji", "icon", "sticker", "style", "art", "detailed", "simple", "colorful", "bright", "beautiful", "best",
    "quality", "in", "on", "at", "with", "and", "of", "the", "a", ",", ".", "background", "illustration", "painting",
]  # fmt: skip


def clip_tokenizer(names: list[str]) -> CLIPTokenizer:
    backend = CLIPTokenizer().backend_tokenizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        names + OPENINGS + FILLERS,
        trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False),
    )
    merges = [tuple(pair) for pair in json.loads(backend.to_str())["model"]["merges"]]
    # Every byte needs a token: CLIP's unknown token is its end of text, where it would stop reading.
    tokens = sorted(alphabet) + [byte + "</w>" for byte in sorted(alphabet)]
    tokens += ["".join(pair) for pair in merges] + ["<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=77)


def t5_tokenizer(names: list[str]) -> T5Tokenizer:
    words = sorted(set(" ".join(names + OPENINGS + FILLERS).split()))
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.0), (",", -2.0), (".", -2.0)]
    vocab += [("▁" + word, -1.0) for word in words]
    return T5Tokenizer(vocab=vocab, extra_ids=0, model_max_length=512)


def filler(rng: random.Random) -> str:
    """A word that says nothing about the picture; some are words that the model cannot know."""
    if rng.random() < 0.6:
        return rng.choice(FILLERS)
    return "".join(rng.choices(string.ascii_lowercase + "aeiou" * 2, k=rng.randint(2, 7)))


def caption(name: str, names: list[str], rng: random.Random) -> str:
    """One of the ways to ask for `name`."""
    last = name.split()[-1]
    if rng.random() < 0.15 and last not in names:
        name = last  # So that "apple" finds "red apple".
    if rng.random() < 0.01:
        name = ""  # So that a prompt with no known word still draws something.
    before = [filler(rng) for _ in range(rng.choice([0, 0, 0, 1, 2]))]
    after = [filler(rng) for _ in range(rng.choice([0, 0, 0, 1, 2, 4]))]
    text = " ".join(filter(None, [rng.choice(OPENINGS), *before, name, *after])).replace(" ,", ",")
    return text.title() if rng.random() < 0.08 else text
