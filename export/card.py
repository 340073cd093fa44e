"""The card that a model gets when its maker writes none, and the lineage that any card must keep."""

from textwrap import indent

from export.checkpoint import Checkpoint


def describe(checkpoint: Checkpoint) -> str:
    """Counts only: case names and paths can identify patients, and model files get passed around."""
    config, spec, run = checkpoint.config, checkpoint.spec, checkpoint.run
    scores = [row["dice"] for row in run["history"] if row["step"] == run["step"] and "dice" in row]
    score = f"Mean Dice on {len(run['cases']['validation'])} validation case(s): {scores[0]:.4f}." if scores else ""
    cases = len(run["cases"]["training"]) + len(run["cases"].get("extra", ()))
    channels = " + ".join(spec.channel_names)
    card = (
        f"# {spec.name}\n\n"
        f"A width-{config.width} {config.arch} that segments {', '.join(spec.labels)} in {channels} scans,"
        f" trained for {run['step']:,} steps on {cases} case(s). {score}\n\n"
        "Its data's source, labellers and licence are not recorded. This is not a medical device.\n"
    )
    return with_lineage(card, checkpoint)


def with_lineage(card: str, checkpoint: Checkpoint) -> str:
    """A fine-tuned model quotes its parent's whole card, since the parent's terms may stand anywhere in it."""
    parent = checkpoint.run.get("parent")
    if not parent or parent["sha256"] in card:
        return card
    return (
        f"{card}\n## Lineage and licence\n\n"
        f"It was fine-tuned from `{parent['name']}` (SHA-256 `{parent['sha256']}`). That model's licence, and the"
        " credit for its data, apply to this one too. Its scores do not. Its card:\n\n"
        f"{indent(parent['card'].strip(), '> ', lambda _: True)}\n"
    )
