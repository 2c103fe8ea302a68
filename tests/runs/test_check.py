"""Mistakes that people make, each of which `refine check` must name with its cause and its fix."""

import json
import re
import socket
from pathlib import Path

import pytest

from refine_core.config.ranks import reserve_port
from refine_core.data.synthetic.arithmetic import word_problems
from refine_core.models import tiny
from tests.helpers import call, jsonl, refine
from tests.scripted_server import fault

SFT = "name: a\nmethod: sft\nmodel: tiny:causal\ndata: {train: a.csv}\n"
GRPO, REFINE = SFT.replace("sft", "grpo"), SFT.replace("sft", "refine")
ROWS = "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(20))
CSV = f"question,answer\n{ROWS}"
ESSAY = "First we take the one number and then " * 4 + "we are done"
REWARD = GRPO + "grpo: {rewards: r.py:mine}"


def model(**changes):
    """A model's folder, whose weights could not be loaded."""
    config = tiny.causal().config
    config.update(changes)
    config.save_pretrained("model")
    if not changes.get("hollow"):
        Path("model/model.safetensors").write_text("none")
    tiny.tokenizer(None if changes.get("bare") else tiny.CHATML).save_pretrained("model")


OWN = SFT.replace("tiny:causal", "./model")
HUGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
MISTAKES = {
    "a misspelt key": (
        SFT + "sft:\n  learning_rte: 1e-5",
        {},
        "line 6: sft: unknown key 'learning_rte'",
        "Did you mean 'learning_rate'",
    ),
    "a key without its indentation": (
        SFT + "sft:\nbatch_size: 8",
        {},
        "unknown key 'batch_size'",
        "Write it as sft.batch_size",
    ),
    "another trainer's key": (
        SFT + "sft: {gradient_accumulation_steps: 4}",
        {},
        "unknown key 'gradient_acc",
        "set by 'batch_size'",
    ),
    "a tab": (SFT + "sft:\n\tbatch_size: 8", {}, "line 6: not valid YAML", "Indent with spaces"),
    "no space after a colon": (
        SFT + "sft:\n  batch_size:8",
        {},
        "expected a section",
        "with a space",
    ),
    "a section pasted twice": (
        SFT + "sft: {}\nsft: {}",
        {},
        "line 6: .*'sft' is there twice",
        "Keep one",
    ),
    "a thousands separator": (
        SFT + "sft:\n  max_steps: 1,000",
        {},
        "sft.max_steps: .*'1,000'",
        "digits only",
    ),
    "a method in capitals": (
        SFT.replace("sft", "GRPO"),
        {},
        "no method 'GRPO'",
        "Did you mean 'grpo'",
    ),
    "a misspelt gate": (
        SFT + "audit: {gates: acuracy>=0.5}",
        {},
        "names no metric",
        "Did you mean 'accuracy'",
    ),
    "a key in the job file": (
        REFINE + "teacher: {model: m, api_key: abc}",
        {},
        "unknown key 'api_key'",
        "'api_key_env'",
    ),
    "a batch that splits a group": (
        GRPO + "grpo: {batch_size: 30}",
        {},
        "splits a group of 4",
        "such as 32",
    ),
    "a batch that the GPUs cannot share": (
        SFT + "sft: {batch_size: 12}\nresources: {gpus_per_node: 8}",
        {},
        "cannot be shared by 8 ranks",
        "such as 16",
    ),
    "a mistyped file name": (
        SFT.replace("a.csv", "a.cvs"),
        {},
        "no such file",
        "Did you mean 'a.csv'",
    ),
    "columns with other names": (
        GRPO,
        {"a.csv": f"question,result\n{ROWS}"},
        "no gold among the columns",
        "columns: {gold: NAME}",
    ),
    "an empty answer": (
        GRPO,
        {"a.csv": CSV + "And this?,\n"},
        "line 22, field 'answer': is empty",
        "skip_bad_rows: true",
    ),
    "an unquoted comma": (
        GRPO,
        {"a.csv": CSV + "Well, what?,1\n"},
        "line 22: 3 cells under a header of 2",
        "quote cells",
    ),
    "decimal commas": (
        GRPO,
        {"a.csv": CSV.replace(",", ";") + "Half?;0,5\n"},
        "0,5 could be a decimal",
        "decimal: comma",
    ),
    "a pointer of Git LFS": (
        SFT,
        {"a.csv": "version https://git-lfs.github.com/spec/v1\n"},
        "only a pointer",
        "git lfs pull",
    ),
    "a download that was cut short": (
        SFT,
        {"a.csv": '{"question": "q", "gold": 1}\n{"question": "r'},
        "line 2: not valid JSON",
        "one object on each line",
    ),
    "two user turns in a row": (
        SFT,
        {"a.csv": json.dumps({"messages": [{"role": "user", "content": "a"}] * 2})},
        "turn 2 is the user's",
        "Merge repeated turns",
    ),
    "solutions in the answer column": (
        GRPO,
        {"a.csv": CSV.replace(",1", f",{ESSAY} ")},
        "golds are whole texts",
        "#### ANSWER",
    ),
    "golds that the grader cannot match": (
        GRPO,
        {"a.csv": CSV.replace(",1", ",\\frac{1}{")},
        "do not match themselves",
        "Balance their braces",
    ),
    "no solutions and no teacher": (REFINE, {}, "have no worked `solution`", "let a teacher"),
    "solutions of other problems": (
        REFINE,
        {"a.csv": "question,answer,solution\n" + ROWS.replace("\n", ",So \\boxed{0}\n")},
        "do not reach their gold",
        "Check both columns",
    ),
    "a length that fits no row": (
        SFT + "sft: {max_length: 8}",
        {},
        "every row is too long",
        "raise sft.max_length",
    ),
    "a question beyond the context": (
        SFT.replace("{train: a.csv}", "{train: a.csv, eval: b.csv}"),
        {"b.csv": CSV + "x" * 9000 + ",1\n"},
        "data.eval: the prompt with id 21 has 9019 tokens",
        "Shorten or remove",
    ),
    "a base model with no template": (
        OWN,
        {"model": {"bare": True}},
        "has no chat template",
        "chat_template: chatml",
    ),
    "a model copied without its weights": (
        OWN,
        {"model": {"hollow": True}},
        "has no weights",
        "Copy its",
    ),
    "the wrong file as a template": (
        SFT + "chat_template: a.csv",
        {},
        "does not write out",
        "Name a Jinja",
    ),
    "a spreadsheet's errors": (
        GRPO,
        {"a.csv": CSV + "Sum?,#REF!\n"},
        "line 22.*holds the error",
        "Correct its formula",
    ),
    "a source's option beside it": (
        SFT.replace("csv}", "csv, decimal: comma}"),
        {},
        "unknown key 'decimal'",
        "train: {path: FILE, decimal:",
    ),
    "an encoder-decoder for GRPO": (
        GRPO.replace("causal", "seq2seq"),
        {},
        "is an encoder-decoder",
        "`method: ppo`",
    ),
    "a run's folder as the model": (
        SFT.replace("tiny:causal", "."),
        {},
        "has no config.json",
        "<stage>/model",
    ),
    "another model's LoRA layers": (
        SFT + "sft: {lora: {target_modules: [q_prj]}}",
        {},
        "has no layer 'q_prj'",
        "Did you mean 'q_proj'",
    ),
    "a model too large for the GPU": (
        OWN + "resources: {gpus_per_node: 1, gpu_memory_gb: 80}",
        {"model": HUGE},
        "optimiser alone take",
        "sft.lora",
    ),
    "a reward that takes completions for texts": (
        REWARD,
        {"r.py": "def mine(completions, **_):\n  return [len(c.split()) for c in completions]"},
        r"mine failed: AttributeError.*r.py, line 2",
        r"completion\[-1\]\['content'\]",
    ),
    "a reward for one completion": (
        REWARD,
        {"r.py": "def mine(**_): return 1.0"},
        "returned 1.0 for 2",
        "Return a list",
    ),
    "an output below a file": (SFT + "output: a.csv/run", {}, "a.csv is a file", "Pick a folder"),
    "an output that cannot be written": (
        SFT + "output: /proc/run",
        {},
        "Cannot write to /proc",
        "Pick another",
    ),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text(CSV)


def check(job, *more, code=2):
    Path("job.yaml").write_text(job)
    return call("check", "job.yaml", *more, code=code).stderr


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_caught_with_its_cause_and_its_fix(name):
    job, files, cause, fix = MISTAKES[name]
    for path, content in files.items():
        model(**content) if path == "model" else Path(path).write_text(content)
    said = check(job).partition("Error: ")[2]
    assert re.search(cause, said), said
    assert re.search(fix, said), said


@pytest.mark.parametrize("job", [SFT, GRPO])
def test_the_jobs_behind_those_mistakes_are_sound(job):
    assert "No problem" in check(job, code=0)


@pytest.mark.parametrize("command", ["check", "run"])
def test_all_problems_come_at_once_and_nothing_is_written(command):
    Path("b.csv").write_text(CSV + "Last?,\n")
    job = GRPO.replace("{train: a.csv}", "{train: gone.csv, eval: b.csv}")
    job += (
        "sede: 1\ngrpo: {batch_size: 12, rewards: [accuracy, r.py:f], lora: {target_modules: [x]}}"
    )
    Path("job.yaml").write_text(job)
    said = refine(command, "job.yaml", "--nproc", 8, cwd=".", code=2).stderr
    parts = ["'sede'", "8 ranks", "r.py does not", "gone.csv", "b.csv, line 22", "no layer 'x'"]
    assert "6 problems" in said, said
    assert [part for part in parts if part not in said] == []
    assert sorted(path.name for path in Path().iterdir()) == ["a.csv", "b.csv", "job.yaml"]


def test_the_share_that_is_truncated_and_the_loss_mask_with_no_weights():
    model()
    rows = [{"prompt": f"Q{n}", "completion": "a" * (50 if n < 10 else 5)} for n in range(40)]
    jsonl(Path("a.csv"), rows)
    said = check(OWN.replace("a.csv}", "a.csv, eval: a.csv}") + "sft: {max_length: 40}", code=0)
    assert (
        "Warning: sft: 10 of 40 rows checked (25.0%) would be truncated at sft.max_length=40"
        in said
    )
    mask = "  no loss | Q0<|im_end|>\n  no loss | <|im_start|>assistant\n     loss | aaaa"
    assert mask in said


def test_a_few_bad_golds_are_only_a_warning():
    Path("a.csv").write_text(CSV + ROWS.replace("What", "And what") + "Odd?,\\frac{1}{\n")
    assert "1 of 41 golds do not match" in check(
        GRPO.replace("a.csv}", "a.csv, eval: builtin:arithmetic}"), code=0
    )


def test_a_memory_that_is_only_assumed_stops_nothing_and_zero_splits_it():
    model(**HUGE)
    job = OWN + "sft: {batch_size: 64}\nresources: {nodes: 8, gpus_per_node: 8}"
    assert "GB assumed for a GPU" in check(job, code=0).partition("Warning: ")[2]
    assert "Warning" not in check(job, "--set", "deepspeed=zero3", code=0)


def test_fsdp_splits_the_optimiser_but_evaluates_with_whole_weights():
    model(**HUGE)
    job = OWN + "fsdp: true\nsft: {batch_size: 64}\nresources: {nodes: 8, gpus_per_node: 8}"
    assert "It may run out" in check(job, code=0).partition("Warning: ")[2]
    assert "alone take" in check(job, "--set", "resources.nodes=1", code=0)
    assert "Warning" not in check(job, "--set", "resources.gpu_memory_gb=600", code=0)


@pytest.mark.parametrize(
    "keys",
    [
        SFT + "deepspeed: zero3_offload\nresources: {gpus_per_node: 1, gpu_memory_gb: 24}",
        GRPO
        + "deepspeed: zero3\ngrpo: {beta: 0.04}\n"
        + "resources: {nodes: 4, gpus_per_node: 8, gpu_memory_gb: 80}",
        SFT
        + "sft: {lora: {target_modules: [q_proj, query]}}\n"
        + "resources: {gpus_per_node: 1, gpu_memory_gb: 141}",
    ],
)
def test_a_large_model_is_not_refused_where_it_can_fit(keys):
    model(**HUGE)
    assert "alone take" not in check(keys.replace("tiny:causal", "./model"), code=0)


def teacher(url, name="m"):
    jsonl(Path("a.csv"), word_problems("train", 20, 0))
    return REFINE + f"teacher: {{url: '{url}', model: {name}, retries: 0}}\n"


def test_a_server_must_answer_and_have_the_model(server):
    assert f"{server.url} serves m" in check(teacher(server.url), code=0)
    assert server.requests == []
    server.models, server.script = ["Qwen3-8B"], lambda _: fault(404)
    assert "not serve 'Qwen3-8b'. Did you mean 'Qwen3-8B'" in check(teacher(server.url, "Qwen3-8b"))
    server.script = lambda _: fault(401)
    assert "Set REFINE_API_KEY" in check(teacher(server.url))
    server.script = lambda _: fault(503)
    assert "gave no answer" in check(teacher(server.url), code=175)
    assert "2 problems" not in check(SFT + "judge: {model: ./x, url: 'localhost:1'}")
    assert "gave no answer" in check(teacher(f"http://127.0.0.1:{reserve_port()}/v1"), code=175)


def test_a_server_that_lists_no_model_is_asked_for_a_token(server):
    server.models = []
    check(teacher(server.url), code=0)
    assert [request["max_tokens"] for request in server.requests] == [1]


def test_a_service_is_left_to_the_pod_and_a_run_elsewhere_refuses_it(monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert "will be checked from the pod" in check(teacher("http://refine-teachr:8000/v1"), code=0)
    assert "there is no host 'refine-teachr'" in call("run", "job.yaml", code=2).stderr


def test_a_pod_does_not_fail_over_a_server_that_is_still_loading(monkeypatch):
    monkeypatch.setenv("REFINE_SERVER_WAIT_SECONDS", "1")
    assert "not up yet" in check(teacher(f"http://127.0.0.1:{reserve_port()}/v1"), code=0)
