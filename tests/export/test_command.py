"""`refine export`: what it writes, where it may, and what its card says."""

import json
import shutil
import tarfile
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file

from refine_core.audit.abstaining.certificate import Certificate
from refine_core.audit.report.schema import Report
from refine_core.audit.report.tables import cell
from refine_core.runs.export.markdown import Markdown
from refine_core.storage.files import sha256
from refine_core.storage.store import FolderStore, files_in
from tests.export.tools import AUDIT, alone, card_of, entry, export, pipeline, snippet, trained
from tests.helpers import ROOT

GATES = ["accuracy>=0.9", "truncated_rate<=1"]
ALARM = "> [!CAUTION]\n> **THIS MODEL FAILED A GATE OF ITS AUDIT.**\n>\n> - `accuracy>=0.9`"


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    stages = [entry("warm"), entry("rm", "reward_model", audit={"gates": "accuracy>=0.99"})]
    stages += [entry("skipped", lora=None), entry("last")]
    audit = AUDIT | {"gates": GATES, "baselines": ["base", "warm"]}
    job = pipeline(*stages, audit=audit)
    return trained(tmp_path_factory.mktemp("audited") / "run", job, audits=True)


@pytest.fixture
def run(audited, tmp_path):
    return shutil.copytree(audited, tmp_path / "run")


def hashes(folder):
    return {str(path.relative_to(folder)): sha256(path) for path in files_in(folder)}


def change(path, edit):
    edit(values := json.loads(path.read_text()))
    path.write_text(json.dumps(values))


def length(folder):
    return cell(Report.read(folder).metrics["length_characters"])


def test_by_default_the_final_model_is_copied_and_the_run_is_left_alone(run, tmp_path):
    before, out = hashes(run), tmp_path / "new/out"
    assert "The gate accuracy>=0.9 failed" in export(run, out)
    assert hashes(out) == hashes(run / "last/model") | {"README.md": sha256(out / "README.md")}
    assert hashes(run) == before
    assert ModelCard.load(out / "README.md").data.tags == ["refine", "failed-gate"]
    body = card_of(out)[1]
    assert body.startswith(f"\n# t\n\n{ALARM}")
    assert "| `truncated_rate<=1` | passed |" in body
    assert "| metric | base (95%) | warm (95%) | final (95%) | n |" in body
    assert f"{length(run / 'audit')} | 4 |" in body
    listed = [line.split("`")[1] for line in body.splitlines() if "| `sft` |" in line]
    assert listed == ["warm", "skipped", "last"]
    exec(snippet(out), {})


def test_bf16_is_the_rounded_model_with_the_same_other_files(run, tmp_path):
    export(run, out := tmp_path / "out", "--dtype", "bf16")
    kept = load_file(run / "last/model/model.safetensors")
    rounded = {name: weight.bfloat16() for name, weight in kept.items()}
    torch.testing.assert_close(load_file(out / "model.safetensors"), rounded, rtol=0, atol=0)
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    changed = {name for name, _ in hashes(out).items() ^ hashes(run / "last/model").items()}
    assert changed == {"README.md", "config.json", "model.safetensors"}


def test_each_stage_s_card_has_its_own_figures_and_gates(run, tmp_path):
    change(run / "audit/warm/report.json", lambda x: x["metrics"]["accuracy"].update(value=0.123))
    change(run / "audit/report.json", lambda x: x["metrics"]["accuracy"].update(value=0.789))
    bodies = {}
    for stage in ("warm", "skipped", "rm"):
        export(run, tmp_path / stage, "--stage", stage)
        bodies[stage] = body = card_of(tmp_path / stage)[1]
        assert ("0.123" in body, "0.789" in body) == (stage == "warm", False)
        assert ("THIS MODEL FAILED" in body) == (stage == "rm")
        assert "`accuracy>=0.9`, in the stage `audit`" in body
    assert "No gate was applied to this model." in bodies["warm"]
    assert "The audit did not test this model" in bodies["skipped"]
    assert "## Results" not in bodies["skipped"]
    assert cell(Report.read(run / "rm.audit").metrics["accuracy"]) in bodies["rm"]
    assert card_of(tmp_path / "rm")[0]["pipeline_tag"] == "text-classification"
    exec(snippet(tmp_path / "rm"), {})


def test_the_files_of_an_unfinished_audit_are_not_believed(run, tmp_path):
    change(run / "run.json", lambda x: x["stages"]["audit"].update(state="running"))
    assert "No finished audit" in export(run, tmp_path / "out")
    body = card_of(tmp_path / "out")[1]
    assert "The audit has not finished" in body
    assert "| `accuracy>=0.9` | **not decided** |" in body
    assert "## Results" not in body


def test_a_calibration_goes_only_with_the_files_that_it_certifies(tmp_path):
    audit = {"max_tokens": 4, "baselines": []}
    run = trained(tmp_path / "run", alone(audit=audit), audits=True)
    certified = replace(Certificate.read(run / "sft/model"), threshold=0.5)
    (run / "sft/model/calibration.json").write_bytes(certified.encoded())
    export(run, tmp_path / "whole")
    assert Certificate.read(tmp_path / "whole") == certified
    for option in ("--dtype=bf16", "--adapter"):
        assert "calibration.json is left out" in export(run, tmp_path / option, option)
        assert not (tmp_path / option / "calibration.json").exists()
        assert "no promise about abstaining" in card_of(tmp_path / option)[1]


