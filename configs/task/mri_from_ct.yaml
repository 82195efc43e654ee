defaults: [mri, _self_]

name: mri_from_ct
acceleration: 12
calibration: 12
coils: 4
size: 128
