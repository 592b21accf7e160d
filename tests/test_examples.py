"""The training examples reach their goals, beside the same models in PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from examples import chat, digits, lstm, train_on_chip, transformer

pytestmark = pytest.mark.full
on_gpu_languages = pytest.mark.parametrize("device", ["opencl", "cuda"], indirect=True)


@pytest.mark.parametrize("device", ["opencl", "cuda", "sim"], indirect=True)
def test_digits(device):
    assert digits.train(device) >= 0.97


def trained(twin, model, optimizer, loss_of, batches, clip=None):
    """PyTorch's losses, from the model's weights."""
    torch.manual_seed(0)
    twin.load_state_dict({name: torch.from_numpy(x.numpy()) for name, x in model.state_dict().items()})
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_of(*(torch.from_numpy(x).long() for x in batch))).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(twin.parameters(), clip)
        optimizer.step()
        yield loss.item()


def assert_ends_alike(ours, theirs):
    ends = [float(np.mean(losses[-50:])) for losses in (ours, theirs)]
    print("mean of the last 50 losses, Tandem and PyTorch:", ends)
    assert len(ours) == len(theirs)
    assert ends[0] == pytest.approx(ends[1], rel=0.05)
    assert ends[0] < ours[0] / 2


@on_gpu_languages
def test_lstm(device):
    nn, (model, loader) = torch.nn, lstm.prepare()
    twin = nn.ModuleDict({"embedding": nn.Embedding(256, 32), "lstm": nn.LSTM(32, 128), "head": nn.Linear(128, 256)})

    def loss_of(inputs, targets, lengths):
        return nn.functional.cross_entropy(twin.head(twin.lstm(twin.embedding(inputs))[0]).mT, targets)

    losses, compiles = lstm.train(device)
    assert_ends_alike(losses, list(trained(twin, model, torch.optim.Adam(twin.parameters(), 1e-2), loss_of, loader, 1)))
    assert compiles == 1


@on_gpu_languages
def test_transformer(device):
    nn, (model, loader) = torch.nn, transformer.prepare()
    options = {"activation": "gelu", "batch_first": True, "norm_first": True}
    twin = nn.ModuleDict({"characters": nn.Embedding(128, 128), "positions": nn.Embedding(64, 128)})
    twin.blocks = nn.ModuleList(nn.TransformerEncoderLayer(128, 4, 512, **options) for _ in range(4))
    twin.norm, twin.head = nn.LayerNorm(128), nn.Linear(128, 128)

    def loss_of(text):
        x = twin.characters(text[:, :-1]) + twin.positions.weight
        for block in twin.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(64))
        return nn.functional.cross_entropy(twin.head(twin.norm(x)).mT, text[:, 1:])

    ours, losses = transformer.train(device)
    optimizer = torch.optim.AdamW(twin.parameters(), 2e-3)
    assert_ends_alike(losses, list(trained(twin, model, optimizer, loss_of, itertools.islice(loader, len(losses)))))
    assert transformer.write(ours, b"The ", device).startswith("The ")


@on_gpu_languages
def test_the_transformer_resumes(device, tmp_path):
    unbroken, expected = transformer.train(device, 12)
    transformer.train(device, 5, tmp_path / "c")
    resumed, losses = transformer.train(device, 12, tmp_path / "c")
    assert losses == expected
    for ours, theirs in zip(resumed.parameters(), unbroken.parameters(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_whole_training_run_is_one_start_of_the_chip_and_the_rtl_agrees():
    def outcome(device):
        model, steps, stats = train_on_chip.train(device, show=(lines := []).append)
        return steps, stats, lines, [x.numpy().tobytes() for x in model.parameters()]

    steps, stats, *_ = expected = outcome("sim")
    assert steps >= 20
    assert stats.launches == 1
    assert outcome("rtl") == expected


def test_a_conversation_has_the_tokens_of_transformers():
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=99, num_hidden_layers=2, initializer_range=0.4, eos_token_id=None, **sizes
    )
    model, text = transformers.LlamaForCausalLM(config).eval(), [5, 6, 7]
    conversation = chat.Conversation(chat.compiled(model, 32, dtype="fp32"))
    for unread in (3, 4):
        tokens, counts, _ = zip(*itertools.islice(conversation.extend(text), 6), strict=True)
        assert [*text, *tokens] == model.generate(torch.tensor([text]), max_new_tokens=6, do_sample=False)[0].tolist()
        assert counts == (unread, 1, 1, 1, 1, 1)
        text = [*text, *tokens[:3], 90, 91, 92, 93]
