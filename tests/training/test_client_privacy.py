"""A reported ε holds: one client moves the sum by at most --clip, and nothing stored gives the noise away."""

import federated
import numpy as np
import pytest
import runs
import torch
from federated import bricks, close, flat, one_round
from opacus.accountants import RDPAccountant
from PIL import Image
from scipy import stats

import CodeBlocks
import MainBlock
from pcngd.errors import BadInput
from pcngd.training.clients.privacy import reconstruct

CLIP = 0.01
PRIVATE = {"algorithm": "FedAvg", "clip": CLIP, "noise": 1e-6, "rounds": 1}
CLASSES = np.array(["cat", "dog", "eel"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.save_arrays(tmp_path_factory.mktemp("clients") / "data.npz", federated.COUNTS)


def save_client(folder, name, x, y, kind):
    folder.mkdir(exist_ok=True)
    if kind != "images":
        np.savez(folder / f"{name}.npz", x=x.astype(kind), y=y)
        return
    for number, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (folder / name / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8).transpose(1, 2, 0)).save(folder / name / label / f"{number}.png")


def save_clients(folder, kind="uint8"):
    """Their pixels are dim, and they hold more dogs than cats, and more cats than eels."""
    rng = np.random.default_rng(0)
    for name in ("bob", "cyd", "dan", "eve"):
        y = rng.permutation(np.repeat(CLASSES, [7, 11, 5]))
        save_client(folder, name, rng.integers(0, 20, (len(y), 3, 4, 4)), y, kind)
    return {"Dataset": "ClientFolder", "DataFolder": folder, **({"image_size": 4} if kind == "images" else {})}


def clipped_sum(data, **options):
    """What the server adds up in the first round, and the model that the round began with."""
    made = bricks(data, **options)
    start = flat(made.model)
    one_round(made)
    if options["algorithm"] == "FedPCN":
        return made._trainer._totals.vectors, start
    return (start - flat(made.model)) * len(made._trainer.clients.names), start


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("uint8", {}),
        ("uint8", {"Architecture": "MLP:8", "DP": 0.3, "local_rule": "PCNSGD+O"}),
        ("uint8", {"Architecture": "MLP:8", "DP": 0.3, "augment": True, "local_rule": "PCNSGD+R"}),
        ("uint8", {"algorithm": "FedPCN", "local_steps": 2, "loss": "focal"}),
        ("uint8", {"device_spread": 1, "deadline": 0.1, "bandwidth": 1e12, "client_speed": 400}),
        ("int64", {}),
        ("float32", {"algorithm": "FedProx", "schedule": "cosine", "rounds": None, "epochs": 3}),
        ("float32", {"precision": "fp32", "Architecture": "MLP:8"}),
        ("images", {}),
    ],
    ids=str,
)
def test_an_extreme_client_moves_the_sum_by_at_most_the_clip(tmp_path, kind, options):
    """It comes first by name, is the largest, has the brightest pixels, and makes the rarest class the commonest."""
    data = save_clients(tmp_path / "clients", kind)
    before, start = clipped_sum(data, **PRIVATE | options)
    brightest = {"int64": 1e12, "float32": 1e38}.get(kind, 255)
    x = brightest * np.random.default_rng(1).integers(0, 2, (40, 3, 4, 4))
    save_client(tmp_path / "clients", "ann", x, np.repeat("eel", 40), kind)
    after, same_start = clipped_sum(data, **PRIVATE | options)
    assert torch.equal(start, same_start) and before.norm() > CLIP / 2
    assert (after - before).norm() <= 1.001 * CLIP
    if kind == "uint8" and not options:  # the test has teeth: a run that reports no ε fits itself to all clients
        leaky = clipped_sum(data, **PRIVATE, secret_noise=False)[0]
        (tmp_path / "clients/ann.npz").unlink()
        assert (leaky - clipped_sum(data, **PRIVATE, secret_noise=False)[0]).norm() > 2 * CLIP


def test_under_noise_every_clipped_update_counts_alike_whoever_else_answers(data):
    options = {"clients": 8, "partition": "unequal:1", "participation": 0.5, "secret_noise": False}
    made, counts = bricks(data, **PRIVATE, **options), set()
    for _ in range(5):
        start, planned = flat(made.model), one_round(made)
        changes = [federated.path(made, start, task, [0.1] * 99)[0][-1] - start for task in planned.tasks]
        assert close(flat(made.model) - start, sum(CLIP * change / change.norm() for change in changes) / 4, 1e-3)
        counts.add(len(changes))
    assert len(counts) > 1


