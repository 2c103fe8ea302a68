"""Public preference data, and an export behind a real server."""

import pytest
from openai import OpenAI

from refine_core.config.job import Source
from refine_core.data.layouts.preferences import PreferenceReader
from refine_core.data.sources import load_training
from refine_core.methods.hindsight.rows import general_text
from refine_core.methods.hindsight.settings import GeneralText
from tests.helpers import jsonl, lines, refine, report, sets
from tests.methods.hindsight.tools import job, run_stage
from tests.real.test_served import serving

pytestmark = pytest.mark.real
HH, QA, GSM8K = "hh_rlhf/test.jsonl", "qa_feedback/dev.jsonl", "gsm8k_model_solutions/test.jsonl"


@pytest.mark.parametrize(
    ("name", "pairs", "counts"),
    [
        ("hh_rlhf/train.jsonl", 1397, {"dropped_diverged": 3}),
        (HH, 198, {"dropped_empty": 2}),
        (QA, 1576, {"split_into_pairs": 10, "dropped_tied": 7}),
        (GSM8K, 718, {"dropped_tied": 184}),
    ],
)
def test_public_preferences_load_as_they_are(data, name, pairs, counts):
    reader, path = PreferenceReader(strict=True), str(data / name)
    records = load_training(Source(path=path), reader, 0)
    assert (sum(len(record.pairs) for record in records), reader.counts(path)) == (pairs, counts)


def test_three_layouts_train_together_beside_general_text(data, tmp_path):
    text = {"data": str(data / "wikitext2/valid.jsonl"), "max_length": 32, "eval_size": 5}
    trained, held = general_text(GeneralText(**text), 0)
    assert held == [row["text"].strip() for row in lines(text["data"])[-5:]]
    assert not set(trained) & set(held)
    sources = [{"path": str(data / name), "name": name[:2]} for name in (HH, QA, GSM8K)]
    how = {"batch_size": 2, "max_steps": 2, "rankings": "chains", "general_text": text}
    own = job(data={"train": sources, "max_train": 30, "max_eval": 2}, hindsight=how)
    counts = run_stage(tmp_path, "hindsight", own)["sources"]
    assert [name for name in counts if counts[name]["pairs"]] == ["hh", "qa", "gs"]
    run_stage(tmp_path, "audit", own)
    found = report(tmp_path / "audit")["metrics"]
    assert (found["preference_accuracy"]["n"], found["perplexity_ratio"]["n"]) == (2, 5)


def test_a_plain_server_gives_the_good_answer_as_ask_does(tmp_path):
    """The bad answer is trained as often, so only the marker can tip the choice."""
    rows = [{"prompt": f"Q{n}", "chosen": "yes", "rejected": "no"} for n in range(40)]
    keys = [f"data={{train: {jsonl(tmp_path / 'a.jsonl', rows)}}}", "hindsight.max_steps=100"]
    keys += ["feedback={good: '+', bad: '-', share: 0}", "hindsight.forms=[p, n]"]
    run = tmp_path / "run"
    refine("run", "jobs/smoke/hindsight.yaml", "--stage=hindsight", "--output", run, *sets(*keys))
    with serving(model := str(run / "hindsight/model")) as url:
        asked = [refine("ask", run, "Q77", *flag).stdout for flag in ([], ["--bad"])]
        answer = OpenAI(base_url=url, api_key="none").chat.completions.create(
            model=model, messages=[{"role": "user", "content": "Q77"}], temperature=0, max_tokens=9
        )
    assert [f"{answer.choices[0].message.content}\n", *asked] == ["yes\n", "yes\n", "no\n"]
