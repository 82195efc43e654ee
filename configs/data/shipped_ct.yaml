# The public CT scans behind the shipped checkpoints; docs/results.md lists them.
defaults: [default, _self_]

path:
  - ${oc.env:DDL_DATA}/ct/slices
  - ${oc.env:DDL_DATA}/ct/head
  - ${oc.env:DDL_DATA}/cbct/catphan_dicom.zip
  - ${oc.env:DDL_DATA}/dicom/ge_head_tilt
validation: [crlm_1004]
test: [crlm_1006, nsclc_r01_001, cranium, catphan]
validation_slices: 6
