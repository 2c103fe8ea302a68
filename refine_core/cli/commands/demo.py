"""`refine demo`."""

import logging
import shlex
from pathlib import Path

from refine_core.cli.commands.run import run
from refine_core.cli.options import Output, Overrides, Redo

logger = logging.getLogger(__name__)

JOB = Path(__file__).with_name("demo.yaml")
_QUESTION = "Ann has 7 bags of 6 beads. How many beads in all?"


def demo(output: Output = "runs/demo", overrides: Overrides = None, redo: Redo = None) -> None:
    """Train and audit a small model on built-in problems, with no server or account."""
    run(str(JOB), output, overrides, redo=redo)
    logger.info(f"Try: {shlex.join(['refine', 'ask', str(output), _QUESTION])}")
