"""`pcngd-sweep`: PythonRunManager.sh for an installed package, with this interpreter."""

import os
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).absolute().parent
    environment = {"PYTHON": sys.executable, **os.environ, "PCNGD_HOME": str(package.parent)}
    os.execvpe("bash", ["bash", str(package / "shell/PythonRunManager.sh"), *sys.argv[1:]], environment)
