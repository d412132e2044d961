"""`python -m pcngd status` tells where the sweeps into a folder stand, and `drop` gives up their unfinished runs."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pcngd.config.parser import Parser
from pcngd.errors import BadInput, say
from pcngd.store import files
from pcngd.store.plan import STATES, Plan, state_of


def command(arguments: Sequence[str]) -> None:
    parser = Parser(prog="python -m pcngd status", description="Counts a folder's runs, and names those not done.")
    parser.add_argument("FolderName", type=Path)
    parser.add_argument("--json", action="store_true", help="print the counts as one JSON object")
    given = parser.parse_args(arguments)
    plan = _plan_in(given.FolderName)
    states = plan.states()
    found = Counter(states.values())
    counts = {"planned": len(states), **{state: found[state] for state in STATES}}
    if given.json:
        say(json.dumps(counts | {"other_trials": len(plan.trials()), "left_behind": len(plan.left_behind())}))
        return
    say(", ".join(f"{count} {state.replace('_', ' ')}" for state, count in counts.items()))
    for key, search in plan.searches.items():
        winners = "no winner yet"
        if search["winner"] is not None:
            winners = f"LR={search['winner']:g} (after logit adjustment, {search['shifted_winner']:g})"
        say(f"  search       {key}: {winners}, of {' '.join(sorted(search['trials'], key=float))}")
    for name, state in states.items():
        if state != files.FINISHED:
            say(f"  {state.replace('_', ' '):12} {name}")
    for folder, reason in plan.left_behind().items():
        say(f"  left behind  {folder.relative_to(plan.root)}: {reason}")


def drop(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="python -m pcngd drop",
        description="Takes the runs that have not finished out of a folder's plan, so that the status and the report "
        "no longer wait for them. It deletes no file, and a sweep that asks for such a run plans it again.",
    )
    parser.add_argument("FolderName", type=Path)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="drop only the runs that have all these words in their folder's name, such as SGD, LR0.3 or Sample4",
    )
    parser.add_argument("--dry-run", action="store_true", help="list the runs, and drop none")
    given = parser.parse_intermixed_args(arguments)
    plan = _plan_in(given.FolderName)
    wanted = set().union(*map(_words_in, given.words))
    names = [name for name, state in plan.states().items() if state != files.FINISHED and wanted <= _words_in(name)]
    if wanted and not names:
        raise BadInput(f"no unfinished run has all those words; `python -m pcngd status {plan.root}` lists the runs.")
    for name in names:
        say(f"  {name}")
    if given.dry_run:
        say(f"These {len(names)} runs would be dropped.")
        return
    with plan.editing() as latest:
        for name in names:
            if state_of(latest.root / name, {}) == files.FINISHED:  # only its larger budget is given up
                latest.runs[name]["budget"] = {}
            else:
                latest.leave_behind(name, "it was dropped from the plan")
    say(f"These {len(names)} runs are dropped. No file was deleted.")


def _plan_in(folder: Path) -> Plan:
    plan = Plan(folder.expanduser())
    if not plan.path.exists() and not plan.states():
        raise BadInput(f"{plan.root} holds no run and no plan; give the FolderName of a sweep.")
    return plan


def _words_in(name: str) -> set[str]:
    return set(name.lower().replace("/", " ").replace("_", " ").split())
