"""Finding a run's model, with what its audit certified."""

from pathlib import Path

from refine_core.audit.abstaining.certificate import REDO, Certificate
from refine_core.audit.report.schema import Report
from refine_core.errors import InputError
from refine_core.methods.registry import load_method, model_stage
from refine_core.models.names import CALIBRATION_FILE
from refine_core.runs import record
from refine_core.runs.record import RunRecord
from refine_core.storage.mirror import local_path
from refine_core.storage.workspace import Workspace


def certified_model(location: str) -> tuple[str, Certificate]:
    """The local folder of a run's final model, or of a model, and its certificate.

    Without a certified threshold, the error says what would give one.
    """
    workspace = Workspace.at(location)
    if workspace.store.read(record.FILE) is not None:
        model, lack = _model_of(workspace, location)
    elif workspace.store.read("config.json") is not None:
        model, lack = local_path(location), f"it has no {CALIBRATION_FILE}. Give a run's output"
    else:
        raise InputError(f"{location} is neither a run nor a model's folder. Give a run's output.")
    certificate = Certificate.read(model)
    if certificate is None or certificate.threshold is None:
        cause = str(certificate.advice).rstrip(".") if certificate else lack
        raise InputError(f"{location} has no certified threshold to abstain below, as {cause}.")
    return str(model), certificate


def _model_of(workspace: Workspace, location: str) -> tuple[Path, str]:
    """With the reason why it has no certificate, in case that it has none."""
    run = RunRecord.read(workspace)
    if unfinished := [name for name, stage in run.stages.items() if stage.state != "done"]:
        raise InputError(
            f"{location} has not finished its stage {unfinished[0]}. Run its job again."
        )
    job, report = run.stored_job(), Report.read(workspace.pull("audit/report.json").parent)
    if not load_method(job.method).is_policy:
        raise InputError(f"The model of {location} scores answers, and writes none to serve.")
    if "calibrated_confidence" not in getattr(job, "shared_metrics", ()):
        raise InputError(
            f"The audit of `method: {job.method}` does not certify a single reply, so its model "
            "cannot abstain. Train on from it with `method: sft`, or serve it without --abstain."
        )
    if not (calibrated := report.metrics.get("calibrated_confidence")):
        lack = f"its audit is older than calibration. To calibrate it, {REDO}"
    elif calibrated.reason:
        lack = f"{calibrated.reason}. Mend that, and {REDO}"
    elif "max_turns" in report.sampling:
        lack = f"its audit used tools, and the gateway runs none. Set `audit.tools: []`, and {REDO}"
    else:
        lack = f"its model has no {CALIBRATION_FILE}. Audit rows that offer no tools: {REDO}"
    return workspace.pull(f"{model_stage(job)}/model"), lack
