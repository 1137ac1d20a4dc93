"""Reading checkpoints without running code from them, and loading only those that fit."""

import codecs
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlparse

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from mmood.errors import InputError


def _statistic(owner: type, name: str) -> Callable[..., Any]:
    """Takes the place of `getattr`, through which mmengine pickles four methods and anything else could be reached."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError(f"GLOBAL getattr({name!r})")
    return getattr(HistoryBuffer, name)


# What mmengine keeps in a checkpoint beside tensors. NumPy 1 and 2 name their modules differently.
_ALLOWED: dict[str, Any] = {
    "builtins.getattr": _statistic,
    "mmengine.logging.history_buffer.HistoryBuffer": HistoryBuffer,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    **{f"numpy.{core}.multiarray._reconstruct": np.empty(0).__reduce__()[0] for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": np.float64().__reduce__()[0] for core in ("core", "_core")},
}


class _Unpickler(pickle.Unpickler):
    """The same allow-list where `weights_only` cannot serve.

    Before torch 2.6 it is neither extensible nor safe. Recent torch refuses it for the format from before zip files,
    in which OpenMMLab publishes its models.
    """

    allowed = _ALLOWED | {
        "_codecs.encode": codecs.encode,
        "builtins.bytes": bytes,
        "builtins.set": set,
        "collections.Counter": Counter,
        "collections.OrderedDict": OrderedDict,
        "torch.Size": torch.Size,
        "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
        "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    }

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("__builtin__.", "builtins.")
        if path not in self.allowed:
            raise pickle.UnpicklingError(f"GLOBAL {path}")
        return self.allowed[path]

    def load(self) -> Any:
        """That format can also hold a module's source, which torch may write to a file."""
        from_torch: Any = getattr(self, "persistent_load", None)

        def storage(saved: Any) -> Any:
            if saved[0] != "storage":
                raise pickle.UnpicklingError("GLOBAL torch.nn.Module")
            return from_torch(saved)

        self.persistent_load = storage  # type: ignore[method-assign, assignment]
        return super().load()


RESTRICTED_PICKLE = SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)
TORCH_LOADS_SAFELY = torch.__version__ >= "2.6"
UNREADABLE = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    SafetensorError,
    RuntimeError,
    EOFError,
    OSError,
    LookupError,
    ValueError,
)


def _allow() -> None:
    torch.serialization.add_safe_globals([(value, name) for name, value in _ALLOWED.items()])
    torch.serialization.add_safe_globals([type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"])


if TORCH_LOADS_SAFELY:  # This lets the plain Runner and the stock inferencers read mmengine's checkpoints too.
    _allow()


def _unpickle(file: Path) -> Any:
    with file.open("rb") as stream:
        zipped = stream.read(4) == b"PK\x03\x04"  # As torch decides it.
    if zipped:
        if TORCH_LOADS_SAFELY:
            _allow()  # Any `safe_globals` block, as in the forks' loader, takes the entries that it shares with it.
            return torch.load(file, map_location="cpu", weights_only=True)
        with zipfile.ZipFile(file) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise pickle.UnpicklingError("GLOBAL TorchScript")
    return torch.load(file, map_location="cpu", pickle_module=RESTRICTED_PICKLE)


def saved_checkpoints(work_dir: str | Path) -> list[Path]:
    """A run's periodic checkpoints, oldest first."""
    found = [file for kind in ("epoch", "iter") for file in Path(work_dir).glob(f"{kind}_[0-9]*.pth")]
    return sorted(found, key=lambda file: (file.stat().st_mtime_ns, len(file.name), file.name))


def latest_checkpoint(work_dir: str | Path) -> Path | None:
    """The checkpoint to resume from, also if the folder has moved or a kill emptied `last_checkpoint`."""
    with suppress(FileNotFoundError):
        named = Path(Path(work_dir, "last_checkpoint").read_text().strip())
        for file in (Path(work_dir, named.name), named):
            if file.is_file():
                return file
    return next(reversed(saved_checkpoints(work_dir)), None)


def checkpoint_file(source: str) -> Path:
    """The file behind a path, a run's folder, or a URL or `hf://org/name`, which is downloaded once."""
    if source.startswith("hf://"):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(source.removeprefix("hf://"), "model.safetensors"))
    if not source.startswith(("http://", "https://")):
        path = Path(source).expanduser()
        return (path.is_dir() and latest_checkpoint(path)) or path
    file = Path(torch.hub.get_dir(), "checkpoints", f"{sha256(source.encode()).hexdigest()[:8]}-{Path(source).name}")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(source, str(file))
    return file


@CheckpointLoader.register_scheme(prefixes=("hf://", r".*\.safetensors$"))
def read_checkpoint(source: str | Path, map_location: Any = None) -> dict[str, Any]:
    """Read a .pth or .safetensors file, a run's latest, a URL or `hf://org/name` onto the CPU, executing nothing."""
    try:
        file = checkpoint_file(str(source))
    except (OSError, ValueError) as error:
        raise InputError(f"{source} could not be downloaded ({error}). Check the name, or give a file.") from error
    if not file.is_file():
        raise InputError(f"The checkpoint {source} does not exist. Check the path.")
    try:
        checkpoint = load_file(file) if file.suffix == ".safetensors" else _unpickle(file)
    except UNREADABLE as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{source} was refused: it holds {found[1]}, which could run code. "
                "Ask its author for a file with only the state_dict, or for a .safetensors file."
            ) from None
        raise InputError(f"{source} is not a checkpoint, or is cut short. Copy or download it again.") from error
    if not isinstance(checkpoint, dict):
        raise InputError(f"{source} holds a {type(checkpoint).__name__}, not weights. Save the model's state_dict.")
    return checkpoint


def read_download(url: str, **options: Any) -> dict[str, Any]:
    """In place of torch's `load_url`, which unpickles anything. A file that it has cached is not fetched again."""
    cached = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    return read_checkpoint(cached if cached.is_file() else url)


def load_weights(model: nn.Module, state_dict: dict[str, Any], source: str | Path) -> None:
    """Load all of a model's weights, or raise: a partial load would leave random weights and a wrong result."""
    weights = OrderedDict((key.removeprefix("module."), value) for key, value in state_dict.items())
    vars(weights).update(getattr(state_dict, "__dict__", {}))  # Layers read their versions from `_metadata`.
    try:
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        problems = [line.strip().rstrip(".") for line in str(error).splitlines()[1:3]]
    else:
        unexpected = [key for key in unexpected if "data_preprocessor." not in key]
        problems = [
            f"it {verb} {len(keys)} weights, such as {keys[0]}"
            for verb, keys in (("lacks", missing), ("has no place for", unexpected))
            if keys
        ]
    if problems:
        raise InputError(
            f"The checkpoint {source} does not fit the {type(model).__name__} in the config: {'; '.join(problems)}. "
            "Use the config that it was trained with. To start from a part of it, name it in that part's init_cfg."
        )
