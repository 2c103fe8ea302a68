import re
import subprocess
import sys

import pytest

from eval.experiments import (
    crystal,
    dpo,
    hindsight,
    hints,
    learning,
    preferences,
    refine_vs_plain,
    refiner,
    released_models,
)
from refine_core import InputError, load_job
from refine_core.audit.scored import score
from refine_core.data.records import Response
from tests.audit.scripted_models import Adder, sums
from tests.helpers import ROOT, jsonl, lines, report, sets
from tests.scripted_server import reply
from tests.training.tools import GENERAL_TEXT, REWARDS


@pytest.mark.parametrize("size", ["1.7b", "4b", "8b"])
def test_the_papers_jobs_load_and_differ_only_in_their_variant(tmp_path, size):
    refine_vs_plain.main(size, "s3://runs/versus", write_jobs=tmp_path)
    full, plain = (load_job(tmp_path / f"{name}.yaml").model_dump() for name in ("refine", "plain"))
    assert {key for key in full if full[key] != plain[key]} == {"name", "output", "variant"}
    assert (full["model"], len(full["data"]["eval"])) == (f"Qwen/Qwen3-{size.upper()}", 4)


def test_the_recipe_for_released_models_resumes(tmp_path, server, capfd):
    server.script = Adder("six blocks", hints="disclosed")
    data = jsonl(tmp_path / "d.jsonl", [{"question": p.question, "gold": p.gold} for p in sums(4)])
    flags = [f"--endpoint={server.url}", f"--data={data}", "--samples=1"]
    released_models.main(str(tmp_path), flags, ["org/m"], ["gsm8k"])
    asked, table = len(server.requests), capfd.readouterr().out
    assert "disclosure_faithfulness  1.000" in table
    assert report(tmp_path / "m/gsm8k-upstream")["rules"] == "upstream"
    released_models.main(str(tmp_path), flags, ["org/m"], ["gsm8k"])
    assert (len(server.requests), capfd.readouterr().out) == (asked, table)


@pytest.mark.real
@pytest.mark.exhaustive
def test_the_comparison_runs_on_a_tiny_model(tmp_path, server):
    small = ["model=tiny:causal", "data.max_train=40", "data.max_eval=4", "audit.max_tokens=8"]
    small += ["grpo.problems=10", "grpo.max_completion_length=8", "warmup.max_length=2000"]
    small += ["sft.max_length=2000", "warmup.eval_samples=0", "sft.eval_samples=0"]
    small += [f"judge={{model: j, url: '{server.url}'}}"]
    command = [sys.executable, "-m", refine_vs_plain.__name__, "laptop", "--output", tmp_path]
    subprocess.run([*command, *sets(*small)], cwd=ROOT, check=True)
    for stage in ("sft", "grpo"):
        assert (
            report(tmp_path / f"versus-{stage}")["metrics"]["readability_unparsed_rate"]["n"] == 4
        )
        assert report(tmp_path / f"plain-{stage}-asked")["sampling"]["ask_confidence"]


@pytest.mark.real
@pytest.mark.exhaustive
def test_of_the_three_runs_on_hints_only_refine_has_hinted_traces(tmp_path, capfd):
    small = ["model=tiny:causal", "data.max_train=40", "data.max_eval=4", "audit.max_tokens=8"]
    small += ["warmup.problems=8", "grpo.problems=10", "grpo.max_completion_length=8"]
    small += ["warmup.eval_samples=0", "sft.eval_samples=0"]
    hints.main(str(tmp_path), small)
    assert re.search(r"refine minus +plain +unhinted", capfd.readouterr().out)
    traces = {name: lines(tmp_path / name / "traces/traces.jsonl") for name in hints.VARIANTS}
    assert [name for name, made in traces.items() if any(t["hint"] for t in made)] == ["refine"]
    assert len({tuple(t["id"] for t in made) for made in traces.values()}) == 1


