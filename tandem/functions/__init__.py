"""The tensor functions. They follow NumPy and the Python array API standard."""

from tandem.functions.activations import *  # noqa: F403
from tandem.functions.arithmetic import *  # noqa: F403
from tandem.functions.creation import *  # noqa: F403
from tandem.functions.custom import *  # noqa: F403
from tandem.functions.einstein import *  # noqa: F403
from tandem.functions.hints import *  # noqa: F403
from tandem.functions.indexing import *  # noqa: F403
from tandem.functions.reductions import *  # noqa: F403
from tandem.functions.scans import *  # noqa: F403
from tandem.functions.shapes import *  # noqa: F403
from tandem.functions.splitting import *  # noqa: F403
from tandem.functions.transcendental import *  # noqa: F403
