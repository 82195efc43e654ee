name: ct_few_view
size: 256           # the reconstruction's side; rays are traced on a grid twice as fine
views: 40
beam: fan           # fan turns through 360°, parallel through 180°
photons: 1.0e+5     # unattenuated count of a ray; null for no noise
outliers: 0.0       # share of rays that read dead or hot
water_per_mm: 0.02
vary: {}            # values that training draws from, such as task.vary.views=[30,60]
