# The public CT scans whose slices are contiguous; docs/results.md lists them.
defaults: [default, _self_]

path:
  - ${oc.env:DDL_DATA}/ct/volumes
  - ${oc.env:DDL_DATA}/ct/head
  - ${oc.env:DDL_DATA}/cbct/catphan_dicom.zip
  - ${oc.env:DDL_DATA}/ct_mr
validation: [cmb_01068, sts_038]
test: [nsclc_r01_001, cranium, catphan, sts_048, sts_050]
validation_slices: 32
test_slices_per_subject: 32
