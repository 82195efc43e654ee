# The public MRI volumes behind the shipped checkpoints; docs/results.md lists them.
defaults: [default, _self_]

path: ${oc.env:DDL_DATA}/mri
validation: [patient19, sub-59]
test: [patient20, sub-60, sub-61]
validation_slices: 6
