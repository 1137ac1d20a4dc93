"""What makes the OpenMMLab stack run well today: ops, checkpoints, precision, launch and resume."""

from . import stack  # isort: skip  (it explains a missing mmengine before anything imports it)
from . import checkpoints, compiling, hooks, logs, loops, ops, optim, runner, schedule
