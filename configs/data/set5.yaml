# The luma of T91 to train and tune on, and of Set5 to test on.
defaults: [default, _self_]

path: ${oc.env:DDL_DATA}/sr/T91
test_path: ${oc.env:DDL_DATA}/sr/Set5
subject_pattern: ".+"
studio_luma: true
held_out_share: 0.1
validation_slices: 9
