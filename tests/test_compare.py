import json

import pytest

from benchmarks.compare import __main__ as compare
from benchmarks.compare.entries import TABLES, Ours
from export.labelled.dataset import Dataset
from tests.labelled import make_data
from train.fingerprint import Machine, derive_settings, take_fingerprint
from train.recipe import Recipe, read_settings
from train.scores import read_dice


@pytest.mark.parametrize(("table", "base"), [("unets", "brain"), ("unets", None), ("sensor3d", "liver")])
def test_a_tables_entries_differ_in_network_but_not_in_budget_or_width(tmp_path, table, base):
    dataset = Dataset.open(make_data(tmp_path / "data"))
    shared = (read_settings(base) if base else {}) | {"minutes": 3, "steps": None}
    fingerprint, machine = take_fingerprint(dataset, dataset.cases()), Machine.detect()
    recipes = [
        Recipe.from_settings(derive_settings(dataset, fingerprint, machine, entry.settings(shared)))
        for entry in TABLES[table]
    ]
    assert len({(r.minutes, r.steps, r.width, r.seed, r.validation_share) for r in recipes}) == 1
    assert len({(r.network(1), r.context_mm, r.denoising_share) for r in recipes}) == len(recipes)
    assert len({entry.run for entry in TABLES[table]}) == len(recipes)


def test_a_comparison_scores_each_entry_resumes_and_refuses_other_conditions(tmp_path, monkeypatch, capsys):
    data, out = make_data(tmp_path / "data"), tmp_path / "out"
    arguments = ["unets", "--data", str(data), "--out", str(out), "--recipe", str(data / "quick.toml"), "--minutes"]
    first, second = Ours("First", {"arch": "unet3d"}), Ours("Second", {"arch": "res_unet3d"}, share=0.5)
    monkeypatch.setitem(TABLES, "unets", (first,))
    assert compare.main([*arguments, "0.04"]) == 0
    made = (out / "first" / "model.slabseg").stat().st_mtime_ns
    monkeypatch.setitem(TABLES, "unets", (first, second))
    assert compare.main([*arguments, "0.04"]) == 0
    assert (out / "first" / "model.slabseg").stat().st_mtime_ns == made
    assert json.loads((out / "second" / "recipe.json").read_text())["minutes"] == 0.02

    header, _, *rows = (line.strip("| ").split(" | ") for line in (out / "table.md").read_text().splitlines())
    for row, entry in zip(rows, (first, second), strict=True):
        cells, dice = dict(zip(header, row, strict=True)), read_dice(out / entry.run / "scored" / "test")
        assert cells["Entry"] == entry.title and float(cells["Seconds a scan"]) > 0
        assert float(cells["Test Dice (2)"]) == pytest.approx(sum(dice.values()) / 4, abs=1e-4)

    assert compare.main([*arguments, "1"]) == 1
    assert "differs in its recipe or budget" in capsys.readouterr().err
