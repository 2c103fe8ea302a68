import pytest

import refine_core as refine
from tests.export.tools import AUDIT, adapter_config, alone, trained
from tests.templates import model_folder


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: refine.train(alone(), redo=True), "redo is True. Give a stage's name"),
        (lambda: refine.run_job(alone(), stage=0), "stage is 0. Give a stage's name"),
        (lambda: refine.train(alone(), nproc="2"), "nproc is '2'. Give a whole number"),
        (lambda: refine.load_job(alone(), {"seed": 1}), "overrides is .* Give a list"),
        (lambda: refine.load_run(None), "location is None"),
    ],
)
def test_an_argument_of_another_type_is_explained(tmp_path, monkeypatch, call, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(refine.InputError, match=said):
        call()


def test_one_override_needs_no_list():
    assert refine.load_job(alone(), "seed=7").seed == 7


def test_an_export_takes_paths_and_not_none(tmp_path):
    job = alone(model=(base := model_folder(tmp_path / "base")), audit=AUDIT)
    result = refine.load_run(trained(tmp_path / "run", job, audits=True))
    with pytest.raises(refine.InputError, match="output is None"):
        result.export(None)
    out = result.export(tmp_path / "out", adapter=True, base_model=base)
    assert adapter_config(out)["base_model_name_or_path"] == str(base)
