"""Random sequences of batches, edits and kills never lose a file."""

import random
import shutil
from contextlib import suppress
from itertools import count

import pytest

from runtime import Segmenter, read_scan
from runtime.batch import outputs as publishing
from runtime.batch import worker
from runtime.batch.journal import Journal
from tests.archives import batch, correct, numbered_scan, save_nifti, save_threshold_model, table

LEVELS = (0.5, 2)  # The second model, of the same name, finds nothing.
STEPS = 30


class Killed(BaseException):
    pass


class Story:
    """An archive, an output folder, and what their user did."""

    def __init__(self, folder, seed, models):
        self.scans, self.out, self.frozen = folder / "scans", folder / "out", folder / "frozen"
        self.draw, self.models = random.Random(seed), models
        self.versions, self.changed, self.deleted = {}, {}, set()
        self.kills = self.corrections = 0
        self.out.mkdir()
        for name in ("a.nii", "b.nii"):
            self.replace_scan(name)

    def files(self, pattern="[!.]*"):
        return sorted(self.out.glob(pattern))

    def replace_scan(self, name=None):
        name = name or self.draw.choice(["a.nii", "b.nii", "c.nii"])
        self.versions[name] = self.draw.randrange(2)
        save_nifti(numbered_scan(self.versions[name]), self.scans / name)

    def damage_scan(self):
        name = self.draw.choice(sorted(self.versions))
        self.versions[name] = None
        (self.scans / name).write_bytes(b"junk")

    def edit_file(self):
        for path in self.some_file(self.draw.choice(["*.nii.gz", "[!.]*"])):
            if path.name.endswith(".nii.gz"):
                correct(path)
                self.corrections += 1
            else:
                path.write_bytes(path.read_bytes() + b" ")
            self.changed[path] = path.read_bytes()

    def delete_file(self):
        for path in self.some_file("[!.]*"):
            path.unlink()
            self.changed.pop(path, None)

    def some_file(self, pattern):
        return self.draw.sample(self.files(pattern), min(1, len(self.files(pattern))))

    def run(self, model=None):
        kinds = self.draw.sample(["report", "masked", "rtstruct"], self.draw.randrange(3))
        model = self.draw.choice(self.models) if model is None else model
        assert batch(self.scans, model, self.out, *(["--also", *kinds] if kinds else [])) in (0, 1)

    def run_and_kill(self):
        """A kill runs no clean-up, so the folder is put back as it was at that moment."""
        moments, fatal = count(), self.draw.randrange(40)

        def mortal(function):
            def call(*arguments):
                die_if_due()
                function(*arguments)
                die_if_due()

            return call

        def die_if_due():
            if next(moments) == fatal:
                shutil.copytree(
                    self.out, self.frozen, ignore=shutil.ignore_patterns("drafts"), copy_function=shutil.copyfile
                )
                raise Killed

        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            for owner, name in ((publishing, "put_in_place"), (Journal, "save"), (Journal, "remember")):
                patch.setattr(owner, name, mortal(getattr(owner, name)))
            self.run()
        if self.frozen.exists():
            shutil.rmtree(self.out)
            self.frozen.rename(self.out)
            self.kills += 1

    def step(self):
        actions = {self.run: 3, self.run_and_kill: 5, self.edit_file: 3, self.replace_scan: 3}
        actions |= {self.damage_scan: 1, self.delete_file: 1}
        [action], before = self.draw.choices(list(actions), list(actions.values())), self.files()
        action()
        assert action == self.delete_file or set(before) <= set(self.files())
        assert {path: path.read_bytes() for path in self.changed} == self.changed
        for mask in self.files("*.nii.gz"):
            read_scan(mask)

    def check_the_end(self):
        for model in self.models:
            self.run(model)
        newest = next(path for path in sorted(self.files("volumes*"), key=_number) if path not in self.changed)
        rows = table(self.out, newest.name)
        assert len(rows) == len(LEVELS) * len(self.versions)
        for row, level in zip(rows, sorted(LEVELS * len(self.versions)), strict=True):
            version = self.versions[row["scan"]]
            masks = [path for path in self.changed if row["id"] in path.name and path.name.endswith(".nii.gz")]
            if row["status"] == "failed":
                assert version is None or any(mask.name in row["error"] for mask in masks)
                continue
            mask = read_scan(self.out / row["mask"])
            assert float(row["bright_ml"] or 0) == pytest.approx(mask.voxels.sum() * mask.voxel_ml, abs=1e-3)
            assert row["status"] == ("edited" if self.out / row["mask"] in masks else "done")
            assert row["status"] == "edited" or (mask.voxels == (numbered_scan(version).voxels > 100 * level)).all()


def _number(path):
    return int(path.stem.partition("-")[2] or 1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Their Segmenters are made once, which would otherwise take most of the time."""
    folder, by_hash = tmp_path_factory.mktemp("models"), {}
    paths = [save_threshold_model(folder / f"{level}.slabseg", level) for level in LEVELS]
    for segmenter in map(Segmenter, paths):
        by_hash[segmenter.model.sha256] = segmenter
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "Segmenter", lambda models, **_: by_hash[models[0].sha256])
        patch.setattr(Segmenter, "close", lambda _: None)
        yield paths
    for segmenter in by_hash.values():
        segmenter.close()


@pytest.mark.parametrize("seed", range(10))
def test_no_file_is_lost_and_the_table_ends_up_true(tmp_path, models, seed):
    story = Story(tmp_path, seed, models)
    for _ in range(STEPS):
        story.step()
    story.check_the_end()
    assert story.kills
