"""Takes the place of MainBlock.py in a sweep. It notes its arguments, and its LR says what else it does."""

import json
import os
import signal
import sys
import time
from pathlib import Path

DEFAULTS = {}

if __name__ == "__main__":
    rate = sys.argv[6]
    with open("calls", "a") as calls:
        print(json.dumps([*sys.argv[1:], os.environ.get("CUDA_VISIBLE_DEVICES")]), file=calls)
    print("hello from LR", rate)
    Path(rate).touch()
    while rate in ("0.01", "0.02") and not (Path("0.01").exists() and Path("0.02").exists()):
        time.sleep(0.02)
    if rate == "9":
        os.kill(os.getpid(), signal.SIGKILL)
    sys.exit(rate == "666")
