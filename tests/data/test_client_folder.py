"""A folder with a file or a subfolder for each client, against the same examples pooled, and in real processes."""

import json
import shutil
from pathlib import Path

import naive
import numpy as np
import pandas as pd
import pytest
import runs
from PIL import Image

import MainBlock
from pcngd.cli import main
from pcngd.data.prepare import prepare

pytestmark = pytest.mark.usefixtures("own_cache")
# Each client's training examples by class. None holds every class, and only some have a test split.
HELD = {"ann": (14, 6, 0), "bob": (0, 9, 5), "cyd": (12, 0, 3)}
CLASSES = np.array(["cat", "dog", "eel"])


def arrays_of(client):
    rng, found = np.random.default_rng(list(client.encode())), {}
    for split, counts in {"train": HELD[client], **({} if client == "bob" else {"test": (3, 2, 2)})}.items():
        labels = rng.permutation(np.repeat(np.arange(3), counts))
        pixels = rng.integers(0, 99, (len(labels), 3, 6, 6)) + 50 * labels[:, None, None, None]
        found |= {f"x_{split}": pixels.astype(np.uint8), f"y_{split}": CLASSES[labels]}
    return found


def table_of(client, split="train"):
    arrays = arrays_of(client)
    x, y = arrays[f"x_{split}"][:, 0, 0].astype(float), arrays[f"y_{split}"]
    age = np.where((x[:, 1] % 4 == 0) | (client == "bob"), np.nan, 1e6 + x[:, 0] / 10)
    return pd.DataFrame({"age": age, "town": f"{client}ton", "name": [f"{client}-{n}" for n in range(len(y))], "y": y})


def save(root, kind):
    root.mkdir()
    for client in HELD:
        arrays = arrays_of(client)
        splits = [key[2:] for key in arrays if key[0] == "x"]
        if kind == "arrays":
            np.savez(root / f"{client}.npz", **arrays)
        elif kind == "tables" and client == "bob":
            table_of(client)[["town", "name", "age", "y"]].to_csv(root / "bob.csv.gz", sep=";", index=False)
        for split in splits if kind == "tables" and client != "bob" else ():
            (root / client).mkdir(exist_ok=True)
            table_of(client, split).to_csv(root / client / f"{split}.csv", index=False)
        for split in splits if kind == "images" else ():
            for number, (pixels, label) in enumerate(zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)):
                folder = root / client / (split if len(splits) > 1 else "") / label
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.transpose(1, 2, 0)).save(folder / f"{number:02}.png")
    return {"Dataset": "ClientFolder", "DataFolder": root, **({"image_size": 6} if kind == "images" else {})}


def inputs(examples):
    return examples.inputs[examples.rows]


@pytest.mark.parametrize("options", [{}, {"classes": "eel,cat", "imbalance": 3, "valid_from": "train"}])
@pytest.mark.parametrize("kind", ["arrays", "images"])
def test_the_examples_and_statistics_are_those_of_all_the_files_pooled(tmp_path, kind, options):
    parts = list(map(arrays_of, HELD))
    np.savez(
        tmp_path / "all.npz", **{key: np.concatenate([one[key] for one in parts if key in one]) for key in parts[0]}
    )
    pooled = prepare(runs.data_options({"Dataset": "Arrays", "DataFolder": tmp_path / "all.npz", **options}))
    spread = prepare(runs.data_options(save(tmp_path / "clients", kind) | options))
    assert (spread.names, spread.counts, spread.group_names) == (pooled.names, pooled.counts, list(HELD))
    for name, examples in pooled.splits.items():
        assert np.array_equal(inputs(spread.splits[name]), inputs(examples))
        assert np.array_equal(spread.splits[name].labels, examples.labels)
    for key in ("mean", "std"):
        assert spread.preprocessing[key] == pytest.approx(pooled.preprocessing[key], rel=1e-12)


def test_tables_get_one_encoding_from_sums_which_names_no_single_value_and_serves_to_predict(tmp_path):
    settings = save(tmp_path / "clients", "tables")
    folder = runs.run(tmp_path / "out", algorithm="FedAvg", rounds=1, **settings)
    config, ages = runs.config(folder), pd.concat(map(table_of, HELD))["age"]
    age, town = config["preprocessing"]["table"]["columns"]
    assert (age["fill"], age["std"]) == pytest.approx((ages.mean(), ages.fillna(ages.mean()).std(ddof=0)), rel=1e-9)
    assert age["flag"] and town["categories"] == ["annton", "bobton", "cydton"] and "ann-1" not in json.dumps(config)
    assert config["client_names"] == list(HELD) and config["client_class_counts"] == list(map(list, HELD.values()))
    train = prepare(runs.data_options(settings)).splits["train"]
    assert np.array_equal(inputs(train)[:, 2:].argmax(1), train.groups)
    assert runs.metrics(folder)[-1]["clients/test_accuracy"][1] is None
    assert main(["predict", str(folder), str(tmp_path / "clients/ann/test.csv")]) == 0


