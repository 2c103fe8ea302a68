from refine_core.audit.run import ModelAudit
from refine_core.audit.settings import Audit


def report_of(responses, **settings):
    return ModelAudit.of(responses, Audit(**settings)).report("test")


def values(metrics, *names):
    return [metrics[name].value for name in names]
