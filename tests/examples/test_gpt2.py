"""The example against transformers, on a tiny model with random weights."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch.testing import assert_close  # noqa: E402

from examples import gpt2  # noqa: E402

SIZES = {"vocab_size": 101, "n_positions": 24, "n_embd": 24, "n_layer": 2, "n_head": 3}


def models(**settings):
    torch.manual_seed(0)
    config = transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0, **settings)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return gpt2.GPT2(theirs), theirs, torch.randint(101, (2, 9))


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "interpreter")


@torch.no_grad()
def test_logits_with_and_without_a_cache():
    ours, theirs, ids = models()
    expected, cache = theirs(ids).logits, gpt2.Cache(ours, 2, 9)
    assert_close(ours(ids), expected, rtol=1e-5, atol=2e-5)
    pieces = [ours(piece, cache) for piece in ids.split([5, 4], dim=1)]
    assert_close(torch.cat(pieces, 1), expected, rtol=1e-5, atol=2e-5)
    with pytest.raises(ValueError, match="24 tokens at most, not 27"):
        ours(ids.repeat(1, 2), cache)


def test_greedy_tokens(interpreted):
    ours, theirs, ids = models(
        activation_function="gelu", scale_attn_by_inverse_layer_idx=True, tie_word_embeddings=False
    )
    mask = torch.ones_like(ids)
    expected = theirs.generate(ids, attention_mask=mask, max_new_tokens=6, eos_token_id=None)
    assert torch.cat([ids, *ours.generate(ids, 6)], 1).tolist() == expected.tolist()
    assert len(expected[:, 9:].unique()) > 4


def test_training(interpreted):
    ours, theirs, ids = models()

    def losses(model, loss):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        for _ in range(4):
            optimizer.zero_grad()
            (value := loss()).backward()
            optimizer.step()
            yield value.item()

    expected = list(losses(theirs, lambda: theirs(ids, labels=ids).loss))
    assert list(losses(ours, lambda: ours.loss(ids))) == pytest.approx(expected, rel=1e-5)
    assert expected[-1] < 0.7 * expected[0]


def test_text_from_a_folder(tmp_path, capsys, interpreted):
    _, theirs, _ = models()
    vocabulary = dict(
        zip(["<|endoftext|>", *map(chr, range(33, 127)), *"¡¢£¤¥¦"], range(101), strict=True)
    )
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])
    theirs.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    gpt2.main("tile", str(tmp_path), 3)
    expected = theirs.generate(torch.tensor([tokenizer.encode("tile")]), max_new_tokens=3)
    assert capsys.readouterr().out == tokenizer.decode(expected[0]) + "\n"
    with pytest.raises(gpt2.typer.BadParameter, match="1 to 23 tokens"):
        gpt2.main("", str(tmp_path), 3)
