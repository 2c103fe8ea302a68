"""`refine audit`."""

import gc
from pathlib import Path
from typing import Annotated, Any

from refine_core.audit.abstaining.rows import unseen, wanted
from refine_core.audit.gates import check_gates
from refine_core.audit.metrics import catalog
from refine_core.audit.report.folder import open_output, write_audit
from refine_core.audit.report.responses_file import earlier_scorer, score_names
from refine_core.audit.run import ModelAudit
from refine_core.audit.settings import Audit, Suite
from refine_core.cli import reporting, sources
from refine_core.cli.reporting import given, option, setting
from refine_core.config.job import Endpoint, check_scorer
from refine_core.data.columns.code_tests import CODE_SCORER
from refine_core.data.layouts.environments import read_environment_row
from refine_core.data.layouts.problems import read_asked, read_problem
from refine_core.data.remarks import keeping_remarks
from refine_core.data.sources import (
    Records,
    load_all,
    load_eval,
    load_responses,
    load_training,
    sample,
)
from refine_core.errors import InputError
from refine_core.generation.api_keys import check_shared_key
from refine_core.generation.connect import connect
from refine_core.grading.grader import check_rules
from refine_core.grading.scorers import AUTO
from refine_core.methods.registry import method_with
from refine_core.models.names import model_identity
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.runs.jobs.yaml_files import read_yaml
from refine_core.sandbox.run import require_sandbox
from refine_core.storage.files import json_digest
from refine_core.storage.journal import Journal
from refine_core.user_code.functions import UserFunction, is_own, name_of