def test_noise_sampling_and_epsilon_are_what_the_accountant_assumes(data):
    options = {"clients": 20, "participation": 0.1, "clip": 1e-3, "noise": 30, "delta": 1e-3}
    made, peer, counts = bricks(data, algorithm="FedAvg", **options), RDPAccountant(), []
    for _ in range(200):
        before = flat(made.model)
        counts.append(len(one_round(made).selected))
        assert (flat(made.model) - before).std() == pytest.approx(30 * 1e-3 / 2, rel=0.15)
        peer.step(noise_multiplier=30, sample_rate=0.1)
    # These draws cannot be seeded, so each bound is more than five standard errors wide.
    assert min(counts) == 0 and np.mean(counts) == pytest.approx(2, abs=0.6) and 0.7 < np.var(counts) < 3.3
    orders = [*RDPAccountant.DEFAULT_ALPHAS, 128, 256, 512]
    assert made._trainer.accountant.epsilon(200) == pytest.approx(peer.get_epsilon(1e-3, alphas=orders))


def test_by_default_the_noise_is_gaussian_and_neither_it_nor_the_draw_of_clients_follows_from_the_seed(data):
    options = {"clients": 60, "participation": 0.5, "clip": 1e-6, "noise": 1e3}
    first, second = (bricks(data, algorithm="FedAvg", Architecture="MLP:2000", BS=99, **options) for _ in range(2))
    start = flat(first.model)
    assert one_round(first).selected.tolist() != one_round(second).selected.tolist()
    noises = [(flat(made.model) - start).numpy() / (1e-3 / 30) for made in (first, second)]
    assert stats.kstest(noises[0], "norm").pvalue > 1e-9 and abs(np.corrcoef(*noises)[0, 1]) < 0.06


def test_only_a_run_with_secret_noise_reports_an_epsilon_and_the_two_have_separate_folders(tmp_path):
    settings = save_clients(tmp_path / "clients") | PRIVATE | {"noise": 1}
    private = runs.run(tmp_path / "private", **settings)
    assert MainBlock.main([*runs.arguments(tmp_path / "seeded", **settings), "--no-secret-noise"]) == 0
    seeded = runs.only_run(tmp_path / "seeded")
    assert runs.metrics(private)[-1]["privacy/epsilon"] > 0 and "privacy/epsilon" not in runs.metrics(seeded)[-1]
    assert private.parent.name == f"{seeded.parent.name}_private"
    assert (seeded / "best.pt").exists() and not (private / "best.pt").exists()  # no choice on the clients' examples


@pytest.mark.parametrize(
    ("options", "cause", "cure"),
    [
        ({"loss": "balanced-softmax"}, "class counts", {"loss": "focal", "local_rule": "PCNSGD+O"}),
        *(({"loss": name}, "class counts", None) for name in ("inverse-frequency", "effective-number", "ldam")),
        ({"reweight_from": 0.5}, "class counts", None),
        ({"imbalance": 2}, "depend on the other clients", None),
        ({"majority": 9}, "depend on the other clients", None),
        ({"valid_from": "train"}, "clients' own examples", None),
        ({"local_steps": 2, "rounds": None}, "clients' sizes", {"rounds": 2}),
    ],
    ids=str,
)
def test_what_would_reach_the_model_outside_the_noisy_sum_is_refused(tmp_path, options, cause, cure):
    data = save_clients(tmp_path / "clients")
    with pytest.raises(BadInput, match=f"would not hold, because.*{cause}"):
        bricks(data, **PRIVATE | options)
    bricks(data, **PRIVATE | options | (cure or {"secret_noise": False}))


def test_a_users_loss_that_reads_the_counts_is_refused(data):
    CodeBlocks.LOSSES["Mine"] = lambda logits, targets, counts: logits.logsumexp(1) / counts[targets]
    with pytest.raises(BadInput, match="Mine uses the class counts"):
        bricks(data, **PRIVATE, loss="Mine")


def test_a_class_of_one_client_alone_must_be_named_and_tables_are_refused(tmp_path):
    data = save_clients(tmp_path / "clients")
    save_client(tmp_path / "clients", "ann", np.zeros((9, 3, 4, 4)), np.repeat("owl", 9), "uint8")
    with pytest.raises(BadInput, match="one client alone holds the class 'owl'"):
        bricks(data, **PRIVATE)
    assert bricks(data, **PRIVATE, classes="owl,cat + dog")._trainer.data.names == ["owl", "cat+dog"]
    (table := tmp_path / "loans.csv").write_text("amount,y\n" + "".join(f"{n * n / 7},{n % 2}\n" for n in range(60)))
    with pytest.raises(BadInput, match="a table's means"):
        bricks({"Dataset": "Table", "DataFolder": table}, **PRIVATE)


@pytest.mark.parametrize("privacy", [{}, {"clip": 0.01}, {"clip": 0.01, "noise": 1, "secret_noise": False}])
def test_an_update_gives_its_example_away_unless_there_is_noise(data, privacy):
    made = bricks(data, Architecture="MLP:16", algorithm="LocalSGD", clients=1, BS=1, **privacy)
    layer = made.model.layers[1]
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    example = federated.examples(made, one_round(made).tasks[0].batches[0])[0][0]
    found = reconstruct(layer.weight.detach() - weight, layer.bias.detach() - bias)
    assert not close(found, example, 0.5) if "noise" in privacy else close(found, example)
