"""Writes docs/options.md from the options' declarations: python -m docs.options"""

from pathlib import Path

from pcngd.config.options import spelling
from pcngd.config.parser import described
from pcngd.runner.help import TOPICS, options_by_topic

PAGE = Path(__file__).with_suffix(".md")
HEAD = """<!-- Made by `python -m docs.options`; edit the declarations, not this page. -->
# Options

Give these options to `MainBlock.py`, or after the replicas of [a sweep](sweeps.md). To change their defaults, edit
`DEFAULTS` at the top of `MainBlock.py`. An option that does not apply to the run, such as `--refresh` under SGD, is
ignored with a notice. [The report](report.md) and [`predict`](own-data.md#predicting) have options of their own.
"""


def page() -> str:
    lines = [HEAD]
    for topic, options in options_by_topic().items():
        lines += [f"## {TOPICS[topic]}\n", "| option | meaning |", "| --- | --- |"]
        lines += [f"| `{spelling(name)}` | {described(option)} |" for name, option in options.items()]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
