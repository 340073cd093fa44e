"""A run that is broken off loses nothing, and one that is finished is never overwritten."""

import shutil

import pytest
import torch

from export.checkpoint import Checkpoint
from export.labelled.dataset import Dataset
from tests.labelled import QUICK, make_data, options
from tests.released import FOLDER
from train import fit, loop
from train.cluster import Cluster
from train.recipe import Recipe
from train.sources import Sources


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path / "data")


def kill_at(step, arguments, monkeypatch, fold=0):
    train_on = loop.Trainer._train_on

    def until_killed(trainer, *batch):
        if (trainer.step, trainer.recipe.fold) == (step, fold):
            raise KeyboardInterrupt
        return train_on(trainer, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "_train_on", until_killed)
        assert fit.main(arguments) == 130


@pytest.mark.parametrize("optimiser", ["muon", "adam"])
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(data, tmp_path, monkeypatch, capsys, optimiser):
    (data / "quick.toml").write_text(QUICK + f'optimiser = "{optimiser}"\nthreshold = 0.5\nclean_up = {{}}')
    assert fit.main(options(data, tmp_path / "whole", "--steps", 10)) == 0
    broken = options(data, tmp_path / "broken", "--steps", 10)
    kill_at(6, broken, monkeypatch)
    assert fit.main(broken) == 1 and "--resume" in capsys.readouterr().err
    assert fit.main([*broken, "--resume", "--seed", "5"]) == 1 and "another seed" in capsys.readouterr().err
    assert fit.main([*broken, "--resume", "--init", "brain"]) == 1 and "that model" in capsys.readouterr().err
    assert fit.main([*broken, "--resume"]) == 0
    assert (tmp_path / "broken/model.slabseg").read_bytes() == (tmp_path / "whole/model.slabseg").read_bytes()


def test_the_released_checkpoints_next_step_is_plain_adams(data, tmp_path):
    checkpoint = Checkpoint.load(FOLDER / "checkpoint-1.npz")
    recipe = Recipe.from_settings(checkpoint.run["recipe"])
    trainer = loop.Trainer(Dataset.open(data), recipe, tmp_path, Cluster(torch.device("cpu")), Sources())
    trainer.restore(checkpoint)
    plain = checkpoint.network()
    adam = torch.optim.Adam(plain.parameters(), lr=trainer.optimiser.rate(4, 0), foreach=False)
    saved, random = Checkpoint.load(FOLDER / "checkpoint-1.npz").optimiser, torch.Generator().manual_seed(0)
    pairs = list(zip(trainer.network.parameters(), plain.parameters(), strict=True))
    for index, (ours, theirs) in enumerate(pairs):
        adam.state[theirs] = {name: saved[f"0/{index}/{name}"] for name in ("step", "exp_avg", "exp_avg_sq")}
        theirs.grad = torch.randn(theirs.shape, generator=random) * adam.state[theirs]["exp_avg"].abs().mean()
        ours.grad = torch.empty_like(ours).copy_(theirs.grad)
    trainer.optimiser.step(4, 0)
    adam.step()
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_the_released_checkpoint_resumes_under_a_new_budget(data, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(FOLDER / "checkpoint-1.npz", tmp_path / "run/last.npz")
    assert fit.main(["--data", str(data), "--out", str(tmp_path / "run"), "--resume", "--steps", "6"]) == 0
    run = Checkpoint.load(tmp_path / "run/last.npz").run
    assert (run["step"], run["recipe"]["optimiser"], run["history"][0]["step"]) == (6, "adam", 4)


@pytest.mark.parametrize("kept", [None, "recipe.json", "model.slabseg", "fold-0/model.slabseg"])
def test_resuming_without_a_checkpoint_starts_nothing(data, tmp_path, capsys, kept):
    run = tmp_path / "run"
    if kept:
        (run / kept).parent.mkdir(parents=True)
        (run / kept).write_text("mine")
    assert fit.main(["--data", str(data), "--out", str(run), "--resume"]) == 1
    assert "last.npz" in capsys.readouterr().err
    assert [path.read_text() for path in run.rglob("*.*")] == ["mine"] * bool(kept)


def test_later_folds_of_a_fine_tuning_do_not_start_from_random_weights(data, tmp_path, monkeypatch, capsys):
    assert fit.main(options(data, tmp_path / "parent", "--steps", 1)) == 0
    init = ["--init", str(tmp_path / "parent/model.slabseg")]
    folds = options(data, tmp_path / "run", "--steps", 1, "--folds", 2)
    kill_at(0, folds + init, monkeypatch, fold=1)
    assert fit.main([*folds, "--resume"]) == 1 and "give --init again" in capsys.readouterr().err
    assert fit.main([*folds, "--resume", *init]) == 0
    assert Checkpoint.load(tmp_path / "run/fold-1/last.npz").run["parent"]["name"] == "data"
