"""The backend that a job asks for."""

from refine_core.config.job import Job
from refine_core.config.training import Training
from refine_core.distributed import RankGroup
from refine_core.models.loading import ModelSpec
from refine_core.training.backends.base import Backend
from refine_core.training.backends.replicated import Replicated


def backend_for(job: Job, spec: ModelSpec, settings: Training, rank_group: RankGroup) -> Backend:
    return Replicated(spec, settings, rank_group)
