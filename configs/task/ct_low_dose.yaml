defaults: [ct_few_view, _self_]

name: ct_low_dose
views: 180
beam: cone         # or fan or parallel, for single slices
photons: 1.0e+4
slices: 16         # of each volume that the cone sees
slice_pixels: 1.0  # their thickness, in pixels
