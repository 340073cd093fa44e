"""The structures of TotalSegmentator 2's tasks, in the order of their mask values. Its weights do not fix them."""


def _sides(*names: str, order: tuple[str, str] = ("left", "right")) -> list[str]:
    return [f"{name}_{side}" for name in names for side in order]


def _right_first(*names: str) -> list[str]:
    return _sides(*names, order=("right", "left"))


_ABDOMEN = [
    "spleen",
    *_right_first("kidney"),
    "gallbladder",
    "liver",
    "stomach",
    "pancreas",
    *_right_first("adrenal_gland"),
]
_PELVIS = ["small_bowel", "duodenum", "colon", "urinary_bladder", "prostate"]
_LOWER_VESSELS = ["inferior_vena_cava", "portal_vein_and_splenic_vein", *_sides("iliac_artery", "iliac_vena")]
_LIMBS = _sides("humerus", "scapula", "clavicula", "femur", "hip")
_MUSCLES = _sides("gluteus_maximus", "gluteus_medius", "gluteus_minimus", "autochthon", "iliopsoas")
_LOBES = ["upper_lobe_left", "lower_lobe_left", "upper_lobe_right", "middle_lobe_right", "lower_lobe_right"]
_VERTEBRAE = [
    f"{region}{n}" for region, count in (("S", 1), ("L", 5), ("T", 12), ("C", 7)) for n in range(count, 0, -1)
]

# Each part's structures, by the number of its data set.
CT_PARTS = {
    291: [
        *_ABDOMEN, *(f"lung_{lobe}" for lobe in _LOBES), "esophagus", "trachea", "thyroid_gland", *_PELVIS,
        *_sides("kidney_cyst"),
    ],
    292: ["sacrum", *(f"vertebrae_{level}" for level in _VERTEBRAE)],
    293: [
        "heart", "aorta", "pulmonary_vein", "brachiocephalic_trunk",
        *_right_first("subclavian_artery", "common_carotid_artery"), *_sides("brachiocephalic_vein"),
        "atrial_appendage_left", "superior_vena_cava", *_LOWER_VESSELS,
    ],
    294: [*_LIMBS, "spinal_cord", *_MUSCLES, "brain", "skull"],
    295: [*(f"rib_{side}_{n}" for side in ("left", "right") for n in range(1, 13)), "sternum", "costal_cartilages"],
}  # fmt: skip
MR_PARTS = {
    850: [
        *_ABDOMEN, *_sides("lung"), "esophagus", *_PELVIS, "sacrum", "vertebrae", "intervertebral_discs",
        "spinal_cord", "heart", "aorta", *_LOWER_VESSELS,
    ],
    851: [*_LIMBS, *_MUSCLES, "brain"],
}  # fmt: skip
