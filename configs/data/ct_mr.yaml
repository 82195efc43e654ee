# Registered CT and T1 scans of the leg; docs/results.md lists them.
defaults: [default, _self_]

path: ${oc.env:DDL_DATA}/ct_mr
validation: [sts_038]
test: [sts_048, sts_050]
validation_slices: 8
