"""Calibration from a job's rows to `ask`, on tiny models."""

import json
import shutil

import pytest

from refine_core.audit.abstaining.certificate import Certificate
from refine_core.audit.run import ModelAudit
from refine_core.audit.settings import Audit
from refine_core.errors import InputError
from refine_core.generation.local import LocalGenerator
from refine_core.models.loading import ModelSpec
from refine_core.models.names import folder_digest
from refine_core.runs.certified import certified_model
from tests.audit.certified import STRANGE, SURE, UNSURE, certified_run, colour_rows  # noqa: F401
from tests.helpers import call, jsonl, lines, problems, refine, report, sets
from tests.scripted_server import reply


@pytest.fixture
def run(certified_run, tmp_path):  # noqa: F811
    return shutil.copytree(certified_run, tmp_path / "run")


@pytest.fixture
def again(certified_run, run):  # noqa: F811
    def audit_again(*overrides, code=0):
        job = certified_run.with_name("job.yaml")
        return refine("run", job, "--output", run, "--redo", "audit", *sets(*overrides), code=code)

    return audit_again


def test_a_model_that_states_no_confidence_gets_one_and_a_threshold(run):
    found = report(run / "audit")
    value = {name: metric["value"] for name, metric in found["metrics"].items()}
    assert value["auroc"] is None
    assert value["calibrated_auroc"] > 0.85
    assert value["calibrated_brier"] < value["accuracy"] * (1 - value["accuracy"]) * 0.7
    assert value["calibrated_ece"] < 0.1
    assert 0.6 < value["safe_coverage"] < 0.9
    model, certificate = certified_model(str(run))
    assert model == str(run / "sft/model")
    assert certified_model(model) == (model, certificate)
    assert found["abstention"]["confidence"] == "calibrated"
    assert certificate.threshold == found["abstention"]["threshold"]
    assert certificate.coverage == value["safe_coverage"]
    assert "Reliability after calibration" in (run / "audit/report.html").read_text()


def test_the_stored_rule_decides_as_the_audit_did(run):
    model, certificate = certified_model(str(run))
    rows = lines(run / "audit/responses.jsonl")
    prompts = [certificate.prompt([{"role": "user", "content": row["question"]}]) for row in rows]
    generator = LocalGenerator.load(ModelSpec(model, precision=certificate.precision), 50)
    replies = generator.generate(prompts, certificate.sampling(prompts[0]), logprobs=True)
    decisions = [*map(certificate.decide, replies)]
    stored = [row["scores"]["calibrated_confidence"] for row in rows]
    assert [each.confidence for each in decisions] == pytest.approx(stored, abs=1e-4)
    assert sum(not each.abstained for each in decisions) == round(200 * certificate.coverage)


def test_ask_answers_or_declines(run):
    assert "\\boxed{1}" in call("ask", run, SURE).stdout
    assert call("ask", run, UNSURE).stdout.startswith("I decline to answer, as I am not sure")
    assert "unlike the questions" in call("ask", run, STRANGE).stdout
    assert "lacks their system prompt" in call("ask", run, SURE, "--system", "Be wrong.").stdout
    shown = call("ask", run, UNSURE, "--no-abstain")
    assert "\\boxed{" in shown.stdout
    assert "guarantee does not cover this answer" in shown.stderr


def test_without_a_threshold_it_says_what_would_give_one(run, again):
    identity = folder_digest(str(run / "sft/model"))
    again("data.max_eval=40")
    with pytest.raises(
        InputError, match=r"40 unseen problems .* audit about \d+ problems .* --redo"
    ):
        certified_model(str(run))
    asked = call("ask", run, UNSURE)
    assert "\\boxed{" in asked.stdout
    assert "No threshold guards this answer" in asked.stderr
    again("audit.max_calibration=0")
    assert not (run / "sft/model/calibration.json").exists()
    with pytest.raises(InputError, match=r"audit\.max_calibration is 0"):
        certified_model(str(run))
    assert folder_digest(str(run / "sft/model")) == identity


def test_the_calibrator_does_not_depend_on_the_audits_verdicts(run, again, tmp_path):
    before = Certificate.read(run / "sft/model")
    rows = [row | {"gold": "9"} for row in colour_rows(700, 200)]
    again(f"data.eval={jsonl(tmp_path / 'other.jsonl', rows)}")
    after = Certificate.read(run / "sft/model")
    assert (after.calibrator, after.threshold) == (before.calibrator, None)
    assert "To get one, train a model that is right more often, and" in after.advice


def test_questions_that_were_trained_on_certify_nothing(run, again, tmp_path):
    mixed = jsonl(tmp_path / "mixed.jsonl", [*colour_rows(0, 150), *colour_rows(700, 100)])
    again(f"data.eval={mixed}")
    rows = lines(run / "audit/responses.jsonl")
    trained = [row for row in rows if row["scores"]["train_overlap_rate"]]
    assert report(run / "audit")["metrics"]["safe_coverage"]["n"] == 250 - len(trained) < 160
    only = jsonl(
        tmp_path / "seen.jsonl", [{k: row[k] for k in ("question", "gold")} for row in trained]
    )
    again(f"data.eval={only}")
    assert report(run / "audit")["abstention"]["threshold"] is None
    with pytest.raises(InputError, match="training had every audited question"):
        certified_model(str(run))


