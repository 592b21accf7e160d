"""Every layer and loss on every device, against PyTorch in value, gradient and state, at odd and dynamic sizes."""

import pytest
import torch

import tandem as td
from tests.pytorch import Draw, N, agree, booleans, integers, layers_agree, to_torch, uniform

IMAGES, SIGNALS, SEQUENCES = (N, 4, 7, 9), (3, 4, N), (N, 3, 6)

LAYERS = {
    "Linear": (lambda nn: nn.Linear(5, 7), (N, 3, 5)),
    "Embedding": (lambda nn: nn.Embedding(11, 5, padding_idx=3), integers(0, 11, N, 7)),
    "Conv1d": (lambda nn: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), SIGNALS),
    "Conv1d same": (lambda nn: nn.Conv1d(4, 3, 4, padding="same", bias=False), (4, N)),
    "Conv2d": (lambda nn: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 3), groups=2), IMAGES),
    "Conv2d depthwise": (lambda nn: nn.Conv2d(3, 3, 3, padding=1, groups=3), (2, 3, N, 5)),
    "Conv2d patches": (lambda nn: nn.Conv2d(4, 5, 2, 2), IMAGES),
    "ConvTranspose1d": (lambda nn: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2, dilation=2), SIGNALS),
    "ConvTranspose2d": (
        lambda nn: nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (0, 2), 2, dilation=(1, 2)),
        IMAGES,
    ),
    "MaxPool1d": (lambda nn: nn.MaxPool1d(3, 2, 1, ceil_mode=True), SIGNALS),
    "MaxPool2d": (lambda nn: nn.MaxPool2d((3, 2), (2, 1), 1, dilation=(1, 2)), IMAGES),
    "MaxPool2d with ties": (lambda nn: nn.MaxPool2d(2), Draw(IMAGES, lambda rng, s, n: rng.random(s).round())),
    "AvgPool1d": (lambda nn: nn.AvgPool1d(4, 3, 2, ceil_mode=True), SIGNALS),
    "AvgPool2d": (lambda nn: nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGES),
    "AdaptiveAvgPool1d": (lambda nn: nn.AdaptiveAvgPool1d(7), SIGNALS),
    "AdaptiveAvgPool2d": (lambda nn: nn.AdaptiveAvgPool2d((3, None)), IMAGES),
    "AdaptiveMaxPool1d": (lambda nn: nn.AdaptiveMaxPool1d(1), SIGNALS),
    "AdaptiveMaxPool2d": (lambda nn: nn.AdaptiveMaxPool2d((4, 3)), IMAGES),
    "ZeroPad": (lambda nn: nn.Sequential(nn.ZeroPad2d((1, -2, 0, 3)), nn.ZeroPad1d(2), nn.Flatten()), IMAGES),
    "BatchNorm1d": (lambda nn: nn.BatchNorm1d(7, momentum=None), (N, 7)),
    "BatchNorm2d": (lambda nn: nn.BatchNorm2d(4), IMAGES),
    "BatchNorm in eval": (lambda nn: nn.BatchNorm1d(4).eval(), SIGNALS),
    "LayerNorm": (lambda nn: nn.LayerNorm((3, 6)), SEQUENCES),
    "RMSNorm": (lambda nn: nn.RMSNorm(6), SEQUENCES),
    "activations": (
        lambda nn: nn.Sequential(nn.ELU(0.7), nn.GELU(), nn.SELU(), nn.SiLU(), nn.Tanh(), nn.ReLU(), nn.Sigmoid()),
        SEQUENCES,
    ),
    "softmax": (lambda nn: nn.Sequential(nn.LogSoftmax(0), nn.Identity(), nn.Softmax(dim=1)), SEQUENCES),
    "Dropout in eval": (lambda nn: nn.Dropout().eval(), SEQUENCES),
    "RNNCell": (lambda nn: nn.RNNCell(6, 5, nonlinearity="relu"), (N, 6), (N, 5)),
    "GRUCell": (lambda nn: nn.GRUCell(6, 5, bias=False), (N, 6), (N, 5)),
    "LSTMCell": (lambda nn: nn.Sequential(nn.LSTMCell(6, 5)), (N, 6)),
    "RNN": (lambda nn: nn.RNN(6, 5, 2), SEQUENCES, (2, 3, 5)),
    "GRU": (lambda nn: nn.GRU(6, 5, bidirectional=True), (N, 6)),
    "LSTM": (lambda nn: nn.LSTM(6, 5, batch_first=True), (3, N, 6)),
    "MultiheadAttention": (lambda nn: nn.MultiheadAttention(6, 2, kdim=5, vdim=7), (4, 3, 6), (N, 3, 5), (N, 3, 7)),
    "Transformer": (lambda nn: nn.Transformer(6, 2, 1, 1, 11, 0.0, batch_first=True), (2, N, 6), (2, 3, 6)),
    "MSELoss": (lambda nn: nn.MSELoss(), SEQUENCES, SEQUENCES),
    "L1Loss": (lambda nn: nn.L1Loss(reduction="sum"), SEQUENCES, SEQUENCES),
    "KLDivLoss": (lambda nn: nn.KLDivLoss(reduction="batchmean"), (N, 7), uniform(0.1, 1, N, 7)),
    "KLDivLoss of logs": (lambda nn: nn.KLDivLoss(reduction="none", log_target=True), (N, 7), (N, 7)),
    "BCELoss": (lambda nn: nn.BCELoss(), uniform(0.01, 0.99, N, 7), uniform(0, 1, N, 7)),
    "BCEWithLogitsLoss": (
        lambda nn: nn.BCEWithLogitsLoss(pos_weight=torch.arange(7.0)),
        uniform(-30, 30, N, 7),
        uniform(0, 1, N, 7),
    ),
    "NLLLoss": (lambda nn: nn.NLLLoss(ignore_index=1), uniform(-3, 0, *SEQUENCES), integers(0, 3, N, 6)),
    "CrossEntropyLoss": (lambda nn: nn.CrossEntropyLoss(), (N, 7), integers(0, 7, N)),
    "CrossEntropyLoss in full": (
        lambda nn: nn.CrossEntropyLoss(torch.arange(1.0, 4), ignore_index=-1, label_smoothing=0.2),
        SEQUENCES,
        integers(-1, 3, N, 6),
    ),
    "CrossEntropyLoss of shares": (lambda nn: nn.CrossEntropyLoss(label_smoothing=0.1), (N, 7), uniform(0, 1, N, 7)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(device, name):
    layers_agree(device, *LAYERS[name])


def test_fractional_pooling(device):
    def pool(nn):
        return lambda x, u: nn.functional.fractional_max_pool2d(x, (2, 3), (4, 5), _random_samples=u.detach())

    agree(device, pool(td.nn), pool(torch.nn), IMAGES, uniform(0, 1, N, 4, 2))


def test_attention_masks(device):
    def call(module, x, padding, mask):
        return module(x, x, x, padding, attn_mask=mask, average_attn_weights=False)

    make = lambda nn: nn.MultiheadAttention(6, 3)  # noqa: E731
    layers_agree(device, make, SEQUENCES, booleans(3, N), booleans(9, N, N), call=call)


def test_a_causal_stack_with_norms_first(device):
    def make(nn):
        layer = nn.TransformerDecoderLayer(6, 2, 11, 0.0, "gelu", norm_first=True, bias=False)
        return nn.TransformerDecoder(layer, 1, nn.LayerNorm(6))

    def call(module, x, memory):
        nn = td.nn if isinstance(x, td.Tensor) else torch.nn
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[0])
        return module(x, memory, mask < 0)

    layers_agree(device, make, SEQUENCES, (4, 3, 6), call=call)


