"""Small models of many families, unmodified, by every way in. Each is exported at one size and run at another."""

import warnings
from functools import cache

import pytest
import torch
import transformers
from torch import nn

import tandem as td
from benchmarks.models import Positional
from tandem.backends import CHIPS
from tests.support import relative_l2

WIDTHS = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**WIDTHS, "vocab_size": 90, "max_position_embeddings": 64, "pad_token_id": 1}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 6, "use_cache": False}
HALVES = {"d_model": 24, "vocab_size": 90, "use_cache": False} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 40}.items()
}
PATCHES = {**WIDTHS, "image_size": 32, "patch_size": 8}


def text(batch, length):
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(3, 90, (batch, length)), "attention_mask": mask.long()}


def texts(batch, length):
    return text(batch, length) | {"decoder_input_ids": torch.randint(3, 90, (batch, length))}


def image(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def speech(batch, length):
    return {"input_features": torch.randn(batch, 8, 20), "decoder_input_ids": torch.randint(3, 90, (batch, length))}


def sound(batch, length):
    return {"input_values": torch.randn(batch, 200)}


def sequence(batch, length):
    return {"x": torch.randn(batch, 6, 8)}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True), nn.GRU(12, 8, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.up = nn.Sequential(
            nn.ConvTranspose1d(6, 4, 3, 2), nn.GroupNorm(2, 4), nn.Mish(), nn.Upsample(scale_factor=2)
        )

    def forward(self, x):
        return (self.up(self.encoder(self.gru(self.lstm(x)[0])[0])),)


FAMILIES = {
    "albert": (text, {**TEXT, "embedding_size": 8}),
    "bart": (texts, {**HALVES, "max_position_embeddings": 64}),
    "bert": (text, TEXT),
    "bloom": (text, {"hidden_size": 24, "n_head": 4, "n_layer": 2, "vocab_size": 90, "use_cache": False}),
    "clip_text_model": (text, {**TEXT, "bos_token_id": 0, "eos_token_id": 2}),
    "convnext": (image, {"num_stages": 2, "hidden_sizes": [8, 12], "depths": [1, 1]}),
    "deberta-v2": (text, {**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}),
    "dinov2": (image, {**PATCHES, "image_size": 48}),
    "distilbert": (text, {"dim": 24, "hidden_dim": 40, "n_layers": 2, "n_heads": 4, "vocab_size": 90}),
    "efficientnet": (image, {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}),
    "gemma2": (text, {**DECODER, "sliding_window": 4}),
    "gpt2": (text, {"n_embd": 24, "n_head": 4, "n_layer": 2, "vocab_size": 90, "use_cache": False}),
    "gpt_neox": (text, {**TEXT, "hidden_size": 32, "use_cache": False}),
    "layers": (sequence, None),
    "llama": (text, DECODER),
    "mobilenet_v2": (image, {"depth_multiplier": 0.1}),
    "modernbert": (text, {**TEXT, "local_attention": 4}),
    "mpnet": (text, TEXT),
    "opt": (text, {**TEXT, "ffn_dim": 40, "word_embed_proj_dim": 24, "use_cache": False}),
    "qwen3": (text, DECODER),
    "regnet": (image, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 4}),
    "resnet": (image, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}),
    "roberta": (text, TEXT),
    "segformer": (image, {"hidden_sizes": [8, 8, 10, 16], "depths": [1] * 4}),
    "swin": (image, {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}),
    "t5": (texts, {"d_model": 24, "d_kv": 6, "d_ff": 40, "num_layers": 1, "vocab_size": 90, "use_cache": False}),
    "vit": (image, PATCHES),
    "wav2vec2": (sound, {**WIDTHS, "conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]} | {
        "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}),
    "whisper": (speech, {**HALVES, "num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 1}),
}  # fmt: skip
NOT_EXPORTED = {("swin", "onnx_by_export"), ("t5", "onnx_by_export"), ("whisper", "onnx_by_script")}
"""PyTorch's exporter fails on these."""
QUICK = {("llama", "exported")}


@cache
def built(family):
    """The model, its inputs at two sizes, and the axes in which those differ."""
    torch.manual_seed(0)
    make, settings = FAMILIES[family]
    config = settings and transformers.AutoConfig.for_model(family, **settings, initializer_range=0.2)
    model, example, inputs = transformers.AutoModel.from_config(config) if config else Layers(), make(2, 7), make(3, 11)
    axes = {name: [i for i, size in enumerate(x.shape) if size != inputs[name].shape[i]] for name, x in example.items()}
    return Positional(model, [*example]), (*example.values(),), (*inputs.values(),), axes


def dynamic(axes):
    return (tuple(dict.fromkeys(listed, torch.export.Dim.DYNAMIC) for listed in axes.values()),)


def loaded(source, inputs, device):
    return [*td.load(source, device=device)(*inputs).values()]


def exported(model, example, inputs, axes, device, path):
    return loaded(torch.export.export(model, example, dynamic_shapes=dynamic(axes)), inputs, device)


def onnx_by_export(model, example, inputs, axes, device, path):
    torch.onnx.export(model, example, path, dynamic_shapes=dynamic(axes), verbose=False)
    return loaded(path, inputs, device)


def onnx_by_script(model, example, inputs, axes, device, path):
    names = {name: {axis: ("batch", "length")[axis] for axis in listed} for name, listed in axes.items()}
    torch.onnx.export(model, example, path, input_names=[*axes], dynamic_axes=names, dynamo=False)
    return loaded(path, inputs, device)


def with_gradients(function, model, inputs):
    output = function(*inputs)
    weights = torch.arange(output.numel()).cos().reshape(output.shape)
    gradients = torch.autograd.grad(
        output, [x for x in model.parameters() if x.requires_grad], weights, materialize_grads=True
    )
    return output.detach(), torch.cat([x.flatten() for x in gradients])


def trained(model, example, inputs, axes, device, path):
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        function = torch.compile(model, backend="tandem", fullgraph=True, options={"device": device})
        return with_gradients(function, model, inputs)


CASES = [
    pytest.param(family, route, marks=() if (family, route.__name__) in QUICK else pytest.mark.full)
    for family in FAMILIES
    for route in (trained, exported, onnx_by_export, onnx_by_script)
    if (family, route.__name__) not in NOT_EXPORTED
]


@pytest.mark.parametrize("device", ["sim", pytest.param("opencl", marks=pytest.mark.full), "cuda"], indirect=True)
@pytest.mark.parametrize(("family", "route"), CASES)
def test_a_family_agrees_with_pytorch(family, route, device, tmp_path):
    model, example, inputs, axes = built(family)
    with warnings.catch_warnings(action="ignore"):
        actual = route(model, example, inputs, axes, device, tmp_path / "m.onnx")
    for ours, theirs in zip(actual, with_gradients(model, model, inputs), strict=False):
        assert relative_l2(ours, theirs) <= (1e-3 if device in CHIPS else 1e-4)
