"""What nnU-Net's plans say, in either of their formats. Whatever is not stock is refused by name."""

from collections.abc import Collection
from typing import Any

from export.importers.nnunet.network import Architecture
from runtime.errors import ModelError
from runtime.model.steps import Crop, Intensity, Normalise, Resample, Step, Transpose

Json = dict[str, Any]
READERS = {"SimpleITKIO": None, "NibabelIO": None, "SimpleITKIOWithReorient": "RAS", "NibabelIOWithReorient": "RAS"}
NORMALISATIONS = tuple(f"{name}Normalization" for name in ("CT", "ZScore", "No", "RescaleTo01", "RGBTo01"))
NETWORKS = ("PlainConvUNet", "ResidualEncoderUNet")
STOCK_MODULE = "dynamic_network_architectures.architectures"
THICK_RATIO = 3.0
_ORDERS = {0: "nearest", 1: "linear", 3: "cubic"}
_ARCHITECTURE_KEYS = frozenset({
    "n_stages", "features_per_stage", "conv_op", "kernel_sizes", "strides", "n_conv_per_stage", "n_blocks_per_stage",
    "n_conv_per_stage_decoder", "conv_bias", "norm_op", "norm_op_kwargs", "dropout_op", "dropout_op_kwargs", "nonlin",
    "nonlin_kwargs", "deep_supervision",
})  # fmt: skip


def stock(name: Any, known: Collection[Any], what: str) -> Any:
    if name not in known:
        raise ModelError(f"the {what} {name} cannot be imported; these can: {', '.join(map(str, known))}")
    return name


def resolve(plans: Json, name: str) -> Json:
    """A configuration with all that it inherits."""
    lineage = [name]
    while True:
        if lineage[-1] not in plans["configurations"]:
            raise ModelError(f"the plans have no configuration {lineage[-1]}")
        parent = plans["configurations"][lineage[-1]].get("inherits_from")
        if parent is None:
            break
        if parent in lineage:
            raise ModelError(f"the configuration {name} inherits from itself")
        lineage.append(parent)
    merged = {key: value for each in reversed(lineage) for key, value in plans["configurations"][each].items()}
    if merged.get("previous_stage"):
        raise ModelError(
            f"{name} is a cascade, which cannot be imported; its first stage, {merged['previous_stage']}, can"
        )
    stock(merged["preprocessor_name"], ["DefaultPreprocessor"], "preprocessor")
    stock(plans.get("label_manager", "LabelManager"), ["LabelManager"], "label manager")
    return merged


def reader_orientation(plans: Json) -> str | None:
    """What the reader turns scans to, if it does."""
    return READERS[stock(plans["image_reader_writer"], READERS, "reader")]


def steps_of(plans: Json, configuration: Json) -> tuple[Step, ...]:
    schemes = zip(configuration["normalization_schemes"], configuration["use_mask_for_norm"], strict=True)
    measured = plans.get("foreground_intensity_properties_per_channel", {})
    rules = [_intensity(scheme, masked, measured.get(str(n), {})) for n, (scheme, masked) in enumerate(schemes)]
    return Transpose(tuple(plans["transpose_forward"])), Crop(), Normalise(tuple(rules)), _resampling(configuration)


def _intensity(scheme: str, is_masked: bool, measured: Json) -> Intensity:
    match stock(scheme, NORMALISATIONS, "normalisation").removesuffix("Normalization"):
        case "CT":
            low, high = measured["percentile_00_5"], measured["percentile_99_5"]
            return Intensity(low=low, high=high, centre=measured["mean"], scale=max(measured["std"], 1e-8))
        case "ZScore":
            return Intensity("z-score", within="body" if is_masked else "all")
        case "RescaleTo01":
            return Intensity("range")
        case "RGBTo01":
            return Intensity(scale=255)
    return Intensity()