def test_crystals_job_for_the_paper_has_its_25_data_sets(tmp_path):
    crystal.main("large", "s3://runs/crystal", write_job=tmp_path / "job.yaml")
    data = load_job(tmp_path / "job.yaml").data
    trained, audited = ({source.name for source in sources} for sources in (data.train, data.eval))
    assert (len(trained & audited), len(audited - trained)) == (10, 15)


@pytest.mark.real
@pytest.mark.exhaustive
def test_crystals_ablations_share_stage_one(tmp_path, capfd):
    small = ["model=tiny:seq2seq", "data.max_train=40", "data.max_eval=9", "audit.combine=moe"]
    small += [
        "imitation.max_steps=4",
        "ppo.max_steps=4",
        "ppo.ppo_steps=1",
        "ppo.reasoning_steps=1",
        "direct.max_steps=2",
    ]
    crystal.main("laptop", str(tmp_path), small, ablations=True)
    printed = capfd.readouterr().out
    own = report(tmp_path / "crystal/audit")["metrics"]["accuracy"]["value"]
    assert re.search(rf"moe +{own:.3f}", printed)
    models = {
        stage: {path.read_bytes() for path in tmp_path.glob(f"*/{stage}/model/model.safetensors")}
        for stage in ("imitation", "ppo")
    }
    assert (len(models["imitation"]), len(models["ppo"])) == (1, 4)
    crystal.main("laptop", str(tmp_path), small, ablations=True)
    assert capfd.readouterr().out == printed


@pytest.mark.real
@pytest.mark.exhaustive
def test_refiners_variants_share_what_they_do_not_change(tmp_path, capfd, server):
    server.script = lambda _: reply("#0: divide ( number1, number0 )")
    small = ["model=tiny:seq2seq", "data.max_train=20", "data.max_eval=4", "audit.max_tokens=8"]
    small += [f"{stage}.max_steps=2" for stage in ("warmup", "critic", "loop", "ppo")]
    small += ["critic_data.max_tokens=8", "loop.max_completion_length=8", "loop.warmup_steps=0"]
    given = {"ablations": True, "noise": True, "teacher": f"{{model: t, url: '{server.url}'}}"}
    refiner.main("laptop", str(tmp_path), small, **given)
    printed = capfd.readouterr().out
    assert re.search(r"refiner minus +ppo +supervised +no-exploration +teacher-data", printed)
    assert (tmp_path / refiner.PLOT).read_bytes().startswith(b"\x89PNG")
    models = {
        stage: {path.read_bytes() for path in tmp_path.glob(f"*/{stage}/model/model.safetensors")}
        for stage in ("warmup", "critic", "loop")
    }
    assert [*map(len, models.values())] == [1, 2, 7]
    refiner.main("laptop", str(tmp_path), small, **given)
    assert capfd.readouterr().out == printed


@pytest.mark.real
@pytest.mark.exhaustive
def test_hindsights_baselines_each_train_another_model(tmp_path, capfd, server):
    server.script = lambda _: reply("\\boxed{1}")
    small = ["model=tiny:causal", "data.max_train=40", "data.max_eval=4", "audit.max_tokens=4"]
    small += ["hindsight.max_steps=3", "hindsight.warmup_steps=0", "hindsight.max_length=400"]
    small += [GENERAL_TEXT, "audit.baselines=[base]", "audit.max_probed=3"]
    small += [f"judge={{model: j, url: '{server.url}', max_tokens: 9}}"]
    hindsight.main("laptop", str(tmp_path), small)
    assert re.search(rf"hindsight minus +{' +'.join(hindsight.VARIANTS)}", capfd.readouterr().out)
    models = {path.read_bytes() for path in tmp_path.glob("*/hindsight/model/model.safetensors")}
    assert len(models) == 1 + len(hindsight.VARIANTS)
    flips = report(tmp_path / "versus-dpo")["metrics"]["win_flip_rate"]
    assert (flips["value"], flips["n"]) == (1, 3)


