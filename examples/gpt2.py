"""GPT-2 with every layer's arithmetic in Tilery's library kernels.

    python examples/gpt2.py "The tiles on the roof" [--model NAME_OR_FOLDER] [--tokens 40]

transformers only reads the weights and splits the text. PyTorch holds the memory and, in training,
the graph of gradients.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

from tilery import ops

DEFAULT_MODEL = "distilbert/distilgpt2"
#: Whether each of transformers' names for GELU is the form with tanh.
APPROXIMATE = {"gelu": False, "gelu_new": True, "gelu_fast": True, "gelu_pytorch_tanh": True}


def parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format))


class Norm(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.weight, self.bias = parameter(source.weight), parameter(source.bias)
        self.eps = source.eps

    def forward(self, x: Tensor) -> Any:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class Linear(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        # GPT-2 stores its weights as [inputs, outputs].
        self.weight, self.bias = parameter(source.weight.T), parameter(source.bias)

    def forward(self, x: Tensor) -> Any:
        return ops.linear(x, self.weight, self.bias)


class Cache:
    """The keys and values of the first `length` positions."""

    def __init__(self, model: GPT2, batch: int, positions: int) -> None:
        config = model.config
        shape = (2, batch, config.n_head, positions, config.n_embd // config.n_head)
        self.layers = [model.words.new_empty(shape) for _ in model.blocks]
        self.length = 0


class Block(nn.Module):
    def __init__(self, source: Any, config: Any, number: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = Norm(source.ln_1), Norm(source.ln_2)
        self.split, self.merge = Linear(source.attn.c_attn), Linear(source.attn.c_proj)
        self.widen, self.narrow = Linear(source.mlp.c_fc), Linear(source.mlp.c_proj)
        self.heads, self.approximate = config.n_head, APPROXIMATE[config.activation_function]
        self.scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= number + 1

    def forward(self, x: Tensor, cached: Tensor | None, start: int) -> Any:
        x = ops.add(x, self.attend(self.attention_norm(x), cached, start))
        hidden = ops.gelu(self.widen(self.mlp_norm(x)), APPROXIMATE=self.approximate)
        return ops.add(x, self.narrow(hidden))

    def attend(self, x: Tensor, cached: Tensor | None, start: int) -> Any:
        batch, length, _ = x.shape
        # Kernels take any strides, so the heads are views.
        qkv = self.split(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        q, k, v = qkv.unbind()
        if cached is not None:
            cached[:, :, :, start : start + length] = qkv[1:]
            k, v = cached[:, :, :, : start + length].unbind()
        mixed = ops.attention(q, k, v, scale=self.scale, offset=start, CAUSAL=True)
        return self.merge(mixed.transpose(1, 2).reshape(x.shape))


class GPT2(nn.Module):
    """Copies the weights of transformers' `GPT2LMHeadModel`. It has no dropout."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.config, body = copy.deepcopy(source.config), source.transformer
        self.words, self.places = parameter(body.wte.weight), parameter(body.wpe.weight)
        self.blocks = nn.ModuleList(Block(block, self.config, n) for n, block in enumerate(body.h))
        self.norm = Norm(body.ln_f)
        is_tied = source.lm_head.weight is body.wte.weight
        self.head = self.words if is_tied else parameter(source.lm_head.weight)

    def forward(self, ids: Tensor, cache: Cache | None = None, last_only: bool = False) -> Any:
        """The logits for `ids[batch, position]`, which follow what the cache holds."""
        start = cache.length if cache else 0
        stop = start + ids.shape[1]
        if stop > len(self.places):
            raise ValueError(f"the model takes {len(self.places)} tokens at most, not {stop}")
        places = torch.arange(start, stop, device=ids.device).expand_as(ids)
        x = ops.add(ops.embedding(ids, self.words), ops.embedding(places, self.places))
        for number, block in enumerate(self.blocks):
            x = block(x, cache.layers[number] if cache else None, start)
        if cache:
            cache.length = stop
        return ops.linear(self.norm(x[:, -1:] if last_only else x), self.head)

    def loss(self, ids: Tensor) -> Any:
        """Of predicting each token from those before it."""
        return ops.cross_entropy(self(ids[:, :-1]), ids[:, 1:]).mean()

    @torch.no_grad()
    def generate(self, ids: Tensor, count: int) -> Iterator[Tensor]:
        """The likeliest next token of each sequence, `count` times."""
        cache = Cache(self, len(ids), ids.shape[1] + count)
        for _ in range(count):
            ids = ops.argmax(self(ids, cache, last_only=True))
            yield ids


def main(
    prompt: str,
    model: Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")] = DEFAULT_MODEL,
    tokens: Annotated[int, typer.Option(help="The most to add.", min=1)] = 40,
) -> None:
    from transformers import AutoTokenizer, GPT2LMHeadModel

    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
        gpt2 = GPT2(GPT2LMHeadModel.from_pretrained(model, dtype=torch.float32))
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--model") from None
    ids = tokenizer.encode(prompt)
    room = gpt2.config.n_positions - len(ids)
    if not ids or room < 1:
        limit = gpt2.config.n_positions - 1
        raise typer.BadParameter(f"it must have 1 to {limit} tokens", param_hint="PROMPT")
    for token in gpt2.generate(torch.tensor([ids]), min(tokens, room)):
        if int(token) == tokenizer.eos_token_id:
            break
        ids.append(int(token))
    print(tokenizer.decode(ids))


if __name__ == "__main__":
    typer.run(main)
