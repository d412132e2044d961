"""Tables that release 4a7cbcd read. Run there, in an empty folder, this file records a short run on each."""

import shutil
import subprocess
import sys
from pathlib import Path

import MainBlock

COLUMNS = {
    "amount": lambda n: "NA" if n % 17 == 0 else f"{n * 7919 % 4000 / 7:.15g}",
    "share": lambda n: f"{n % 4 * 10}%",
    "few at first": lambda n: f"${n % (5 if n < 4200 else 50)}",
    "late": lambda n: "" if n < 4200 else f"{n % 9}.25",
    "code": lambda n: ["007", "7", "7.0", "Été", "a.", "None", "b", "c"][n % 8],
    "day": lambda n: f"2024/03/{n % 28 + 1:02} 09:30+01:00",
    "member": lambda n: ["True", "FALSE", "?"][n % 3],
    "y": lambda n: ["+1", "-1", "-1.0"][n % 7 % 3],
}
ROWS = [[cell(n) for cell in COLUMNS.values()] for n in range(4500)]
# Each file's text, its encoding, and its options.
CASES = {
    "long": ("\n".join(map(",".join, [COLUMNS, *ROWS])), "utf-8", ""),
    "european": ("Title\r\n\r\n" + "\r\n".join(map(";".join, [COLUMNS, *ROWS[:60]])).replace(".", ","), "cp1252", ""),
    "bare": ("\n".join(map("\t".join, ROWS[:60])), "utf-16", "--header-line 0 --text-columns 6 --imbalance 3"),
    "libsvm": ("\n".join(f"{n % 3} {n % 4 + 1}:{n / 7}" for n in range(60)), "utf-8", ""),
}


def train(name, steps):
    text, encoding, options = CASES[name]
    Path(name).write_bytes(text.encode(encoding))
    words = f"1 tables/{name} Table Linear {name} 0.1 12 0 0 {options} --steps {steps} --seed 3 --wandb off"
    assert MainBlock.main([*words.split(), "--measurements", "0"]) == 0
    return next(Path("tables", name).rglob("Sample1"))


if __name__ == "__main__":
    for name in CASES:
        folder = train(name, 2)
        shutil.rmtree(folder / "tensorboard")
        config = folder / "config.json"
        config.write_text(config.read_text().replace(str(Path.cwd()), "/moved"))
        predicted = subprocess.check_output([sys.executable, "-m", "pcngd", "predict", folder, name])
        Path("tables", name, "predicted.csv").write_bytes(predicted)
    shutil.make_archive(str(Path(sys.argv[1], "tables")), "xztar", "tables", owner="root", group="root")
