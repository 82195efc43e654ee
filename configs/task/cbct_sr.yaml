defaults: [sr, _self_]

name: cbct_sr
source: auto   # cbct takes every scan as it is; ct makes virtual CBCT of every volume
min_max: true  # each volume from its minimum to its maximum; false takes the usual window

# The virtual scanner.
views: 360
photons: 1.0e+5
electronic_noise: 10.0  # its deviation, in photons
window: shepp_logan     # FDK's filter
