from refine_core.audit.run import Examination
from refine_core.audit.settings import Audit


def report_of(responses, **settings):
    return Examination.of(responses, Audit(**settings)).report("test")


def values(metrics, *names):
    return [metrics[name].value for name in names]
