path: null          # a file, folder or zip, or a list of them; null generates phantoms
test_path: null     # scans that are all test subjects
units: auto         # hu or relative, where `ddl inspect` guesses wrong
studio_luma: false  # rounded luma from 16 to 235, as super-resolution benchmarks use
cbct_pattern: null  # for cbct_sr, a regular expression that matches the paths of real CBCT alone

# For raw k-space, as the flags of `ddl infer`.
axes: null          # such as [y,x,coil]
key: null
oversampling: null  # one factor, or [y,x]

subject_pattern: null  # a regular expression whose first group names a file's subject
validation: []         # subjects by the names that `ddl inspect` shows; empty draws them
test: []
split_file: null       # or a CSV file of subject and set, such as a run's private/subjects.csv
held_out_share: 0.2    # of the subjects, for each of the two sets that is drawn
validation_slices: 12  # in all
test_slices_per_subject: 8  # evenly spread; null for all

# Augmentation. Zoom, gain and gamma are factors between exp(-x) and exp(x).
crop: "${per_family:{ct: null, mri: null, default: 48}}"
flips: "${per_family:{ct_limited_angle: false, default: true}}"  # and quarter turns
shrink: "${per_family:{ct: 0, mri: 0, default: 0.25}}"  # share of crops cut larger and then shrunk
rotation_deg: "${per_family:{ct_from_mri: 0, ct_limited_angle: 0, ct: 45, default: 0}}"
zoom: "${per_family:{ct_from_mri: 0, ct: 0.2, default: 0}}"
gain: "${per_family:{mri_from_ct: 0, default: 0.1}}"  # a CT guide must stay in HU
gamma: "${per_family:{mri_from_ct: 0, mri: 0.4, default: 0}}"

# Of training images, held in memory while dictionaries and filters are fitted.
fit_megapixels: "${per_family:{ct_low_dose: 16, default: 3}}"
workers: 0
