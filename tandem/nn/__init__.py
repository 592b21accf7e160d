"""Layers and losses, with PyTorch's names, defaults and state-dict keys."""

from tandem.frontend.tensor import Parameter as Parameter
from tandem.nn import functional as functional
from tandem.nn import init as init
from tandem.nn import utils as utils
from tandem.nn.attention import *  # noqa: F403
from tandem.nn.convolution import *  # noqa: F403
from tandem.nn.graphs import *  # noqa: F403
from tandem.nn.layers import *  # noqa: F403
from tandem.nn.losses import *  # noqa: F403
from tandem.nn.module import *  # noqa: F403
from tandem.nn.normalization import *  # noqa: F403
from tandem.nn.pooling import *  # noqa: F403
from tandem.nn.recurrent import *  # noqa: F403
from tandem.nn.transformer import *  # noqa: F403
