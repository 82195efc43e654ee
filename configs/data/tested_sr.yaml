# shipped_sr with two more test subjects, so that there are enough for intervals.
defaults: [shipped_sr, _self_]

test_path:
  - ${oc.env:DDL_DATA}/ct_mr/sts_048
  - ${oc.env:DDL_DATA}/ct_mr/sts_050