WATCHED = """
import json, os, sys
sys.path.insert(0, sys.argv[1])
import MainBlock
rank, opened = os.environ["RANK"], set()
sys.addaudithook(lambda event, words: event in ("open", "os.scandir", "os.listdir") and opened.add(str(words[0])))
statuses = [MainBlock.main([word.replace("RANK", rank) for word in words]) for words in json.loads(sys.argv[2])]
json.dump([statuses, list(opened)], open(f"{sys.argv[3]}/{rank}.json", "w"))
"""


def test_a_process_opens_only_its_own_clients_files_and_the_result_is_that_of_one_process(tmp_path):
    common = {"algorithm": "SCAFFOLD", "rounds": 3, "BS": 4, "precision": "fp64", "loss": "balanced-softmax"}
    cases = {kind: common | save(tmp_path / kind, kind) for kind in ("arrays", "tables", "images")}
    cases["images"] |= {"Architecture": "CNN", "selection": "loss", "participation": 0.5}
    for rank, client in [(1, "ann"), (1, "bob"), (0, "cyd")]:  # as on two machines
        (tmp_path / f"machine{rank}/arrays").mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / f"arrays/{client}.npz", tmp_path / f"machine{rank}/arrays")
    broken = save(tmp_path / "broken", "arrays")
    (tmp_path / "broken/bob.npz").write_text("no archive")
    more = {
        "apart": cases["arrays"] | {"DataFolder": tmp_path / "machineRANK/arrays"},
        "secret": cases["arrays"] | {"algorithm": "FedAvg", "participation": 0.5, "clip": 1, "noise": 0.1},
        "broken": common | broken,
    }
    more["secret"] |= {"loss": "cross-entropy", "rounds": 12}  # an ε allows no loss that uses the class counts
    calls = [runs.arguments(tmp_path / "two" / name, **case) for name, case in (cases | more).items()]
    done = runs.torchrun(tmp_path, 2, WATCHED, json.dumps(calls), tmp_path)
    assert done.returncode == 0 and done.stderr.count("bob.npz is truncated") == 1, done.stderr
    for rank, own in enumerate([{"ann", "cyd"}, {"bob"}]):
        statuses, opened = json.loads((tmp_path / f"{rank}.json").read_text())
        assert statuses == [0, 0, 0, 0, 0, 2]
        for kind in cases:
            inside = [Path(path).relative_to(tmp_path / kind) for path in opened if f"{tmp_path / kind}/" in path]
            assert {path.parts[0][:3] for path in inside} == own
    for name, case in (cases | {"apart": cases["arrays"]}).items():
        one, two = runs.run(tmp_path / "one" / name, **case), runs.only_run(tmp_path / "two" / name)
        assert naive.relative_error(runs.weights(two), runs.weights(one)) < 1e-10
        for key in ("data_fingerprint", "preprocessing", "client_class_counts"):
            assert runs.config(two)[key] == runs.config(one)[key]
        for key in ("train/loss", "valid/loss", "test/loss", "grad/norm", "clients/test_accuracy", "comm/bytes_up"):
            np.testing.assert_allclose(*(np.array(runs.metrics(run)[-1][key], float) for run in (two, one)), 1e-8)


def test_a_changed_example_of_any_client_is_noticed(tmp_path):
    options, changed = runs.data_options(save(tmp_path / "clients", "arrays")), arrays_of("cyd")
    before = prepare(options).fingerprint
    changed["x_test"][0, 0, 0, 0] += 1
    np.savez(tmp_path / "clients/cyd.npz", **changed)
    assert prepare(options).fingerprint != before


@pytest.mark.parametrize(
    ("kind", "name", "content", "words", "cure"),
    [
        ("arrays", "dan.npz", {"x": np.zeros((2, 5)), "y": ["cat", "dog"]}, "'dan' holds float64 of shape (5,)", None),
        ("arrays", "dan.npz", {"x_train": np.zeros((2, 5))}, "lacks y_train", None),
        ("arrays", "test.npz", arrays_of("ann"), "has the name of a split", None),
        ("arrays", "ann.csv", "a,y\n1,cat\n", "would be the client 'ann'", None),
        ("arrays", "dan.csv", "a,y\n1,cat\n", "'dan' holds a table", None),
        ("tables", "dan.csv", "age,name,y\n1,n,cat\n", "has 'town'", None),
        ("tables", "dan.csv", "y,name,age,town,label\ncat,n,1,t,1\n", "with --label", None),
        ("tables", "dan.csv", "age,town,name,y\n1,7,n,cat\n", "--text-columns town", {"text_columns": "town"}),
        ("tables", "dan.csv", "age,town,name,y\n1,t,n,CAT\n", "the client 'dan': the labels 'CAT' and 'cat'", None),
    ],
)
def test_clients_that_do_not_fit_together_are_refused_by_name(tmp_path, capsys, kind, name, content, words, cure):
    settings, path = (
        save(tmp_path / "clients", kind) | {"algorithm": "FedAvg", "rounds": 0},
        tmp_path / "clients" / name,
    )
    path.write_text(content) if isinstance(content, str) else np.savez(path, **content)
    assert MainBlock.main(runs.arguments(tmp_path / "out", **settings)) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert cure is None or MainBlock.main(runs.arguments(tmp_path / "out", **settings | cure)) == 0
