"""The card that a model gets when its maker writes none."""

from export.checkpoint import Checkpoint


def describe(checkpoint: Checkpoint) -> str:
    """Counts only: case names and paths can identify patients, and model files get passed around."""
    config, spec, run = checkpoint.config, checkpoint.spec, checkpoint.run
    scores = [row["dice"] for row in run["history"] if row["step"] == run["step"] and "dice" in row]
    score = f"Mean Dice on {len(run['cases']['validation'])} validation case(s): {scores[0]:.4f}." if scores else ""
    return (
        f"# {spec.name}\n\n"
        f"A width-{config.width} {config.arch} that segments {', '.join(spec.labels)} in {spec.modality} scans,"
        f" trained for {run['step']:,} steps on {len(run['cases']['training'])} case(s). {score}\n\n"
        "Its data's source, labellers and licence are not recorded. This is not a medical device.\n"
    )
