"""`python -m pcngd status`: where the sweeps into a folder stand."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pcngd.config.parser import Parser
from pcngd.errors import BadInput, say
from pcngd.store import files
from pcngd.store.plan import STATES, Plan


def command(arguments: Sequence[str]) -> None:
    parser = Parser(prog="python -m pcngd status", description="Counts a folder's runs, and names those not done.")
    parser.add_argument("FolderName", type=Path)
    parser.add_argument("--json", action="store_true", help="print the counts as one JSON object")
    given = parser.parse_args(arguments)
    plan = Plan(given.FolderName.expanduser())
    states = plan.states()
    if not states:
        raise BadInput(f"{plan.root} holds no run and no plan; give the FolderName of a sweep.")
    found = Counter(states.values())
    counts = {"planned": len(states), **{state: found[state] for state in STATES}}
    if given.json:
        say(json.dumps(counts | {"other_trials": len(plan.losing_trials())}))
        return
    say(", ".join(f"{count} {state.replace('_', ' ')}" for state, count in counts.items()))
    for name, search in plan.searches.items():
        winner = "no winner yet" if search.get("winner") is None else f"LR={search['winner']:g}"
        say(f"  search       {name}: {winner}, of {' '.join(sorted(search['trials'], key=float))}")
    for name, state in states.items():
        if state != files.FINISHED:
            say(f"  {state.replace('_', ' '):12} {name}")
