"""What `MainBlock.py --help` prints: the common options, and the others by topic."""

import textwrap
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from pcngd import algorithms
from pcngd.config.options import Option, spelling
from pcngd.config.parser import described
from pcngd.errors import choose
from pcngd.runner.settings import GROUPS, POSITIONAL, SHARED

WIDTH = 100
INDENT = 24
COMMON = ("algorithm", "epochs", "steps", "imbalance", "classes", "seed", "loss", "optimizer", "device", "define")
# By the word that follows --help. The first six are those of the groups that all runs share, in their order.
TOPICS = {
    "run": "The run",
    "data": "The data",
    "network": "The network",
    "step": "The step",
    "measuring": "Measuring",
    "machine": "The machine",
    "classes": "Per-class rules",
    "clients": "Data split over clients",
    "domains": "Data split over domains",
}
INTRODUCTION = f"""usage: MainBlock.py {" ".join(POSITIONAL)} [options]

Trains one network with one rule, for example:

  python3 MainBlock.py 1 Results Digits CNN Data 0.1 64 0 0 --algorithm PCNSGD+O --imbalance 10
"""
COMMANDS = {
    "--help TOPIC": "explain the options of one topic, or with `all` those of every topic",
    "--list": "name all data sets, networks, algorithms, losses, optimisers and schedules",
    "--no-defaults": "ignore DEFAULTS in MainBlock.py",
}


@cache
def options_by_topic() -> dict[str, dict[str, Option]]:
    """Each option that comes with pcngd once, but for the positional ones."""
    found = {topic: group.declared() for topic, group in zip(TOPICS, GROUPS, strict=False)}
    found |= {topic: {} for topic in TOPICS if topic not in found}
    for algorithm in algorithms.built_in():
        if hasattr(algorithm, "kind"):
            found[algorithm.kind] |= algorithm.family.declared() | algorithm.declared()
    return {
        topic: {name: option for name, option in options.items() if name not in POSITIONAL}
        for topic, options in found.items()
    }


def help_text(topic: str | None, defaults: Mapping[str, Any]) -> str:
    if topic is None:
        return _overview(defaults)
    topic = choose(topic.lstrip("-"), [*TOPICS, "all"], "topic of --help")
    topics = list(TOPICS) if topic == "all" else [topic]
    return "\n\n".join(_section(TOPICS[topic], options_by_topic()[topic], defaults) for topic in topics)


def _overview(defaults: Mapping[str, Any]) -> str:
    lines = [INTRODUCTION, "Arguments:"]
    lines += [_entry(name, SHARED[name].help) for name in POSITIONAL]
    lines += ["", _section("Common options", {name: SHARED[name] for name in COMMON}, defaults)]
    lines += [_entry(flag, meaning) for flag, meaning in COMMANDS.items()]
    lines += ["", "More options, by topic:"]
    for topic, options in options_by_topic().items():
        flags = [spelling(name) for name in options if name not in COMMON]
        lines.append(_entry(f"--help {topic}", " ".join(flags)))
    return "\n".join(lines)


def _section(title: str, options: Mapping[str, Option], defaults: Mapping[str, Any]) -> str:
    lines = [f"{title}:"]
    for name, option in options.items():
        shown = replace(option, default=defaults.get(name, option.default))
        lines.append(_entry(_usage(name, shown), described(shown)))
    return "\n".join(lines)


def _usage(name: str, option: Option) -> str:
    flag = spelling(name)
    if option.alone is True:
        return f"--[no-]{flag[2:]}" if option.default else flag
    return f"{flag} [X]" if option.alone else f"{flag} X"


def _entry(term: str, meaning: str) -> str:
    first_indent = f"  {term}  ".ljust(INDENT)
    return textwrap.fill(
        meaning, WIDTH, initial_indent=first_indent, subsequent_indent=" " * INDENT, break_on_hyphens=False
    )
