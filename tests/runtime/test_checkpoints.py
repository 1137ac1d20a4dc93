import io
import os
import pickle

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from safetensors.torch import save_file
from torch import nn

from mmood.errors import InputError
from mmood.runtime.checkpoints import RESTRICTED_PICKLE, load_weights, read_checkpoint


class Calls:
    """Unpickling this calls the function."""

    def __init__(self, function, *args):
        self.call = (function, args)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_what_mmengine_stores_is_read_back(tmp_path, zipped):
    history = HistoryBuffer([1.0, 3.0], [1, 1])
    stored = dict(history=history, scalar=np.float32(2), array=np.arange(3), weights=torch.ones(2))
    torch.save(stored, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    found = read_checkpoint(tmp_path / "a.pth")
    assert found["history"].mean() == 2
    assert found["scalar"] == 2 and found["array"].tolist() == [0, 1, 2] and found["weights"].tolist() == [1, 1]


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_is_refused_and_not_run(tmp_path, zipped):
    payload = dict(state_dict=Calls(os.mkdir, str(tmp_path / "ran")))
    torch.save(payload, tmp_path / "bad.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match="bad.pth was refused.*mkdir"):
        read_checkpoint(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


def test_getattr_reaches_only_the_statistics(tmp_path):
    torch.save(dict(meta=Calls(getattr, HistoryBuffer, "__init__")), tmp_path / "bad.pth")
    with pytest.raises(InputError, match="refused.*getattr"):
        read_checkpoint(tmp_path / "bad.pth")


def test_the_unpickler_for_old_torch_has_the_same_limits(tmp_path):
    def read(value):
        return RESTRICTED_PICKLE.load(io.BytesIO(pickle.dumps(value, protocol=2)))

    assert read(HistoryBuffer([5.0], [1])).current() == 5
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        read(Calls(os.mkdir, str(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()


def test_a_modules_source_in_an_old_file_is_refused(tmp_path):
    class WithSource(pickle.Pickler):
        def persistent_id(self, value):
            return ("module", HistoryBuffer, "history.py", "source") if value is ... else None

    with (tmp_path / "old.pth").open("wb") as file:
        for part in (torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {}, dict(model=...), []):
            WithSource(file, protocol=2).dump(part)
    with pytest.raises(InputError, match="old.pth was refused: it holds torch.nn.Module"):
        read_checkpoint(tmp_path / "old.pth")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("keep", [0, 10, 400])
def test_a_cut_file_is_named(tmp_path, keep, zipped):
    torch.save(dict(weights=torch.ones(500)), tmp_path / "cut.pth", _use_new_zipfile_serialization=zipped)
    (tmp_path / "cut.pth").write_bytes((tmp_path / "cut.pth").read_bytes()[:keep])
    with pytest.raises(InputError, match="cut.pth is not a checkpoint, or is cut short"):
        read_checkpoint(tmp_path / "cut.pth")


def test_init_cfg_can_name_safetensors(tmp_path):
    save_file(dict(weight=torch.arange(3.0)), tmp_path / "w.safetensors")
    assert CheckpointLoader.load_checkpoint(str(tmp_path / "w.safetensors"))["weight"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "other, problem",
    [
        (nn.Sequential(nn.Linear(2, 2)), "lacks 2 weights"),
        (nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), "no place for 2 weights"),
        (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 5)), "size mismatch for 1.weight"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(other, problem):
    with pytest.raises(InputError, match=f"other.pth does not fit.*{problem}"):
        load_weights(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), other.state_dict(), "other.pth")
