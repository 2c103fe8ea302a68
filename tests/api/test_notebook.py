"""In real Jupyter kernels."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

import refine_core as refine
from tests.helpers import ROOT

pytestmark = pytest.mark.real

NOTEBOOK = ROOT / "docs/notebook.ipynb"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """With no kernel of the user's in sight, `python3` is that of this Python."""
    monkeypatch.chdir(tmp_path)
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")


def execute(settings=""):
    """Return what the cells have shown."""
    notebook = nbformat.read(NOTEBOOK, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    cells[0].source += f"\n{settings}"
    NotebookClient(notebook, timeout=1800).execute()
    outputs = [output for cell in cells for output in cell.outputs]
    return "".join(x.get("text") or "".join(x["data"].values()) for x in outputs)


def test_the_notebook_goes_from_rows_to_a_verdict():
    shown = execute("MODEL, TRAIN_ROWS, EVAL_ROWS = 'tiny:causal', 32, 8")
    result = refine.load_run("runs/orders")
    assert (result.metrics["accuracy"].n, result.metrics["grounded"].value) == (8, 0)
    assert result.verdict.startswith("2 of 2 gates failed.") and result.verdict in shown
    assert "The scorer is same_order." in result.verdict
    for text in ("[1/2] sft", "Warning: The gate accuracy>=0.7 failed", "<table>", "ForCausalLM"):
        assert text in shown


@pytest.mark.exhaustive
def test_the_notebook_as_written_improves_its_model():
    print(execute())
    result = refine.load_run("runs/orders")
    assert result.metrics["accuracy"].low > result.baselines["base"]["accuracy"].high


@contextmanager
def kernel():
    manager, client = start_new_kernel(startup_timeout=600)

    def run(source, interrupt_at=None):
        shown = []

        def take(message):
            nonlocal interrupt_at
            content = message["content"]
            shown.append(
                content.get("text") or "{ename}: {evalue}".format(**content)
                if {"text", "ename"} & content.keys()
                else ""
            )
            if interrupt_at and interrupt_at in "".join(shown):
                interrupt_at = manager.interrupt_kernel()

        client.execute_interactive(source, output_hook=take, timeout=1800, stop_on_error=False)
        return "".join(shown)

    try:
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


CELL = """
import asyncio, os, time
import refine_core as refine

LETTERS = set("aeiou")

def vowels(completions, trainer_state, **_):
    if trainer_state and trainer_state.global_step == 2 and os.path.exists("slow"):
        print("a rank says: zwei Schritte, schön", flush=True)
        time.sleep(3)
    texts = [own[0]["content"] for own in completions]
    return [sum(x in LETTERS for x in text) + 1 / (1 + len(text)) for text in texts]

async def scorer(completions, **_):
    return await asyncio.sleep(0, [len(own[0]["content"]) % 2 for own in completions])

job = {
    "name": "vowels", "method": "grpo", "model": "tiny:causal", "scorer": scorer,
    "data": [{"prompt": f"Say {n}."} for n in range(40)],
    "grpo": {"rewards": [vowels], "batch_size": 8, "num_generations": 4, "max_steps": 6,
             "max_completion_length": 8, "eval_size": 0},
    "audit": {"max_tokens": 8, "hacking": False},
}
"""


@pytest.mark.exhaustive
def test_an_interrupt_saves_and_a_new_kernel_resumes_to_the_same_model():
    def stages():
        return json.loads(Path("runs/vowels/run.json").read_text())["stages"]

    (slow := Path("slow")).touch()
    with kernel() as run:
        shown = run(f"{CELL}refine.train(job)", interrupt_at="zwei Schritte, schön")
        assert "KeyboardInterrupt: Stopped. Run the same job again" in shown, shown
    assert stages()["grpo"]["state"] == "stopped"
    assert [*Path("runs/vowels/grpo/checkpoints").glob("step-*/manifest.json")]
    slow.unlink()
    with kernel() as run:
        assert run("other = 1") == run(f"# Moved down\n{CELL}") == ""
        assert "esum" in run("refine.train(job)")
        assert "audit: already done" in run(f"{CELL}refine.train(job)")
        assert [stage["starts"] for stage in stages().values()] == [2, 1]
        run("refine.train(job | {'name': 'unbroken'})")
        refused = run("LETTERS.add('y'); refine.train(job)")
        assert "InputError: The stage grpo" in refused and "grpo.rewards has changed" in refused
        run("def broken(completions, **row):\n    return row['level']")
        failed = run(
            "refine.train(job | {'name': 'broken', 'grpo': job['grpo'] | {'rewards': broken}})"
        )
        assert "KeyError: 'level' (in broken, line 2: return row['level'])" in failed
    weights = [Path(f"runs/{name}/grpo/model/model.safetensors") for name in ("vowels", "unbroken")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
