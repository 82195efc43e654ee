"""Properties derived from a scan before reconstruction: units, range, subject and defects."""