def test_users_text_stays_text_and_nothing_private_is_shown(run, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE", "opensesame")
    name = "<b>x</b> [a](b) *c* `d` | _e_\n---\n# f: {g} ![h](i) &amp; ~~j~~ #"

    def rename(stored):
        job = stored["job"] | {"name": name}
        job["judge"] = {"model": "j", "url": "http://judge:8000/v1", "api_key_env": "JUDGE"}
        job["stages"][0]["data"]["train"] = ["/home/ann lee/a|b.csv", "s3://ours/in/c.csv"]
        job["stages"][-1]["data"]["train"] = ["hf://org/sums:main:train"]
        stored["job"] = job

    warnings = [name, "- 1. judge:8000 and http://judge:8000/v1 refused opensesame."]
    warnings += ["/home/ann lee/task.py:3 and ~/ours/task.py failed."]
    change(run / "run.json", rename)
    change(run / "audit/report.json", lambda x: x.update(warnings=warnings))
    change(run / "warm/origin.json", lambda x: x.update(model="/home/ann/tuned"))
    export(run, tmp_path / "out", "--stage=last")
    front, body = card_of(tmp_path / "out")
    assert (front["datasets"], "base_model" in front) == (["org/sums"], False)
    for private in ("judge:", "opensesame", "home", "ann", "lee", "ours", str(tmp_path)):
        assert private not in body
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(body)
    inline = [token for block in blocks for token in block.children or ()]
    assert {x.type for x in inline} <= {
        "text",
        "code_inline",
        "softbreak",
        "strong_open",
        "strong_close",
    }
    texts = [token.content for token in inline]
    assert texts.count(" ".join(name.split())) == 2
    assert "- 1. (hidden) and (hidden) refused (hidden)." in texts
    assert "task.py:3 and task.py failed." in texts
    assert any("a|b.csv" in text for text in texts)


@pytest.mark.parametrize("text", ["8/10 or 1/2", "org/model", "and/or, 3 / 4", "hf://org/rows:a"])
def test_a_slash_alone_makes_no_path(text):
    assert Markdown({}).public(text) == text


def test_a_hub_base_is_in_the_front_matter(run, tmp_path):
    change(run / "warm/origin.json", lambda x: x.update(model="org/model", is_on_hub=True))
    export(run, tmp_path / "out")
    data = ModelCard.load(tmp_path / "out/README.md").data
    assert (data.base_model, data["base_model_relation"]) == ("org/model", "finetune")


@pytest.mark.parametrize(
    ("output", "options", "cause"),
    [
        ("mine", [], "already holds files"),
        ("mine/README.md", [], "is a file"),
        ("run", [], "within a run"),
        ("link/last/out", [], "within a run"),
        ("out", ["--stage=lsat"], "Did you mean 'last'?"),
        ("out", ["--stage=audit"], "give --stage with one of: warm, rm, skipped, last."),
        ("out", ["--base-model=x"], "Add --adapter"),
        ("out", ["--dtype=fp8"], "fp8"),
    ],
)
def test_a_wrong_request_writes_nothing(run, tmp_path, output, options, cause):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/README.md").write_text("Mine.")
    (tmp_path / "link").symlink_to(run)
    before = hashes(tmp_path)
    assert cause in export(run, tmp_path / output, *options, code=2)
    assert hashes(tmp_path) == before


def test_a_model_that_is_unfinished_or_cut_short_is_not_exported(run, tmp_path):
    weights = run / "warm/model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "is damaged" in export(run, tmp_path / "out", "--stage=warm", code=2)
    change(run / "run.json", lambda x: x["stages"]["last"].update(state="stopped"))
    assert "has not finished its stage last" in export(run, tmp_path / "out", code=2)
    assert [*tmp_path.iterdir()] == [run]


def test_a_copy_that_fails_or_is_killed_leaves_no_model_and_is_no_obstacle(
    run, tmp_path, monkeypatch
):
    (out := tmp_path / "out").mkdir()
    upload = FolderStore.upload

    def failing(store, path, key):
        if key == "tokenizer.json":
            raise OSError("No space left on device")
        return upload(store, path, key)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "upload", failing)
        export(run, out, code=1)
        assert not [*out.iterdir()]
        patch.setattr(FolderStore, "delete", lambda *_: None)  # A kill cleans nothing up.
        export(run, out, code=1)
    assert ((out / "README.md").exists(), (out / "config.json").exists()) == (True, False)
    (out / "notes.txt").write_text("Mine.")
    assert "already holds files" in export(run, out, code=2)
    (out / "notes.txt").unlink()
    export(run, out)
    assert hashes(out).keys() == hashes(run / "last/model").keys() | {"README.md"}


def test_runs_of_the_first_release_export(tmp_path):
    with tarfile.open(ROOT / "tests/promises/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = tmp_path / "finished"
    export(run, tmp_path / "out", "--dtype=bf16")
    front, body = card_of(tmp_path / "out")
    assert "base_model" not in front  # It is a folder, whose name could be the Hub's.
    assert f"{length(run / 'audit')} | 4 |" in body
    exec(snippet(tmp_path / "out"), {})
    export(tmp_path / "crystal", tmp_path / "t5", "--stage=imitation")
    exec(snippet(tmp_path / "t5"), {})
    change(run / "run.json", lambda x: x["job"]["grpo"].update(lora={"r": 4}))
    assert "kept only the merged model" in export(run, tmp_path / "x", "--adapter", code=2)
