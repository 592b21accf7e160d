"""The suite's models, with seeded weights. Each maps tensors to logits, whose classes are the last axis."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import transformers
from torch import nn

from benchmarks.models import Positional


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    inputs: Callable[[int], tuple[torch.Tensor, ...]]
    """This gives the inputs of a batch."""
    batches: tuple[int, int]


def tokens(batch, length):
    return torch.randint(10, 10_000, (batch, length))


def padding_mask(batch, length):
    """Rows are from half full to full."""
    return (torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]).long()


def from_transformers(task, kind, names, **settings):
    def build():
        config = transformers.AutoConfig.for_model(kind, **settings)
        config.use_cache = False
        return Positional(getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=torch.float32), names)

    return build


def decoder(kind, length, batches, **settings):
    build = from_transformers("CausalLM", kind, ["input_ids"], **settings)
    return Architecture(build, lambda batch: (tokens(batch, length),), batches)


def encoder(kind, length, batches, **settings):
    build = from_transformers("MaskedLM", kind, ["input_ids", "attention_mask"], **settings)
    return Architecture(build, lambda batch: (tokens(batch, length), padding_mask(batch, length)), batches)


def speech_encoder(kind, batches, **settings):
    """It hears five seconds. Layer drop and time masks are off, since the host draws them with NumPy."""
    build = from_transformers("CTC", kind, ["input_values"], layerdrop=0.0, mask_time_prob=0.0, **settings)
    return Architecture(build, lambda batch: (torch.randn(batch, 80_000),), batches)


def from_timm(name, batches, side=224):
    def build():
        import timm

        return timm.create_model(name)

    return Architecture(build, lambda batch: (torch.randn(batch, 3, side, side),), batches)


def sizes(width, layers, heads, groups, hidden):
    named = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": hidden}
    return named | {"num_attention_heads": heads} | ({"num_key_value_heads": groups} if groups else {})


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256, 512), classes=8):
        super().__init__()
        pairs = list(pairwise(widths))
        self.down = nn.ModuleList(self._block(*pair) for pair in [(3, widths[0]), *pairs])
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for narrow, wide in pairs[::-1])
        self.up = nn.ModuleList(self._block(wide, narrow) for narrow, wide in pairs[::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(inputs, outputs):
        stages = ((nn.Conv2d(x, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()) for x in (inputs, outputs))
        return nn.Sequential(*(layer for stage in stages for layer in stage))

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for upsample, block in zip(self.upsample, self.up, strict=True):
            x = block(torch.cat([skips.pop(), upsample(x)], 1))
        return self.head(x).movedim(1, -1)


class RecurrentLanguageModel(nn.Module):
    def __init__(self, words=10_000, width=512):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embedding(ids))[0])


TUNED = {
    "gpt2": decoder("gpt2", 512, (1, 8)),
    "llama": decoder("llama", 1024, (1, 4), **sizes(2048, 4, 32, 8, 5632)),
    "qwen3": decoder("qwen3", 512, (1, 4), **sizes(1024, 6, 16, 8, 3072), head_dim=128),
    "gemma2": decoder("gemma2", 512, (1, 4), **sizes(1152, 4, 4, 2, 4608), vocab_size=64_000, sliding_window=256),
    "mixtral": decoder("mixtral", 512, (1, 4), **sizes(1024, 2, 16, 4, 2816)),
    "bert": encoder("bert", 128, (1, 32)),
    "deberta": encoder(
        "deberta-v2",
        256,
        (1, 8),
        **sizes(768, 6, 12, None, 3072),
        vocab_size=50_265,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=256,
    ),
    "t5": Architecture(
        from_transformers("Seq2SeqLM", "t5", ["input_ids", "attention_mask", "decoder_input_ids"]),
        lambda batch: (tokens(batch, 256), padding_mask(batch, 256), tokens(batch, 128)),
        (1, 16),
    ),
    "whisper": Architecture(
        from_transformers("SpeechSeq2Seq", "whisper", ["input_features", "decoder_input_ids"]),
        lambda batch: (torch.randn(batch, 80, 3000), tokens(batch, 64)),
        (1, 8),
    ),
    "wav2vec2": speech_encoder("wav2vec2", (1, 8)),
    "vit": from_timm("vit_base_patch16_224", (1, 32)),
    "swin": from_timm("swin_tiny_patch4_window7_224", (1, 32)),
    "mixer": from_timm("mixer_b16_224", (1, 32)),
    "resnet": from_timm("resnet50", (1, 32)),
    "densenet": from_timm("densenet121", (1, 32)),
    "resnext": from_timm("resnext50_32x4d", (1, 32)),
    "mobilenet": from_timm("mobilenetv2_100", (1, 64)),
    "efficientnet": from_timm("efficientnet_b0", (1, 64)),
    "convnext": from_timm("convnext_tiny", (1, 32)),
    "unet": Architecture(UNet, lambda batch: (torch.randn(batch, 3, 256, 256),), (1, 8)),
    "lstm": Architecture(RecurrentLanguageModel, lambda batch: (tokens(batch, 35),), (1, 64)),
}
HELD_OUT = {
    "neox": decoder("gpt_neox", 512, (1, 8), **sizes(768, 12, 12, None, 3072)),
    "olmoe": decoder("olmoe", 512, (1, 4), **sizes(1024, 2, 16, 16, 512), num_experts=32, num_experts_per_tok=4),
    "modernbert": encoder("modernbert", 512, (1, 8), num_hidden_layers=9),
    "conformer": speech_encoder("wav2vec2-conformer", (1, 8), num_hidden_layers=6),
    "eva": from_timm("eva02_small_patch14_224", (1, 32)),
    "regnet": from_timm("regnety_016", (1, 32)),
    "inception": from_timm("inception_v3", (1, 32), side=299),
}
"""Nothing is tuned to these, so they show what to expect of a model that is not in the suite."""
ARCHITECTURES = TUNED | HELD_OUT
