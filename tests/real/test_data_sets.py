import json

import pytest

from tests.helpers import call

pytestmark = pytest.mark.real
KINDS = {
    "problems": "aime2024 gsm8k math500",
    "choices": "commonsenseqa openbookqa qasc social_iqa_unifiedqa",
    "preferences": "gsm8k_model_solutions hh_rlhf llmbar_natural qa_feedback",
    "responses": "gsm8k_think_traces r1_traces",
    "steps": "mawps moral_stories snlr svamp",
    "text": "wikitext2",
}


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for kind, names in KINDS.items() for name in names.split()]
)
def test_every_file_loads_as_it_is_and_its_records_read_back_alike(data, tmp_path, name, kind):
    files = [path for path in (data / name).iterdir() if path.suffix != ".md"]
    assert files
    for path in files:
        said = " ".join(call("data", "inspect", path).stdout.split())
        assert f"Kind {kind} " in said
        assert "of which 0 are bad" in said
        first = call("data", "convert", path, "--as", kind).stdout
        (copy := tmp_path / "records.jsonl").write_text(first)
        again = call("data", "convert", copy, "--as", kind).stdout
        for a, b in zip(first.split("\n")[:-1], again.split("\n")[:-1], strict=True):
            assert json.loads(a) == json.loads(b)
