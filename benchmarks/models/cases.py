"""What is timed. Models have few layers of a usual width, and random `f32` weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, randint, randn

TOKENS, VOCABULARY = 128, 4096


@dataclass(frozen=True)
class Case:
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    #: If there is one, a call also runs the backward pass, and gives this tensor's gradient.
    trained: Callable[[], list[Tensor]] | None = None
    is_frozen: bool = False

    def run(self, function: Callable[..., Tensor]) -> Tensor:
        with torch.set_grad_enabled(self.trained is not None):
            result = function(*self.arguments)
            return torch.autograd.grad(result, self.trained())[0] if self.trained else result


def _ids(count: int = TOKENS) -> Tensor:
    return randint(VOCABULARY, (1, count))


def bert() -> Case:
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_hidden_layers=2)
    model = transformers.BertModel(config).eval()
    return Case(lambda ids: model(ids).last_hidden_state, (_ids(),))


def _llama() -> Any:
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes, **heads)
    return transformers.LlamaForCausalLM(config).eval()


def llama_prefill() -> Case:
    model = _llama()
    return Case(lambda ids: model(ids, use_cache=False).logits, (_ids(),))


def llama_decoding() -> Case:
    model = _llama()

    def step(ids: Tensor, past: Tensor) -> Any:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        return model(ids, None, None, cache).logits

    return Case(step, (_ids(1), randn(2, 2, 1, 4, TOKENS, 64)))


def gpt2_training() -> Case:
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id"])
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_layer=2, **no_dropout, **no_tokens)
    model = transformers.GPT2LMHeadModel(config)

    def loss(ids: Tensor) -> Tensor:
        return F.cross_entropy(model(ids, use_cache=False).logits[0], ids[0].roll(-1))

    return Case(loss, (_ids(),), trained=lambda: list(model.parameters()))


def resnet(is_frozen: bool) -> Case:
    sizes = {"depths": [1, 1, 1, 1], "hidden_sizes": [64, 128, 256, 512]}
    model = transformers.ResNetModel(transformers.ResNetConfig(layer_type="basic", **sizes)).eval()
    return Case(lambda x: model(x).pooler_output, (randn(1, 3, 224, 224),), is_frozen=is_frozen)


def vit() -> Case:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    model = transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=2, **sizes)).eval()
    return Case(lambda x: model(x).last_hidden_state, (randn(2, 3, 224, 224),))


def mobilenet(is_frozen: bool) -> Case:
    """The first ten blocks. Weights are large enough that the signal does not fade."""
    model = transformers.MobileNetV2Model(transformers.MobileNetV2Config(initializer_range=0.15))
    blocks = torch.nn.Sequential(model.conv_stem, *model.layer[:9]).eval()
    return Case(blocks, (randn(1, 3, 224, 224),), is_frozen=is_frozen)


def recommender() -> Case:
    """As DLRM: bags of embeddings, their products in pairs, and a perceptron on each side."""

    def perceptron(*widths: int) -> Any:
        layers = [(torch.nn.Linear(*pair), torch.nn.ReLU()) for pair in pairwise(widths)]
        return torch.nn.Sequential(*chain(*layers))

    bags = [torch.nn.EmbeddingBag(20_000, 64, mode="sum") for _ in range(7)]
    rows, columns = torch.tril_indices(8, 8, -1)
    bottom, top = perceptron(13, 256, 64), perceptron(64 + len(rows), 512, 256)
    last = torch.nn.Linear(256, 1)

    def score(dense: Tensor, ids: Tensor) -> Any:
        x = bottom(dense)
        features = torch.stack([x, *(bag(some) for bag, some in zip(bags, ids, strict=True))], 1)
        pairs = (features @ features.mT)[:, rows, columns]
        return last(top(torch.cat([x, pairs], 1))).sigmoid()

    return Case(score, (randn(512, 13), randint(20_000, (7, 512, 10))))


def _of(function: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Callable[[], Case]:
    return lambda: Case(function, tuple(map(randn, shapes)))


def cross_entropy() -> Case:
    return Case(F.cross_entropy, (randn(256, 8000), randint(8000, (256,))))


def embedding() -> Case:
    ids, table = randint(8000, (4096,)), randn(8000, 384)
    return Case(lambda ids, table: F.embedding(ids, table) * 0.5, (ids, table))


MODELS: dict[str, Callable[[], Case]] = {
    "bert": bert,
    "llama_prefill": llama_prefill,
    "llama_decoding": llama_decoding,
    "gpt2_training": gpt2_training,
    "resnet": partial(resnet, is_frozen=False),
    "resnet_frozen": partial(resnet, is_frozen=True),
    "vit": vit,
    "mobilenet": partial(mobilenet, is_frozen=False),
    "mobilenet_frozen": partial(mobilenet, is_frozen=True),
    "recommender": recommender,
}

_ROWS, _ROW = (2048, 768), (768,)
FUNCTIONS: dict[str, Callable[[], Case]] = {
    "bias_gelu": _of(lambda x, b: F.gelu(x + b, approximate="tanh"), _ROWS, _ROW),
    "swiglu": _of(lambda gate, up: F.silu(gate) * up, _ROWS, _ROWS),
    "add_layer_norm": _of(lambda x, y, w: F.layer_norm(x + y, _ROW, w), _ROWS, _ROWS, _ROW),
    "masked_softmax": _of(lambda x, m: (x / 8 + m).softmax(-1), (12, 384, 384), (384, 384)),
    "cross_entropy": cross_entropy,
    "squared_error": _of(F.mse_loss, _ROWS, _ROWS),
    "column_sum": _of(lambda x, y: (x * y).sum(0), _ROWS, _ROWS),
    "argmax": _of(lambda x: x.abs().argmax(-1), _ROWS),
    "cumsum": _of(lambda x: x.sigmoid().cumsum(-1), _ROWS),
    "transposed_add": _of(lambda x, y: x + y.T, _ROWS, _ROWS[::-1]),
    "embedding": embedding,
}
