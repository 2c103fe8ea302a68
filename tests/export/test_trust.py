"""A run's own record cannot allow its model's code to run."""

import json

import pytest

import refine_core as refine
from tests.export.tools import AUDIT, alone, export, trained

CODE = """import transformers
class C(transformers.LlamaConfig): ...
class M(transformers.LlamaForCausalLM):
    config_class = C
"""


def test_a_model_s_code_runs_only_if_the_caller_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.syspath_prepend(tmp_path)
    run = trained(tmp_path / "run", alone(trust_remote_code=True, audit=AUDIT), audits=True)
    model, mark, out = run / "sft/model", tmp_path / "mark", tmp_path / "out"
    classes = {"auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}}
    (file := model / "config.json").write_text(json.dumps(json.loads(file.read_text()) | classes))
    (model / "own.py").write_text(f"{CODE}open({str(mark)!r}, 'w').close()")
    for option in ("--dtype=bf16", "--adapter"):
        assert "--trust-remote-code" in export(run, out, option, code=2)
    result = refine.load_run(run)
    for load in (result.load_model, lambda: result.export(out, dtype="bf16")):
        with pytest.raises(refine.InputError, match="trust_remote_code=True"):
            load()
    export(run, tmp_path / "copy")
    assert not mark.exists()
    export(run, out, "--dtype=bf16", "--trust-remote-code")
    assert mark.exists()
    assert result.load_model(trust_remote_code=True)
