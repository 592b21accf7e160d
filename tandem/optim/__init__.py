"""Optimizers and learning-rate schedules, with PyTorch's names, defaults and state-dict keys."""

from tandem.optim import lr_scheduler as lr_scheduler
from tandem.optim.named import SGD as SGD
from tandem.optim.named import Adam as Adam
from tandem.optim.named import AdamW as AdamW
from tandem.optim.named import RMSprop as RMSprop
from tandem.optim.optimizer import Optimizer as Optimizer
from tandem.optim.rule import Rule as Rule
from tandem.optim.scaling import GradScaler as GradScaler
