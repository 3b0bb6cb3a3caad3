"""Compares pretrained models under the back end `tilery` with their eager outputs.

    python tests/pretrained_models.py [NAME ...]

It downloads them from Hugging Face.
"""

import logging
import sys

import torch
import transformers

from tilery.inductor import compile_graph

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "microsoft/resnet-50",
    "facebook/dinov2-small",
]
TEXTS = ["A kernel says what to compute, and a compiler says how.", "So it goes."]
#: Of the largest value.
TOLERANCE = 1e-4


def batches(name, model):
    """Two of different sizes, so that the second compiles with dynamic shapes."""
    if model.main_input_name == "pixel_values":
        return [{"pixel_values": torch.randn(count, 3, 224, 224)} for count in (1, 2)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return [tokenizer(texts, padding=True, return_tensors="pt") for texts in (TEXTS[:1], TEXTS)]


@torch.no_grad()
def error(name):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=compile_graph, options={"products": "tilery"})
    pairs = [(compiled(**batch)[0], model(**batch)[0]) for batch in batches(name, model)]
    return torch.stack(
        [(got - wanted).abs().max() / wanted.abs().max() for got, wanted in pairs]
    ).max()


if __name__ == "__main__":
    logging.basicConfig()
    errors = {name: float(error(name)) for name in sys.argv[1:] or MODELS}
    for name, found in errors.items():
        print(f"{name}: {found:.1e} of the largest value")
    raise SystemExit(not all(found < TOLERANCE for found in errors.values()))
