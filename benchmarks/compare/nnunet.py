"""nnU-Net's `3d_fullres` as an entry: its own plans, network, augmentation and optimiser, on a schedule cut to fit."""

import json
import os
import time
from pathlib import Path

import torch

from runtime.support.files import atomic_output
from train.allocator import keep_freed_memory
from train.loop import CHECKPOINT_SECONDS

NUMBER, NAME, CONFIGURATION = 1, "Dataset001_compared", "3d_fullres"
MODEL = Path("results", NAME, f"nnUNetTrainer__nnUNetPlans__{CONFIGURATION}")
PROGRESS = "progress.json"


def train(dataset, split, minutes, seed, folder):
    """Goes on from the last checkpoint. As in `train.fit`, preparing the data counts against the budget."""
    progress = read_progress(folder)
    step, saved = progress.get("step", 0), progress.get("seconds", 0)
    started, budget = time.monotonic() - saved, 60 * minutes
    if saved >= budget:
        return
    device = _set_up(folder)
    from nnunetv2.run.run_training import get_trainer_from_args

    if not progress:
        _prepare(dataset, *split, folder)
    if device.type == "cpu":
        os.environ.update(nnUNet_n_proc_DA="0")  # Augmenting processes would stall the network's threads.
    torch.manual_seed(seed)
    trainer = get_trainer_from_args(NAME, CONFIGURATION, 0, device=device)
    checkpoint = folder / MODEL / "fold_0" / "checkpoint_final.pth"
    if progress:
        trainer.load_checkpoint(str(checkpoint))
    trainer.on_train_start()
    trainer.network.train()
    seconds = min(time.monotonic() - started, 0.99 * budget)
    while seconds < budget:
        # Its rate falls as it would over its 1,000 epochs. No time goes on its running validation.
        trainer.lr_scheduler.step(trainer.num_epochs * seconds / budget)
        loss = trainer.train_step(next(trainer.dataloader_train))["loss"]
        step, seconds = step + 1, time.monotonic() - started
        if seconds > min(saved + CHECKPOINT_SECONDS, budget):
            saved = seconds
            with atomic_output(folder / PROGRESS) as note, atomic_output(checkpoint) as weights:
                trainer.save_checkpoint(str(weights))
                note.write_text(json.dumps({"step": step, "seconds": seconds}))
            print(f"step {step}, {seconds:.0f} s, loss {loss:.4f}", flush=True)


def read_progress(folder):
    return json.loads((folder / PROGRESS).read_text()) if (folder / PROGRESS).exists() else {}


def load(folder, mirroring):
    """A function from a scan's file to a mask's. Averaging eight mirror images is nnU-Net's default."""
    device = _set_up(folder)
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    on_gpu = device.type == "cuda"
    predictor = nnUNetPredictor(
        use_mirroring=mirroring, perform_everything_on_device=on_gpu, device=device, allow_tqdm=False
    )
    predictor.initialize_from_trained_model_folder(str(folder / MODEL), (0,))
    reader = predictor.plans_manager.image_reader_writer_class()

    def segment(source, target):
        # The array interface, since the file interfaces start workers or plan a folder on each call.
        voxels, properties = reader.read_images([str(source)])
        reader.write_seg(predictor.predict_single_npy_array(voxels, properties), str(target), properties)

    return segment


def _set_up(folder):
    """nnU-Net takes its folders from the environment."""
    keep_freed_memory()  # Without this, which our training has, a third of its time on a CPU goes on page faults.
    os.environ.update({f"nnUNet_{name}": str(folder / name) for name in ("raw", "preprocessed", "results")})
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _prepare(dataset, training, validation, folder):
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments, preprocess

    raw, ending = folder / "raw" / NAME, training[0].label.name.removeprefix(training[0].name)
    for case in training + validation:
        for source, name in (case.image, f"imagesTr/{case.name}_0000"), (case.label, f"labelsTr/{case.name}"):
            link = raw / f"{name}{ending}"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(source.resolve())
    description = {
        "channel_names": {"0": dataset.modality},
        "labels": {"background": 0} | {name: value for value, name in dataset.labels.items()},
        "numTraining": len(training + validation),
        "file_ending": ending,
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    workers = torch.get_num_threads()
    extract_fingerprints([NUMBER], num_processes=workers, verbose=False)
    preprocess([NUMBER], plan_experiments([NUMBER]), (CONFIGURATION,), (workers,))
    split = {"train": [case.name for case in training], "val": [case.name for case in validation]}
    (folder / "preprocessed" / NAME / "splits_final.json").write_text(json.dumps([split]))
