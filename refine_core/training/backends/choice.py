"""The backend that a job asks for."""

from refine_core.config.job import Job
from refine_core.config.training import Training
from refine_core.distributed import RankGroup
from refine_core.models.loading import ModelSpec
from refine_core.training.backends.base import Backend
from refine_core.training.backends.deepspeed import DeepSpeed
from refine_core.training.backends.fsdp import Fsdp
from refine_core.training.backends.replicated import Replicated


def backend_for(job: Job, spec: ModelSpec, settings: Training, rank_group: RankGroup) -> Backend:
    if job.deepspeed:
        return DeepSpeed(spec, settings, rank_group, job.deepspeed)
    return (Fsdp if job.fsdp else Replicated)(spec, settings, rank_group)
