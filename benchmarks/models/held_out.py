"""Models that were written after the back end, which was not changed for them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn, randint, randn

from benchmarks.models.cases import VOCABULARY, Case


def unet() -> Case:
    def stage(*widths: int) -> Any:
        pairs = pairwise((*widths, widths[-1]))
        layers = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairs]
        return nn.Sequential(*chain(*layers)).eval()

    downs, middle = [stage(3, 32), stage(32, 64)], stage(64, 128)
    ups, last = [stage(192, 64), stage(96, 32)], nn.Conv2d(32, 2, 1)
    enlarged = partial(F.interpolate, scale_factor=2, mode="bilinear")

    def segment(x: Tensor) -> Any:
        skips = []
        for down in downs:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = middle(x)
        for up in ups:
            x = up(torch.cat([enlarged(x), skips.pop()], 1))
        return last(x)

    return Case(segment, (randn(1, 3, 128, 128),))


def convnext() -> Case:
    config = transformers.ConvNextConfig(depths=[1, 1, 1, 1], layer_scale_init_value=1.0)
    model = transformers.ConvNextModel(config).eval()
    return Case(lambda x: model(x).pooler_output, (randn(1, 3, 224, 224),))


def t5_encoder() -> Case:
    sizes = {"vocab_size": VOCABULARY, "num_layers": 2}
    config = transformers.T5Config(feed_forward_proj="gated-gelu", **sizes)
    model = transformers.T5EncoderModel(config).eval()
    return Case(lambda ids: model(ids).last_hidden_state, (randint(VOCABULARY, (2, 40)),))


def qwen_decoding_frozen() -> Case:
    """A step for eight sequences."""
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "vocab_size": 8192}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(num_hidden_layers=2, **sizes, **heads)
    model = transformers.Qwen2ForCausalLM(config).eval()

    def step(ids: Tensor, past: Tensor) -> Any:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        return model(ids, None, None, cache).logits

    return Case(step, (randint(8192, (8, 1)), randn(2, 2, 8, 2, 96, 64)), is_frozen=True)


def cnn_training() -> Case:
    stages = [
        (nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(8, b), nn.SiLU(), nn.AvgPool2d(2))
        for a, b in pairwise((3, 32, 64, 128))
    ]
    model = nn.Sequential(*chain(*stages), nn.Flatten(), nn.Linear(2048, 10))
    batch = randn(16, 3, 32, 32), randint(10, (16,))
    return Case(lambda x, y: F.cross_entropy(model(x), y), batch, lambda: list(model.parameters()))


MODELS: dict[str, Callable[[], Case]] = {
    make.__name__: make for make in (unet, convnext, t5_encoder, qwen_decoding_frozen, cnn_training)
}
