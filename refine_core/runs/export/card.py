"""README.md: a model card that says what the audit found, and no more."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import yaml

from refine_core.audit.report import tables
from refine_core.audit.report.tables import Table
from refine_core.audit.report.verdict import on_hacking, verdict_of
from refine_core.config.training import Lora
from refine_core.models.names import CALIBRATION_FILE
from refine_core.runs.export.contents import BASE, Adapted, Contents
from refine_core.runs.export.markdown import Markdown, bullets, table
from refine_core.runs.export.trained import AUDIT, Tested, Trained

FILE = "README.md"
_HUB_DATA = re.compile(r"hf://(?:datasets/)?(\w[\w.-]*/\w[\w.-]*)(?::.*)?")
_PIPELINES = {"causal": "text-generation", "classifier": "text-classification"}
_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "classifier": "AutoModelForSequenceClassification",
}
_CHAT = """turns = [{"role": "user", "content": "What is 17 + 25?"}]
inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=64)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))"""
_USES = {
    "causal": _CHAT,
    "seq2seq": """text = "What is 17 + 25?"
if tokenizer.chat_template:
    turns = [{"role": "user", "content": text}]
    text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
output = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=64)
print(tokenizer.decode(output[0], skip_special_tokens=True))""",
    "classifier": """turns = [
    {"role": "user", "content": "What is 17 + 25?"},
    {"role": "assistant", "content": "42"},
]
print(model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item())""",
}


class Card:
    def __init__(self, trained: Trained, contents: Contents) -> None:
        self._trained, self._contents, self._job = trained, contents, trained.run.job
        markdown = Markdown(self._job)
        self._text, self._code = markdown.text, markdown.code
        self._first = next(iter(trained.lineage.values()))

    def render(self) -> str:
        front = yaml.safe_dump(self._front_matter(), sort_keys=False)
        title = f"# {self._text(self._job['name']).replace('#', chr(92) + '#')}"
        parts = [*self._alerts(), *self._about(), *self._gates(), *self._results()]
        parts += [*self._training(), *self._loading()]
        return "\n\n".join([f"---\n{front}---", title, *parts]) + "\n"

    def _front_matter(self) -> dict[str, Any]:
        """Only names that the Hub knows, since it refuses a card with any other."""
        adapter, task, first = self._contents.adapter, self._contents.task, self._first
        base = adapter.base if adapter else None
        name = base.is_on_hub and base.name if base else first.is_on_hub and first.model
        sources = (path for stage in self._trained.lineage for path in self._sources(stage))
        tags = ["refine", *["lora"] * bool(adapter), *["reward-model"] * (task == "classifier")]
        found = {
            "library_name": "peft" if adapter else "transformers",
            "pipeline_tag": _PIPELINES.get(task),
            "base_model": name,
            "base_model_relation": name and ("adapter" if adapter else "finetune"),
            "datasets": sorted({match[1] for match in map(_HUB_DATA.fullmatch, sources) if match}),
            "tags": tags + ["failed-gate"] * bool(self._failed()),
        }
        return {key: value for key, value in found.items() if value}

    def _failed(self) -> list[str]:
        gates = (gate for each in self._trained.tests for gate in each.report.gates)
        return [f"{self._code(x.gate)}: {self._text(x.reason)}." for x in gates if not x.passed]

    def _undecided(self) -> list[str]:
        """The gates that no finished audit has decided."""
        found = []
        for name in self._trained.own_audits:
            report = self._trained.audits[name]
            decided = {outcome.gate for outcome in report.gates} if report else set()
            found += [x for x in self._trained.entry(name)["audit"]["gates"] if x not in decided]
        return [*dict.fromkeys(found)]

    def _alerts(self) -> Iterator[str]:
        trained = self._trained
        if failed := self._failed():
            count = "A GATE" if len(failed) == 1 else f"{len(failed)} GATES"
            yield _alert("CAUTION", f"**THIS MODEL FAILED {count} OF ITS AUDIT.**", bullets(failed))
        hacked = (x for report in trained.audits.values() if report for x in report.hacking)
        if flags := [
            self._text(on_hacking(x)) for x in hacked if x.flags and x.stage in trained.lineage
        ]:
            yield _alert(
                "CAUTION", "**Reward hacking is flagged in its training.**", bullets(flags)
            )
        unfinished = [name for name in trained.own_audits if not trained.audits[name]]
        if unfinished:
            lack = "some results may be missing" if trained.tests else "nothing here is tested"
            yield _alert("WARNING", f"**The audit has not finished,** so {lack}.")
        elif not trained.tests:
            yield _alert("WARNING", "**The audit did not test this model,** so it has no results.")
        if others := [*self._failed_by_others()]:
            yield _alert("WARNING", "**Another model of this run failed a gate.**", bullets(others))

    def _failed_by_others(self) -> Iterator[str]:
        """Without the figures, which are not this model's."""
        own = {each.stage for each in self._trained.tests if not each.is_baseline}
        for name, report in self._trained.audits.items():
            for gate in report.gates if report and name not in own else ():
                if not gate.passed:
                    yield f"{self._code(gate.gate)}, in the stage {self._code(name)}."

    def _about(self) -> Iterator[str]:
        contents, first = self._contents, self._first
        what = "reward model" if contents.task == "classifier" else "model"
        base = self._model(str(first.model), first.is_on_hub)
        said = f"This is the {what} of the stage {self._code(self._trained.stage)}, which Refine "
        said += f"{self._text(self._trained.run.packages['refine-core'])} trained from {base}. "
        yield (
            said
            + f"It is {'a LoRA adapter' if contents.adapter else 'stored'} in {contents.dtype}."
        )
        if contents.adapter:
            yield " ".join(self._about_adapter(contents.adapter))
        if contents.dtype == "bf16" and self._trained.tests:
            yield "The audit loaded the fp32 weights that these were rounded from."
        if contents.certificate == "kept":
            yield f"`{CALIBRATION_FILE}` holds the calibration that the audit made for these files."
        elif contents.certificate:
            yield (
                f"`{CALIBRATION_FILE}` is left out, since it holds only for the audited files. "
                "These make no promise about abstaining."
            )

    def _about_adapter(self, adapter: Adapted) -> Iterator[str]:
        base = adapter.base
        if base.is_included:
            yield f"The adapter's base is in the folder `{BASE}`."
        elif base.stage:
            stage = self._code(base.stage)
            yield f"**The adapter's base is the model of the stage {stage}, not the original one.**"
            if base.is_on_hub:
                yield f"That is {self._model(base.name, True)}."
            else:
                yield f"`refine export RUN --stage {base.stage} --output DIR` writes it."
        else:
            yield f"The adapter's base is {self._model(base.name, base.is_on_hub)}."
        joins = f", and joins {adapter.parts} adapters" if adapter.parts > 1 else ""
        yield f"It has rank {adapter.rank}{joins}."
        yield f"In fp32, its logits were within {adapter.gap:.1e} of the merged model's."
        if adapter.unties:
            yield "It changes one of two tied layers, so untie them before you merge it."

    def _model(self, name: str, is_on_hub: bool) -> str:
        if is_on_hub:
            return f"[{self._code(name)}](https://huggingface.co/{name})"
        short = self._code(PurePath(name).name)
        return (
            f"{short}, which has random weights"
            if name.startswith("tiny:")
            else f"a model named {short}"
        )

    def _gates(self) -> Iterator[str]:
        yield "## Gates"
        rows = [
            [self._code(x.gate), "passed" if x.passed else "**FAILED**", self._text(x.reason)]
            for each in self._trained.tests
            for x in each.report.gates
        ]
        rows += [
            [self._code(x), "**not decided**", "No audit has decided it."]
            for x in self._undecided()
        ]
        if rows:
            yield table(["Gate", "Outcome", "Why"], rows)
            yield "A gate passes only if the metric's whole interval does."
        else:
            yield "No gate was applied to this model."

    def _results(self) -> Iterator[str]:
        for tested in self._trained.tests:
            own = "" if tested.stage == AUDIT else f" of {self._code(tested.stage)}"
            yield f"## Results{own}"
            yield from self._audit(tested)

    def _audit(self, tested: Tested) -> Iterator[str]:
        report, entry = tested.report, self._trained.entry(tested.stage)
        on = self._listed(
            _paths(entry, "eval") or _paths(self._job, "eval") * (tested.stage == AUDIT)
        )
        said = f"The audit has {report.responses} responses to {report.problems} problems, from "
        said += f"{on or 'rows that were held out of the training data'}. Ranges are 95% intervals."
        if tested.is_baseline:
            said += " This model was one of its baselines."
        elif report.baselines:
            said += " The column `final` is this model, and the others are baselines."
        yield said
        verdict = verdict_of(report)
        yield bullets([*map(self._text, [verdict.headline, *verdict.points])])
        found = [tables.overview(report), tables.gains(report)]
        found += [tables.hacking(each, brief=True) for each in report.hacking]
        yield from (self._table(each) for each in found if each and each.rows)
        how = [
            f"{key}={value}"
            for key, value in report.sampling.items()
            if type(value) in (int, float)
        ]
        how += [f"judge={report.judge}"] * bool(report.judge)
        if how:
            yield f"Settings: {self._text(', '.join(how))}."
        if report.warnings:
            yield "### Warnings"
            yield bullets([*map(self._text, report.warnings)])

    def _table(self, found: Table) -> str:
        rows = [[self._code(name), *cells] for name, *cells in found.rows]
        return table([*map(self._text, found.header)], rows)

    def _training(self) -> Iterator[str]:
        yield "## Training"
        trained, rows = self._trained, []
        for name, origin in trained.lineage.items():
            entry, summary = trained.entry(name), trained.run.stages[name].summary
            counts = ", ".join(f"{key}: {x}" for key, x in summary.items() if type(x) is int and x)
            rows.append(
                [
                    *map(self._code, (name, entry.get("kind") or entry["method"])),
                    self._listed(self._sources(name)),
                    self._weights(origin.lora),
                    self._text(counts.replace("_", " ")),
                ]
            )
        yield table(["Stage", "Method", "Data", "Trained", "Counts"], rows)
        if not trained.is_lineage_known:
            yield "The run does not record whether each of these started from the one before."
        teachers = (trained.entry(name).get("teacher") for name in trained.lineage)
        if names := [each["model"] for each in teachers if isinstance(each, dict)]:
            yield f"The job's teacher is {self._listed(names)}."

    def _weights(self, lora: Lora | None) -> str:
        if lora is None:
            return "All weights"
        own = (
            f"The adapter {self._listed([lora.adapter])}"
            if lora.adapter
            else f"LoRA of rank {lora.r}"
        )
        return own + ", on a 4-bit copy of its base" * lora.load_in_4bit

    def _sources(self, stage: str) -> list[str]:
        return _paths(self._trained.entry(stage), "train")

    def _listed(self, names: list[str]) -> str:
        """Files by their last part. A name with one slash may be the Hub's."""
        short = (
            x if _HUB_DATA.fullmatch(x) or x.count("/") == 1 else PurePath(x).name for x in names
        )
        return ", ".join(map(self._code, dict.fromkeys(short)))

    def _loading(self) -> Iterator[str]:
        contents, adapter = self._contents, self._contents.adapter
        kind, how = _CLASSES[contents.task], ", trust_remote_code=True" * contents.runs_own_code
        lines = ['folder = "PATH/TO/THIS/FOLDER"  # Or its name on the Hub.']
        lines += [f"tokenizer = AutoTokenizer.from_pretrained(folder{how})"]
        if adapter is None:
            lines = [f"from transformers import {kind}, AutoTokenizer", "", *lines]
            lines += [f"model = {kind}.from_pretrained(folder{how})"]
        else:
            lines = self._adapter_lines(adapter, kind, how, lines)
        yield "## Loading it"
        yield "\n".join(["```python", *lines, "", _USES[contents.task], "```"])

    def _adapter_lines(self, adapter: Adapted, kind: str, how: str, lines: list[str]) -> list[str]:
        is_classifier, base = self._contents.task == "classifier", adapter.base
        where = f'"{base.name}"' if base.is_on_hub else '"PATH/TO/THE/BASE"'
        where = f'f"{{folder}}/{BASE}"' if base.is_included else where
        how += ", num_labels=1, pad_token_id=tokenizer.pad_token_id" * is_classifier
        names = f"{kind}, AutoTokenizer" + ", GenerationConfig" * (not is_classifier)
        lines = ["from peft import PeftModel", f"from transformers import {names}", "", *lines]
        lines += [f'base = {kind}.from_pretrained({where}, dtype="float32"{how})']
        if adapter.tokens:
            lines += [f"base.resize_token_embeddings({adapter.tokens})"]
        if not is_classifier:
            lines += ["base.generation_config = GenerationConfig.from_pretrained(folder)"]
        return [*lines, "model = PeftModel.from_pretrained(base, folder)"]


def _alert(kind: str, *paragraphs: str) -> str:
    lines = [f"[!{kind}]", *"\n\n".join(paragraphs).splitlines()]
    return "\n".join(f"> {line}".rstrip() for line in lines)


def _paths(entry: dict[str, Any], split: str) -> list[str]:
    """Of a job's or an entry's sources, in whichever form they are written."""
    data = entry.get("data") or {}
    if not (isinstance(data, dict) and "path" not in data):
        data = {"train": data}
    sources = data.get(split) or []
    every = sources if isinstance(sources, list) else [sources]
    return [source if isinstance(source, str) else source["path"] for source in every]
