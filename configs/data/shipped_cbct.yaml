# The public scans behind the CBCT study and its checkpoints; docs/cbct.md lists them.
defaults: [default, _self_]

path:
  - ${oc.env:DDL_DATA}/cbct
  - ${oc.env:DDL_DATA}/ct
  - ${oc.env:DDL_DATA}/dicom/ge_head_tilt
  # Subjects are drawn equally often, so all eight legs would crowd out the rest.
  - ${oc.env:DDL_DATA}/ct_mr/sts_010
  - ${oc.env:DDL_DATA}/ct_mr/sts_038
  - ${oc.env:DDL_DATA}/ct_mr/sts_048
  - ${oc.env:DDL_DATA}/ct_mr/sts_050
validation: ${if_public:[crlm_1004,pancreas_001,sts_038]}
test: ${if_public:[catphan,cranium,crlm_1006,nsclc_r01_001,sts_048,sts_050]}
validation_slices: 8
