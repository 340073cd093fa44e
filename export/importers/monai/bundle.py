"""A MONAI bundle's folder or zip. Nothing of it runs, and MONAI is not loaded, until the user trusts it."""

import argparse
from pathlib import Path

from export.importers.assemble import Imported
from export.importers.monai.files import find_bundles, inference_config, unpacked
from runtime.errors import ModelError
from runtime.support.optional import require


def recognises(arguments: argparse.Namespace) -> bool:
    return bool(find_bundles(arguments.source))


def convert(arguments: argparse.Namespace) -> Imported:
    bundle, *others = find_bundles(arguments.source)
    if others:
        raise ModelError(f"name one bundle; here are {', '.join(sorted(each.name for each in (bundle, *others)))}")
    if not arguments.trust_bundle:
        raise ModelError(
            "a MONAI bundle's config and scripts are Python, which can do all that you can. If you trust its makers,"
            " add --trust-bundle. None of it has run, and none goes into the model file"
        )
    require("monai", "export")
    from export.importers.monai.workflow import translated

    with unpacked(bundle) as root:
        return translated(
            inference_config(root),
            name=bundle.name if isinstance(bundle, Path) or bundle.at else arguments.source.stem,
            checkpoint=arguments.checkpoint,
            orientation=arguments.orientation,
            insists=not arguments.training_scan,
        )
