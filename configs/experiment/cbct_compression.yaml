# @package _global_
# For ddl compare: the study of Hwang et al. 2020, with real bytes and standard codecs beside it.
# data.path=DIR runs it on your own scans.
defaults:
  - override /task: cbct_sr
  - override /data: shipped_cbct

sweep:
  scale: [2, 2.1, 2.2, 2.3, 2.4, 2.5, 2.6, 2.7, 2.8, 2.9, 3, 4]
threshold_db: 36.36
scoring:
  niqe: ct
out: runs/cbct-compression