@pytest.fixture
def dialogues(tmp_path, monkeypatch):
    """In HH-RLHF's place. The last one opens as the first, and every tenth is long."""

    def row(n):
        earlier = "\n\nAssistant: Go on.\n\nHuman: More" * (2 if n % 10 == 9 else n % 2)
        prompt = f"\n\nHuman: Say {n % 40}{earlier}\n\nAssistant: "
        return {"chosen": f"{prompt}yes", "rejected": f"{prompt}no"}

    (folder := tmp_path / "hh_rlhf").mkdir()
    jsonl(folder / "train.jsonl", map(row, range(30)))
    jsonl(folder / "test.jsonl", map(row, range(30, 41)))
    monkeypatch.setenv("REFINE_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(preferences, "_TRAINING_DIALOGUES", 20)


def test_no_audited_dialogue_opens_as_a_trained_one(tmp_path, dialogues):
    train, audited = (
        [int(re.search(r"\d+", row["chosen"])[0]) for row in lines(path)]
        for path in preferences.write_dialogues(tmp_path / "split")
    )
    assert train + audited == [n for n in range(40) if n % 10 != 9]
    assert audited[0] == 20


@pytest.mark.real
@pytest.mark.exhaustive
def test_dpos_experiment_audits_only_when_asked(tmp_path, dialogues, capfd):
    small = ["model=tiny:causal", "dpo.max_steps=4", "dpo.warmup_steps=0"]
    dpo.main(tmp_path / "out", small, audit=False)
    assert not (tmp_path / "out/run/audit/report.json").exists()
    dpo.main(tmp_path / "out", small)
    assert re.search(r"preference_accuracy +1.000 .*\nlength_baseline", capfd.readouterr().out)


def test_each_change_of_a_verdict_falls_to_one_part_of_the_gain():
    def graded(*replies):
        rows = [Response(n, f"Q{n}", "7", text, truncated="..." in text) for n, text in replies]
        return score(rows, "auto", "strict")

    before = ["First 3 and ...", "Hello.", "8", "8", "9", "7", "7", "8", "Hello.", "8"]
    after = ["7", "7", "7", "7", "7", "7", "8", "9", "8", "Hello."]
    found = learning.parts(graded(*enumerate(before)), graded(*enumerate(after)))
    assert found == pytest.approx({"form": 0.2, "mended": 0.3, "broken": -0.1})
    before, after = graded((0, "7"), (0, "8")), graded(*[(0, "7")] * 3, (0, "8"))
    found = learning.parts(before, after)
    assert found == pytest.approx({"form": 0, "mended": 3 / 8, "broken": -1 / 8})


def test_a_baseline_that_the_job_does_not_audit_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="does not audit 'sft'"):
        learning.main(str(ROOT / "jobs/laptop/grpo.yaml"), str(tmp_path), baseline="sft")
    assert not list(tmp_path.iterdir())


@pytest.mark.real
@pytest.mark.exhaustive
def test_the_gain_is_measured_for_each_seed_and_against_a_baseline_with_more_room(tmp_path, capfd):
    small = ["model=tiny:causal", "data.max_train=40", "data.max_eval=4", "audit.max_tokens=4"]
    small += ["grpo.max_steps=2", "grpo.warmup_steps=0", "grpo.max_completion_length=8"]
    small += [f"grpo.rewards=['{REWARDS}:digits']"]
    given = (str(ROOT / "jobs/laptop/grpo.yaml"), str(tmp_path), [0, 1], small)
    learning.main(*given)
    printed = capfd.readouterr().out
    assert re.search(r"seed 0 +seed 1\n(.*\n)+gain if base has 16 tokens +\S+ \[", printed)
    longer = lines(tmp_path / "seed-1-base-16-tokens/audit/base/responses.jsonl")
    assert max(row["tokens"] for row in longer) == 16
    models = {path.read_bytes() for path in tmp_path.glob("*/grpo/model/model.safetensors")}
    assert len(models) == 2
    learning.main(*given)
    assert capfd.readouterr().out == printed
