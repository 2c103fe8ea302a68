"""It imports the command late, so that it can first name all missing packages."""

import sys

from eval.gpu_check.packages import missing_packages

if missing := missing_packages():
    print(
        f"Error: {sys.executable} lacks {', '.join(missing)}. Install Refine there. Without a "
        "network:\n"
        "  pip install --no-index --find-links FOLDER_OF_WHEELS --no-build-isolation -e .",
        file=sys.stderr,
    )
    sys.exit(2)

from eval.gpu_check.command import run

run()