def audit(
    output: reporting.ReportOutput,
    responses: Annotated[str | None, option("A file of responses to audit.")] = None,
    model: Annotated[str | None, option("A model to audit, local or served.")] = None,
    data: Annotated[str | None, option("The problems to ask it.")] = None,
    endpoint: Annotated[str | None, option("Its OpenAI-compatible server.")] = None,
    suite: Annotated[Path | None, option("A file of data, settings and gates.")] = None,
    gates: reporting.Gates = None,
    scorer: sources.Scorer = None,
    metrics: Annotated[list[str] | None, setting(Audit, "metrics", "--metric")] = None,
    tools: Annotated[list[str] | None, setting(Audit, "tools", "--tool")] = None,
    environment: Annotated[str | None, setting(Audit, "environment")] = None,
    max_turns: Annotated[int | None, setting(Audit, "max_turns")] = None,
    columns: sources.Columns = None,
    ignored: sources.Ignored = None,
    encoding: sources.Encoding = None,
    decimal: sources.DecimalMark = None,
    sheet: sources.Sheet = None,
    skip_bad_rows: sources.SkipBadRows = False,
    group_by: Annotated[str | None, setting(Audit, "group_by")] = None,
    rules: Annotated[str | None, setting(Audit, "rules")] = None,
    max_error: Annotated[float | None, setting(Audit, "max_error")] = None,
    train_data: Annotated[
        list[str] | None, option("What the model was trained on, to look for the questions in.")
    ] = None,
    calibration_data: Annotated[
        str | None, option("Other problems of the same kind, to fit a calibrated confidence on.")
    ] = None,
    max_calibration: Annotated[int | None, setting(Audit, "max_calibration")] = None,
    samples: Annotated[int | None, setting(Audit, "samples")] = None,
    max_tokens: Annotated[int | None, setting(Audit, "max_tokens")] = None,
    temperature: Annotated[float | None, setting(Audit, "temperature")] = None,
    top_p: Annotated[float | None, setting(Audit, "top_p")] = None,
    batch_size: Annotated[int | None, setting(Audit, "batch_size")] = None,
    ask_confidence: Annotated[bool | None, setting(Audit, "ask_confidence")] = None,
    probes: Annotated[list[str] | None, setting(Audit, "probes", "--probe")] = None,
    max_probed: Annotated[int | None, setting(Audit, "max_probed")] = None,
    judge: reporting.JudgeModel = None,
    judge_endpoint: reporting.JudgeUrl = None,
    judge_keys: reporting.JudgeKeys = None,
    judge_cache: reporting.JudgeCache = None,
    max_eval: Annotated[int | None, option("Row limit, by a seeded sample.", min=1)] = None,
    seed: Annotated[int, option("Of the samples and responses.", min=0, max=2**32 - 1)] = 0,
    engine: reporting.LocalEngine = "auto",
    trust_remote_code: reporting.RemoteCode = False,
) -> None:
    """Measure a file of responses, a local model, or a model behind an endpoint."""
    gc.set_threshold(100_000)  # Rows hold no cycles, and searching them takes a tenth of the time.
    sampling = given(
        samples=samples,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        batch_size=batch_size,
        ask_confidence=ask_confidence,
        probes=probes,
        tools=tools,
        environment=environment,
        max_turns=max_turns,
        calibration_data=calibration_data,
        max_calibration=max_calibration,
    )
    reading = given(group_by=group_by, rules=rules, max_error=max_error, max_probed=max_probed)
    plan = Suite.parse(read_yaml(suite), str(suite)) if suite else None
    settings = _settings(plan, sampling | reading, gates or [], metrics or [])
    scorer = scorer or (plan.scorer if plan and "scorer" in plan.model_fields_set else None)
    _check_functions(scoring := check_scorer(scorer or AUTO), settings)
    options = (columns, ignored, encoding, decimal, sheet, skip_bad_rows)
    files = [sources.source_from(data, *options)] if data else plan.data if plan else []
    if calibration_data:
        fitted_on = [sources.source_from(calibration_data, *options)]
        settings = settings.model_copy(update={"calibration_data": fitted_on})
    if responses:
        _refuse(sampling | given(model=model, data=data, endpoint=endpoint, max_eval=max_eval))
        files = [sources.source_from(responses, *options)]
    elif not (model and files):
        raise InputError("Give --responses FILE, or else both --model and --data (or --suite).")
    elif any(options) and not data:
        raise InputError(
            "--column and the other options of a file are for --data or --responses. "
            "A suite has its own, beside each source's `path`."
        )
    how = {"trust_remote_code": trust_remote_code, "engine": engine}
    judging = reporting.judge_from(judge, judge_endpoint, judge_keys, judge_cache, **how)
    training = [sources.source_from(path) for path in train_data or []]
    read = (*files, *training, *(settings.calibration_data or ()))
    workspace = open_output(output, "audit", (source.path for source in read))
    asked: Any = read_environment_row if settings.environment else read_asked
    trained = [row for source in training for row in load_training(source, asked, seed, scoring)]
    layout = read_environment_row if settings.environment else read_problem
    limit, journal = max_eval or (plan.max_eval if plan else None), None
    with keeping_remarks(aloud=True) as remarks:
        rows = load_responses(files[0], scoring) if responses else Records([], 0)
        problems = Records([], 0) if responses else load_eval(files, layout, seed, limit, scoring)
        calibration = None
        if settings.calibration_data and not responses:
            count = wanted(settings, len(problems))
            given_rows = load_all(settings.calibration_data, count, layout, seed, scoring)
            calibration = sample(unseen(given_rows, problems, trained, scoring, True), count, seed)
    if responses:
        method = method_with(score_names(rows))
        audited = ModelAudit.of_file(rows, settings, seed, scorer or earlier_scorer(rows), method)
    else:
        values = {"model": model, "url": endpoint, "concurrency": settings.batch_size}
        target = Endpoint.parse(values, "refine audit")
        check_shared_key(
            {"--endpoint": target} | ({"--judge-endpoint": judging.settings} if judging else {}),
            "To keep it for --endpoint, add --judge-set api_key_env=NAME, with the variable that "
            "holds the judge's key, or null for none.",
        )
        # What the model says is kept until the report is written, so that a second try resumes.
        asked = json_digest([model_identity(target), endpoint])[:16]
        journal = Journal(workspace.store, f"partial-{asked}")
        with connect(target, journal, **how) as generator:
            audited = ModelAudit.of_model(
                *(generator, problems, settings, seed, scoring),
                is_served=bool(endpoint),
                calibration=calibration,
            )
    if trained:
        audited.mark_overlap(trained, problems)
    if judging:
        audited.ask_judge(judging)
    audited.found.skipped_rows += rows.skipped + problems.skipped
    audited.found.notes.extend(remarks)
    report = audited.report(model or Path(responses or "").name)
    written = write_audit(workspace.folder, report, audited)
    reporting.conclude(workspace, report, written, journal)


def _refuse(unused: dict[str, Any]) -> None:
    if unused:
        flag = next(iter(unused)).replace("_", "-")
        flag = flag.removesuffix("s") if flag in ("probes", "tools") else flag
        raise InputError(f"--{flag} is for asking a model. Leave it out with --responses.")


def _settings(
    plan: Suite | None, flags: dict[str, Any], gates: list[str], metrics: list[str]
) -> Audit:
    """Flags replace the suite's settings, and add to its gates and metrics."""
    own = plan.audit if plan else Audit()
    if own.baselines:
        raise InputError("A suite has no audit.baselines. Audit each model, and `refine compare`.")
    metrics = [*own.metrics, *metrics]
    known = catalog.AUDIT | dict.fromkeys(map(name_of, metrics), catalog.USERS)
    check_gates(gates := [*own.gates, *gates], known)
    return Audit.parse(
        own.model_dump() | flags | {"gates": gates, "metrics": metrics}, "refine audit"
    )


def _check_functions(scorer: str, settings: Audit) -> None:
    """Before a model is asked."""
    check_rules(scorer, settings.rules)
    settings.check_probes(scorer)
    if scorer == CODE_SCORER or settings.needs_sandbox:
        require_sandbox()
    if is_own(scorer):
        UserFunction(scorer, "scorer")
    for spec in settings.metrics:
        UserFunction(spec, "metric")
    _ = Toolbox(settings).schemas