def test_a_calibration_row_never_costs_the_audit(run, again, tmp_path):
    rows = [*colour_rows(1000, 20), {"question": "Ann " * 3000, "gold": "Paris"}]
    given = f"audit.calibration_data={jsonl(tmp_path / 'fit.jsonl', rows)}"
    again(given)
    assert Certificate.read(run / "sft/model").calibrator.rows == 20
    rows[-1]["question"] = "Capital?"
    jsonl(tmp_path / "fit.jsonl", rows)
    code = "def same(completions, gold, **_):\n    return [int(x) > 0 for x in gold]\n"
    (tmp_path / "task.py").write_text(code)
    again(given, f"scorer={tmp_path}/task.py:same")
    found = report(run / "audit")["metrics"]
    assert found["accuracy"]["value"] == 1
    assert "its rows could not be judged" in found["calibrated_auroc"]["reason"]


def test_calibration_data_leaves_out_and_counts_what_was_seen(run, again, tmp_path):
    rows = [*colour_rows(700, 5), *colour_rows(1000, 40), *colour_rows(1000, 1)]
    said = again(f"audit.calibration_data={jsonl(tmp_path / 'fit.jsonl', rows)}").stderr
    assert "left out: 1 repeat, 5 are in the audit or in training" in said
    assert Certificate.read(run / "sft/model").calibrator.rows == 40
    said = again(f"audit.calibration_data={jsonl(tmp_path / 'few.jsonl', rows[:9])}", code=2).stderr
    assert "has 4 rows to fit on, as 5 are in the audit or in training" in said
    assert Certificate.read(run / "sft/model").calibrator.rows == 40


def test_it_asks_as_the_audit_did(run, again, tmp_path):
    def under_system(name, *which):
        return jsonl(
            tmp_path / name, [row | {"system": "Be brief."} for row in colour_rows(*which)]
        )

    again(
        f"data.eval={under_system('eval.jsonl', 700, 30)}",
        f"audit.calibration_data={under_system('fit.jsonl', 1000, 12)}",
        *("audit.ask_confidence=true", "audit.temperature=0.7"),
    )
    certificate = Certificate.read(run / "sft/model")
    question = {"role": "user", "content": colour_rows(700, 1)[0]["question"]}
    system, asked = prompt = certificate.prompt([question])
    assert system == {"role": "system", "content": "Be brief."}
    assert asked["content"].startswith(f"{question['content']}\n\nAfter your answer")
    assert certificate.screen(prompt) is None
    other = certificate.prompt([{"role": "system", "content": "Be wrong."}, question])
    assert certificate.screen(other).reason == "unfamiliar_question"
    first, second = (certificate.sampling(prompt, choice) for choice in (0, 1))
    assert (first.temperature, first.max_tokens) == (0.7, 32)
    assert first == certificate.sampling(prompt) != second


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("calibration.json", "{", "is damaged"),
        ("calibration.json", '{"format_version": 1}', "is damaged"),
        ("calibration.json", '{"format_version": 2}', "newer Refine"),
        ("generation_config.json", '{"do_sample": true}', "have changed since its audit"),
    ],
)
def test_a_guarantee_that_is_not_this_models_is_refused(run, name, content, said):
    (run / "sft/model" / name).write_text(content)
    assert said in call("ask", run, SURE, code=2).stderr
    with pytest.raises(InputError, match=said):
        certified_model(str(run))


def test_its_lines_give_the_same_figures_and_take_gates(run, tmp_path):
    gates = ("--gate", "calibrated_auroc>=0.8", "--gate", "safe_coverage>=0.5")
    call("audit", "--responses", run / "audit/responses.jsonl", "--output", tmp_path / "a", *gates)
    first, second = report(run / "audit"), report(tmp_path / "a")
    assert second["abstention"] == first["abstention"]
    assert second["metrics"]["calibrated_brier"] == first["metrics"]["calibrated_brier"]
    call("compare", run, tmp_path / "a", "--output", tmp_path / "b")
    assert report(tmp_path / "b")["metrics"]["calibrated_auroc"]["value"] == 0


@pytest.mark.parametrize("gives_logprobs", [True, False])
def test_a_served_model_is_calibrated_on_given_rows(server, tmp_path, gives_logprobs):
    def script(request):
        colour = request["messages"][0]["content"].split()[-1]
        answer = {"red": "1", "blue": "2", "pink": "3"}.get(colour, "0")
        status, headers, body = reply(answer)
        if gives_logprobs and request["logprobs"]:
            token = {"token": answer, "logprob": -1.0 if answer == "0" else -0.01}
            body["choices"][0]["logprobs"] = {"content": [token]}
        return status, headers, body

    server.script = script
    call(
        *("audit", "--model", "m", "--endpoint", server.url, "--output", tmp_path / "a"),
        *("--data", jsonl(tmp_path / "eval.jsonl", colour_rows(0, 100))),
        *("--calibration-data", jsonl(tmp_path / "fit.jsonl", colour_rows(100, 50))),
    )
    found = report(tmp_path / "a")
    assert found["metrics"]["calibrated_auroc"]["value"] == (1 if gives_logprobs else 0.5)
    assert ("gives no log-probabilities" in json.dumps(found["notes"])) != gives_logprobs


def test_too_few_rows_leave_the_stated_confidence_in_charge():
    generator = LocalGenerator.load(ModelSpec("tiny:causal"), 8)
    asked, more = problems(13)[:4], problems(13)[4:]
    audited = ModelAudit.of_model(generator, asked, Audit(max_tokens=2), 0, calibration=more)
    found = audited.report("tiny")
    assert found.abstention.confidence == "stated"
    assert found.metrics["calibrated_auroc"].reason.count("with a verdict, and there are 9")