def _resampling(configuration: Json) -> Resample:
    (method, thick_ratio), back = _interpolation(configuration, "data"), _interpolation(configuration, "probabilities")
    if back != ("linear", thick_ratio):
        raise ModelError("custom resampling_fn_probabilities_kwargs cannot be imported: logits go back linearly")
    spacing = (None, *configuration["spacing"])[-3:]
    return Resample(spacing, align="extent", method=method, thick_ratio=thick_ratio)


def _interpolation(configuration: Json, of: str) -> tuple[Any, float | None]:
    function, options = configuration[f"resampling_fn_{of}"], configuration[f"resampling_fn_{of}_kwargs"]
    stock(function, ("resample_data_or_seg_to_shape", "resample_torch_fornnunet"), "resampling function")
    if function == "resample_torch_fornnunet":
        stock(options.get("aniso_axis_mode", "nearest-exact"), ["nearest-exact"], "aniso_axis_mode")
        method, separate = stock(options.get("mode", "linear"), ["linear"], "mode"), options.get("force_separate_z")
    else:
        stock(options.get("order_z", 0), [0], "order_z")
        method = _ORDERS[stock(options.get("order", 3), _ORDERS, "interpolation order")]
        separate = options.get("force_separate_z", False)
    if separate is None:
        return method, options.get("separate_z_anisotropy_threshold", THICK_RATIO)
    return method, 1.0 if separate else None


def architecture_of(configuration: Json, *, batch_norm: bool) -> Architecture:
    """A trainer may swap the plans' norm for batch norm, which only its weights show."""
    if "architecture" in configuration:
        name, given = (configuration["architecture"][key] for key in ("network_class_name", "arch_kwargs"))
        name = name.rpartition(".")[2] if name.startswith(STOCK_MODULE) else name
    else:
        name, given = configuration["UNet_class_name"], _from_first_format(configuration)
    residual = stock(name, NETWORKS, "network") == "ResidualEncoderUNet"
    if custom := [key for key, value in given.items() if key not in _ARCHITECTURE_KEYS and value]:
        raise ModelError(f"a network with the custom option {custom[0]} cannot be imported")
    axes, stages = len(configuration["patch_size"]), given["n_stages"]
    stock(_last_name(given["norm_op"]), (f"InstanceNorm{axes}d", f"BatchNorm{axes}d"), "norm")
    is_leaky = stock(_last_name(given["nonlin"]), ("LeakyReLU", "ReLU"), "nonlinearity") == "LeakyReLU"
    norm = given.get("norm_op_kwargs") or {}
    return Architecture(
        residual=residual,
        features=_each(given["features_per_stage"], stages),
        kernels=tuple(_each(kernel, axes) for kernel in _each(given["kernel_sizes"], stages)),
        strides=tuple(_each(stride, axes) for stride in _each(given["strides"], stages)),
        depths=_each(given["n_blocks_per_stage" if residual else "n_conv_per_stage"], stages),
        decoder_depths=_each(given["n_conv_per_stage_decoder"], stages - 1),
        bias=given.get("conv_bias", False),
        epsilon=norm.get("eps", 1e-5),
        affine=norm.get("affine", batch_norm),
        batch_norm=batch_norm,
        slope=(given.get("nonlin_kwargs") or {}).get("negative_slope", 0.01) if is_leaky else 0.0,
    )


def _from_first_format(configuration: Json) -> Json:
    depths, widest = configuration["n_conv_per_stage_encoder"], configuration["unet_max_num_features"]
    return {
        "n_stages": len(depths),
        "features_per_stage": [min(configuration["UNet_base_num_features"] << n, widest) for n in range(len(depths))],
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        "n_conv_per_stage": depths,
        "n_blocks_per_stage": depths,
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        "conv_bias": True,
        "norm_op": f"InstanceNorm{len(configuration['patch_size'])}d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "LeakyReLU",
    }


def _last_name(path: str | None) -> str:
    return str(path).rpartition(".")[2]


def _each(value: Any, count: int) -> tuple[Any, ...]:
    return (value,) * count if isinstance(value, int) else tuple(value)
