import numpy as np
import pytest
from scipy import stats

from ddl_torch.evaluation.results import Result, average_seeds, merge_folds
from ddl_torch.evaluation.significance import SignificanceReport
from ddl_torch.evaluation.statistics import compute_margins

TRIAL_COUNT = 400  # A coverage of 0.95 then has a standard error of 0.011.


@pytest.mark.parametrize(
    ("subject_count", "method_count", "distribution", "min_coverage"),
    [(5, 1, "normal", 0.93), (6, 5, "normal", 0.93), (20, 5, "normal", 0.93), (10, 5, "skew", 0.9)],
)
def test_intervals_have_simultaneous_coverage(
    subject_count, method_count, distribution, min_coverage
):
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(TRIAL_COUNT):
        size = subject_count, method_count + 1
        scores = (
            rng.normal(size=size) if distribution == "normal" else rng.exponential(size=size) - 1
        )
        gains = 3 * scores[:, 1:] - scores[:, :1]
        covered_count += (np.abs(gains.mean(0)) <= compute_margins(gains)).all()
    assert min_coverage < covered_count / TRIAL_COUNT < 0.998


def test_coverage_of_seed_variance_requires_seed_means():
    rng, covered_count = np.random.default_rng(0), np.zeros(2)
    for _ in range(TRIAL_COUNT):
        seed_effects = rng.normal(0, 1, 3)
        gains = seed_effects.mean() + rng.normal(0, 0.5, (10, 1))
        covered_count += np.abs(gains.mean()) <= np.append(
            compute_margins(gains), compute_margins(gains, [seed_effects])
        )
    assert covered_count[0] / TRIAL_COUNT < 0.6 < 0.93 < covered_count[1] / TRIAL_COUNT


@pytest.mark.parametrize("subject_count", [10, 35])
def test_intervals_cover_fold_variance(subject_count):
    rng, covered_count, folds = np.random.default_rng(0), 0, np.arange(subject_count) % 5
    for _ in range(TRIAL_COUNT):
        gains = (rng.normal(size=5)[folds] + rng.normal(size=subject_count))[:, None]
        covered_count += abs(gains.mean()) <= compute_margins(gains, folds=folds)[0]
    assert covered_count / TRIAL_COUNT > 0.9


def test_similar_subjects_do_not_widen_intervals():
    gains = np.random.default_rng(0).normal(size=(6, 9))
    gains[1], gains[3] = gains[0] + 0.01, gains[2] - 0.01
    assert (compute_margins(gains) < 2 * stats.t.ppf(1 - 0.025 / 9, 5) * stats.sem(gains)).all()


def test_large_sample_matches_sidak_corrected_t_interval():
    gains = np.random.default_rng(0).normal(size=(300, 6))
    expected = stats.t.ppf((1 + 0.95 ** (1 / 6)) / 2, 299) * stats.sem(gains)
    np.testing.assert_allclose(compute_margins(gains), expected, rtol=0.04)


def create_result(label, scores, **overrides):
    return Result(
        label, rows=[{"subject": f"S{n}", "psnr": x} for n, x in enumerate(scores)], **overrides
    )


SUBJECT_SCORES = np.array([25.0, 40, 31, 36, 28, 33, 45, 22])
NOISE = np.array([0.1, -0.2, 0.3, 0, -0.1, 0.2, -0.3, 0])


def test_only_consistent_paired_gain_is_significant():
    ranked = [
        create_result("steady", SUBJECT_SCORES + 1 + NOISE),
        create_result("unsteady", SUBJECT_SCORES + 0.9 - 10 * NOISE),
        create_result("tv", SUBJECT_SCORES, kind="classical"),
        create_result("poor", SUBJECT_SCORES - 2 + NOISE[::-1]),
    ]
    significance = SignificanceReport(ranked)
    verdicts = {label: gain.verdict for label, gain in significance.gains.items()}
    assert verdicts == {"steady": "better", "unsteady": "no clear difference", "poor": "worse"}
    assert significance.describe_verdict()[0].endswith("its lead over unsteady may be chance.")


def test_four_subjects_give_no_interval():
    significance = SignificanceReport(
        [create_result("a", SUBJECT_SCORES[:4] + 5), create_result("b", SUBJECT_SCORES[:4])], "b"
    )
    assert (significance.gains["a"].interval, significance.gains["a"].verdict) == (
        None,
        "too few subjects",
    )
    assert "4 test subjects are too few" in significance.describe_verdict()[0]


@pytest.mark.parametrize("index", [0, 2])
def test_unconverged_method_has_no_verdict(index):
    ranked = [
        create_result(label, SUBJECT_SCORES - 3 * n + n * NOISE) for n, label in enumerate("abc")
    ]
    ranked[index].still_improving = True
    significance, unconverged_label = SignificanceReport(ranked, "b"), ranked[index].label
    assert significance.gains[unconverged_label].verdict == "none: still improving"
    assert significance.describe_verdict()[0].startswith(
        "b has" if unconverged_label == "a" else "a has"
    )
    assert significance.describe_verdict()[1].startswith(f"No verdict on {unconverged_label}")


def test_selects_baseline_by_validation_score():
    ranked = [
        create_result("net", SUBJECT_SCORES + 2, validation_db=40),
        create_result("lucky", SUBJECT_SCORES + 1, kind="classical", validation_db=30),
        create_result("sound", SUBJECT_SCORES, kind="classical", validation_db=31),
    ]
    assert SignificanceReport(ranked).baseline.label == "sound"


def test_baseline_without_validation_scores_is_the_strongest_classical_method():
    ranked = [
        create_result("net", SUBJECT_SCORES + 9),
        create_result("tv", SUBJECT_SCORES + 6, kind="classical"),
        create_result("zero_filled", SUBJECT_SCORES, kind="classical"),
    ]
    assert SignificanceReport(ranked).gains["net"].mean == pytest.approx(3)
    ranked[2].validation_db = 30  # beside a tuned checkpoint, which has none
    assert SignificanceReport(ranked).baseline.label == "tv"
    sentences = SignificanceReport(ranked, "zero_filled").describe_verdict()
    assert sentences[-1] == "The baseline zero_filled is 6.00 dB below the classical method tv."


@pytest.mark.parametrize(
    ("cut_short", "verdict"), [("tv", "none: search cut short"), ("pairs", "better")]
)
def test_gain_over_undertuned_baseline_has_no_verdict(cut_short, verdict):
    ranked = [
        create_result("pairs", SUBJECT_SCORES + 5 + NOISE),
        create_result("tv", SUBJECT_SCORES, kind="classical"),
    ]
    for result in ranked:
        result.search_cut_short = result.label == cut_short
    significance = SignificanceReport(ranked)
    assert significance.gains["pairs"].verdict == verdict
    assert ("clear" in " ".join(significance.describe_verdict())) == (verdict == "better")


def test_averages_seeds_and_propagates_fold_failure():
    averaged = average_seeds(
        [create_result("a", SUBJECT_SCORES), create_result("a", SUBJECT_SCORES + 1)]
    )
    assert [row["psnr"] for row in averaged.rows] == list(SUBJECT_SCORES + 0.5)
    assert averaged.seed_offsets == [-0.5, 0.5]
    assert merge_folds([averaged, Result("a", error="OSError")]).error == "OSError"


def test_mean_weights_subjects_equally():
    rows = [{"subject": "A", "psnr": 30.0}] * 9 + [{"subject": "B", "psnr": 40.0}]
    assert Result("tv", rows=rows).mean("psnr") == 35
