"""mmood with only some of the mm packages. A module that is None in `sys.modules` looks as if it were not installed."""

import sys

import mmpretrain
import pytest
import torch
from toy import run, save_npz


def without(packages, *commands):
    hide = f"import sys; sys.modules.update(dict.fromkeys({packages})); sys.stderr = sys.stdout"
    return run(sys.executable, "-c", f"{hide}; from mmood.cli import main; print([main(c) for c in {commands}])")


@pytest.mark.parametrize(
    "job, hidden, refused", [("classify", ["mmdet"], "detect"), ("density", ["mmdet", "mmpretrain"], "classify")]
)
def test_a_job_needs_only_its_own_package(tmp_path, job, hidden, refused):
    config, data = str(tmp_path / "c.py"), save_npz(tmp_path / "a.npz", 30)
    init = ["init", job, "--train", data, "--epochs", "1", "--backbone", "tiny", "--out", config]
    demo = ["demo", refused, "--work-dir", str(tmp_path / "demo")]
    printed = without(hidden, init, ["train", config, "--work-dir", str(tmp_path / "run")], demo)
    assert printed.endswith("[0, 0, 1]\n") and f"needs {hidden[-1]}, which is not installed" in printed


def test_without_any_mm_package_the_message_says_what_to_install():
    printed = without(["mmengine"], ["train", "c.py"], ["demo"], ["predict", "bundle", "images"])
    assert printed.endswith("[1, 1, 1]\n") and printed.count('pip install ".[standalone]"') == 3


@pytest.mark.skipif(mmpretrain.__version__ != "1.2.0", reason="the forks have their own imports")
@pytest.mark.skipif(torch.__version__ < "2.2", reason="that torch itself imports more of transformers than is mocked")
def test_a_transformers_that_breaks_mmpretrains_import_does_not_break_ours(tmp_path):
    for folder in ("transformers", "transformers-5.0.0.dist-info"):
        (tmp_path / folder).mkdir()
    (tmp_path / "transformers-5.0.0.dist-info/METADATA").write_text("Name: transformers\nVersion: 5.0.0\n")
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/modeling_utils.py").write_text("class PreTrainedModel: ...\n")
    program = "import mmood.plugins, mmpretrain.models as m; print(m.ResNet.__name__, hasattr(m, 'BlipCaption'))"
    assert run(sys.executable, "-c", program, PYTHONPATH=str(tmp_path)) == "ResNet False\n"
