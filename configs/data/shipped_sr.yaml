# The CT scans of shipped_ct and the MRI heads of shipped_mri, each with its split.
defaults: [default, _self_]

path:
  - ${oc.env:DDL_DATA}/ct/slices
  - ${oc.env:DDL_DATA}/ct/head
  - ${oc.env:DDL_DATA}/cbct/catphan_dicom.zip
  - ${oc.env:DDL_DATA}/dicom/ge_head_tilt
  - ${oc.env:DDL_DATA}/mri/heads
validation: [crlm_1004, patient19]
test: [crlm_1006, nsclc_r01_001, cranium, catphan, patient20]
validation_slices: 6