def test_scaled_dot_product_attention(device):
    def attend(nn):
        function = nn.functional.scaled_dot_product_attention
        return lambda q, k, v, bias: [function(q, k, v, is_causal=True), function(q, k, v, bias, scale=0.3)]

    agree(device, attend(td.nn), attend(torch.nn), (2, 3, 5), (2, N, 5), (2, N, 7), (3, N))


def test_sequences_of_several_lengths(device):
    def call(module, x, lengths, *state):
        if isinstance(x, td.Tensor):
            return module(x, state, lengths=lengths)
        y, state = module(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return torch.nn.utils.rnn.pad_packed_sequence(y, total_length=len(x))[0], state

    make = lambda nn: nn.LSTM(6, 5, bidirectional=True)  # noqa: E731
    layers_agree(device, make, SEQUENCES, integers(1, N, 3), (2, 3, 5), (2, 3, 5), call=call)


def test_graph_convolution_against_the_dense_formula(device):
    ours, theirs = td.nn.GCNConv(5, 3), torch.nn.Module()
    theirs.lin, theirs.bias = torch.nn.Linear(5, 3, bias=False), torch.nn.Parameter(torch.randn(3))
    ours.load_state_dict(theirs.double().state_dict())

    def dense(x, edges, weights):
        adjacency = torch.zeros(len(x), len(x)).double().index_put((edges[1], edges[0]), weights, accumulate=True)
        adjacency = adjacency + torch.diag(adjacency.diag() == 0)
        scale = adjacency.sum(1, keepdim=True).rsqrt()
        return scale * adjacency @ (scale * theirs.lin(x)) + theirs.bias

    def edges(rng, shape, n):
        return list(divmod(rng.permutation(n * n)[: shape[1]], n))

    agree(device, ours, dense, (N, 5), Draw((2, 17), edges), uniform(0.5, 2, 17), modules=(ours, theirs))


def test_dropout_and_its_gradient_share_a_mask(device, rng):
    x = rng.standard_normal((33, 101)).astype("f")
    function = td.grad(lambda x: ((y := td.nn.Dropout(0.3)(x)).sum(), y), has_aux=True)
    gradient, y = map(to_torch, td.jit(function, device=device, dims={"x": {0: N}})(x))
    assert torch.allclose(y, gradient * to_torch(x))
    assert gradient.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (y == 0).double().mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("name", LAYERS)
def test_first_weights_have_the_spread_of_pytorchs(name):
    torch.manual_seed(0)
    td.random.seed(0)
    ours, theirs = LAYERS[name][0](td.nn), LAYERS[name][0](torch.nn)
    for (key, x), y in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        spread = float(y.detach().square().mean().sqrt())
        assert (x.numpy() ** 2).mean() ** 0.5 == pytest.approx(spread, rel=4 / x.size**0.5), key
