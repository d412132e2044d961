"""A run's trainer alone, for benchmarks and studies that take its steps themselves and write no folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import CodeBlocks
from pcngd.machine import set_up_machine
from pcngd.runner.assembly import assemble


def trainer_for(params: Mapping[str, Any]) -> Any:
    settings = CodeBlocks.checked(params)
    return assemble(settings, CodeBlocks.new_net, set_up_machine(settings.machine), Path(settings.run.FolderName))[0]
