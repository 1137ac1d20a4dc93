"""Which OpenMMLab packages are installed, and what to do when they are not."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

from mmood.errors import StackError

FIX = 'In a clone of mmood, run: pip install ".[standalone]"'


def installed(package: str) -> bool:
    return find_spec(package) is not None


def require(package: str) -> None:
    """Import an mm package, or say what to install."""
    if not installed(package):
        raise StackError(f"This needs {package}, which is not installed. {FIX}")
    try:
        import_module(package)
    except AssertionError as error:  # How these packages refuse each other's versions.
        raise StackError(
            f"{package} refuses the installed mm packages: {error} Note that mmdet 3.3.0 needs mmcv below 2.2.0. {FIX}"
        ) from error


def drop_broken_multimodal() -> None:
    """Beside a recent transformers, mmpretrain 1.2's multi-modal models fail on import, and take all others along."""
    if import_module("mmpretrain").__version__.startswith(("1.1.", "1.2.")):
        options = vars(import_module("mmpretrain.utils.dependency"))
        if options["WITH_MULTIMODAL"]:
            options["WITH_MULTIMODAL"] = hasattr(import_module("transformers.modeling_utils"), "prune_linear_layer")


# mmengine and mmcv look for the compiled ops with this function, which Python 3.14 no longer has.
vars(pkgutil).setdefault("find_loader", lambda name: getattr(find_spec(name), "loader", None))
require("mmengine")
for _package in filter(installed, ("mmdet", "mmpretrain")):
    require(_package)
if installed("mmpretrain"):
    drop_broken_multimodal()
