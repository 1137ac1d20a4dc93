"""The classifier's rows with `CompileBackboneHook`. Compiling takes minutes, so they run only when named."""

from functools import partial

from . import classification

rows = partial(classification.rows, compiled=True)
