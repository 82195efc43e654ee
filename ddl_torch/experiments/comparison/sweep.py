"""Score several methods at each value of one setting."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from ddl_torch._utils.console import print_message
from ddl_torch._utils.settings import create_unknown_name_error, list_field_names, require_known
from ddl_torch.errors import InputError
from ddl_torch.evaluation.report.curves import group_sweep_curves
from ddl_torch.evaluation.report.writing import Section, write_report
from ddl_torch.experiments.comparison.candidates import (
    Candidate,
    ComparisonContext,
    EvaluationSet,
    ExternalCandidate,
    MethodRun,
)
from ddl_torch.experiments.comparison.compare import build_sections, list_report_notes, score_runs
from ddl_torch.experiments.comparison.cross_validation import RepetitionPlan, needs_training
from ddl_torch.experiments.training_plan import TrainingPlan
from ddl_torch.tasks import Task, build_task
from ddl_torch.training import ScanDataModule

# Builds the candidates from a task, and from overrides for the methods that have those settings.
CandidateFactory = Callable[[Task, Mapping[str, Any]], dict[str, Candidate]]
EvaluationSets = dict[Any, EvaluationSet]  # by the setting's value


@dataclass(frozen=True)
class Sweep:
    """The runs and test sets for every value of one setting.

    Attributes:
        setting: The name of the swept setting.
        test_sets: The test set for each value.
        data: The data of the methods that are trained once for all values.
        runs: A method that is refitted at each value has one run for each, with that value's test
            set. Any other has one run with all the test sets.
    """

    setting: str
    test_sets: EvaluationSets
    data: ScanDataModule
    runs: list[MethodRun]

    @classmethod
    def from_config(
        cls, config: object, data: ScanDataModule, build_candidates: CandidateFactory
    ) -> Self:
        """Build a sweep from the config's `sweep` entry.

        Args:
            config: One setting, mapped to its values. `configs/compare.yaml` lists the kinds.
            data: The data at the unswept settings.
            build_candidates: Builds the candidates from a task and overrides of method settings.

        Raises:
            InputError: If `config` is malformed, or a candidate is external.
        """
        task_settings = list_field_names(type(data.task))
        if isinstance(config, dict):
            require_known("sweep", config, [*task_settings, "train_subjects", "test", "method"])
        group, setting, values = _parse_sweep(config)
        candidates = build_candidates(
            data.task, {}
        )  # checks every setting before any data are read
        if any(isinstance(candidate, ExternalCandidate) for candidate in candidates.values()):
            raise InputError(
                "reconstructions= belong to one set of measurements; leave out sweep=."
            )
        if group == "test":
            require_known("sweep.test", [setting], [*task_settings, "anatomy", "lesion"])
            test_sets = _build_shifted_test_sets(setting, values, data)
            return cls(setting, test_sets, data, _build_sweep_runs(candidates, data, test_sets, {}))
        if group == "method":
            return cls._from_method_setting(setting, values, data, build_candidates)
        if setting == "train_subjects":
            test_sets = _build_test_sets(
                setting, {count: _limit_training_subjects(data, count) for count in values}
            )
            candidates_by_value = {count: build_candidates(data.task, {}) for count in values}
            refitted = {
                label: candidates_by_value
                for label, candidate in candidates.items()
                if needs_training(candidate)
            }
            return cls(
                setting, test_sets, data, _build_sweep_runs(candidates, data, test_sets, refitted)
            )
        return cls._from_task_setting(setting, values, data, build_candidates)

    @classmethod
    def _from_task_setting(
        cls,
        setting: str,
        values: list[Any],
        data: ScanDataModule,
        build_candidates: CandidateFactory,
    ) -> Self:
        """Build a sweep over a task setting.

        One network trains on all values, unless `task.vary` lists others. Methods without gradients
        have no input that distinguishes values, so they are fitted and tuned for each.
        """
        task, tasks = (
            data.task,
            {value: _replace_task_setting(data.task, setting, value) for value in values},
        )
        candidates_by_value = {value: build_candidates(tasks[value], {}) for value in tasks}
        if setting not in task.get_loading_settings():
            task = replace(task, vary={setting: values} | task.vary)
        base_candidates, data = build_candidates(task, {}), data.with_task(task)
        test_sets = _build_test_sets(
            setting, {value: data.with_task(tasks[value]) for value in tasks}
        )
        refitted = {
            label: candidates_by_value
            for label, candidate in base_candidates.items()
            if isinstance(candidate, TrainingPlan) and candidate.recipe is None
        }
        return cls(
            setting, test_sets, data, _build_sweep_runs(base_candidates, data, test_sets, refitted)
        )

    @classmethod
    def _from_method_setting(
        cls,
        setting: str,
        values: list[Any],
        data: ScanDataModule,
        build_candidates: CandidateFactory,
    ) -> Self:
        base_candidates = build_candidates(data.task, {})
        setting_names = {
            label: list_field_names(type(candidate.method.settings))
            for label, candidate in base_candidates.items()
            if isinstance(candidate, TrainingPlan)
        }
        candidates_by_value = {
            value: build_candidates(data.task, {setting: value}) for value in values
        }
        if not (
            refitted := {
                label: candidates_by_value
                for label in setting_names
                if setting in setting_names[label]
            }
        ):
            raise create_unknown_name_error(
                "method setting",
                setting,
                {name for method_settings in setting_names.values() for name in method_settings},
            )
        test_sets = _build_test_sets(setting, dict.fromkeys(values, data))
        return cls(
            setting, test_sets, data, _build_sweep_runs(base_candidates, data, test_sets, refitted)
        )

    @staticmethod
    def plan_repetitions(context: ComparisonContext) -> RepetitionPlan:
        """Return the repetitions of a sweep: one split, and by default one seed.

        Args:
            context: Supplies the requested numbers of folds and seeds.

        Raises:
            InputError: If more than one fold is requested.
        """
        if (context.fold_count or 1) > 1:
            raise InputError("a sweep runs on one split; leave out folds.")
        return RepetitionPlan(seed_count=context.seed_count or 1)

    def score_methods(self, context: ComparisonContext) -> list[Section]:
        """Execute the runs and score them at every value.

        Args:
            context: The settings that all runs share.

        Returns:
            One section for each value and origin. Only the first value's are shown in the report.
        """
        repetitions = self.plan_repetitions(context)
        for test_set in self.test_sets.values():  # fails before anything is written
            test_set.data.select_validation_slices()[0].measure()
        file_warnings = (
            w for item in self.test_sets.values() for w in item.data.split.file_warnings
        )
        for warning in dict.fromkeys(file_warnings):  # a test set may read other directories
            if warning not in self.data.split.file_warnings:
                print_message(warning)
        swept_values = {self.setting: list(self.test_sets)}
        results = score_runs(self.runs, self.data, context, repetitions, sweep=swept_values)
        return [
            replace(section, tags=section.tags | {self.setting: value}, shown=test_set.has_figures)
            for value, test_set in self.test_sets.items()
            for section in build_sections(
                f"{self.setting} {value}",
                results[test_set.name],
                test_set.data,
                context,
                repetitions,
                [],
            )
        ]

    def list_notes(self) -> list[str]:
        """Return the report's notes, including which methods are refitted at each value."""
        refitted_labels = dict.fromkeys(
            run.label
            for run in self.runs
            if run.subdirectory != run.label
            and isinstance(plan := run.candidate, TrainingPlan)
            and (needs_training(plan) or plan.method.search_space())
        )
        shared_labels = [run.label for run in self.runs if run.subdirectory == run.label]
        return [
            *list_report_notes(self.runs, self.data),
            *[f"Fitted or tuned anew at each value: {', '.join(refitted_labels)}."]
            * bool(refitted_labels),
            *[f"One model serves every value: {', '.join(shared_labels)}."] * bool(shared_labels),
        ]


def run_sweep(sweep: Sweep, context: ComparisonContext) -> list[Section]:
    """Score a sweep and write its report, with a curve for each method.

    Args:
        sweep: The sweep to execute.
        context: The settings that all runs share.

    Returns:
        One section for each value and origin.
    """
    sections, title = (
        sweep.score_methods(context),
        f"{sweep.data.task.name} at each {sweep.setting}",
    )
    groups, notes = group_sweep_curves(sections, sweep.setting), sweep.list_notes()
    write_report(
        context.output_directory, title, sections, "sweep", groups, context.command, remarks=notes
    )
    return sections


def _build_sweep_runs(
    base_candidates: dict[str, Candidate],
    data: ScanDataModule,
    test_sets: EvaluationSets,
    refitted: dict[str, dict[Any, dict[str, Candidate]]],
) -> list[MethodRun]:
    """Build the runs. `refitted` maps each refitted label to the candidates at each value."""
    runs = []
    for label, candidate in base_candidates.items():
        if label in refitted:
            runs += [
                MethodRun(
                    label, refitted[label][value][label], item.data, f"{label}/{item.name}", [item]
                )
                for value, item in test_sets.items()
            ]
        else:
            runs.append(MethodRun(label, candidate, data, label, list(test_sets.values())))
    return runs


def _build_test_sets(setting: str, data_by_value: dict[Any, ScanDataModule]) -> EvaluationSets:
    return {
        value: EvaluationSet(f"{setting}-{value}", data, has_figures=index == 0)
        for index, (value, data) in enumerate(data_by_value.items())
    }


def _replace_task_setting(task: Task, setting: str, value: Any) -> Task:
    vary = {key: choices for key, choices in task.vary.items() if key != setting}
    return build_task(task.name, asdict(task) | {setting: value, "vary": vary})


def _limit_training_subjects(data: ScanDataModule, count: Any) -> ScanDataModule:
    """Keep the first `count` training subjects, so that the subsets are nested."""
    if count not in range(1, (max_count := len(data.split.train)) + 1):
        raise InputError(
            f"sweep.train_subjects takes 1 to {max_count} on these data, and not {count}."
        )
    return data.with_split(replace(data.split, train=data.split.train[: int(count)]))


def _build_shifted_test_sets(setting: str, values: Any, data: ScanDataModule) -> EvaluationSets:
    """Build test sets with a distribution shift that training and tuning do not see."""
    if setting == "anatomy":
        data_by_anatomy = {name: data.with_test_path(str(path)) for name, path in values.items()}
        return _build_test_sets(setting, {"as_trained": data} | data_by_anatomy)
    if setting != "lesion":
        tasks = {value: _replace_task_setting(data.task, setting, value) for value in values}
        return _build_test_sets(
            setting, {value: data.with_task(task) for value, task in tasks.items()}
        )
    if not all(isinstance(value, int | float) and 0 < abs(value) <= 1 for value in values):
        raise InputError(
            f"sweep.test.lesion={values} must be fractions of the range, such as [0.02,0.05]."
        )
    test_sets = _build_test_sets(setting, dict.fromkeys(values, data))
    return {
        value: test_set._replace(lesion_contrast=value) for value, test_set in test_sets.items()
    }


def _parse_sweep(config: object) -> tuple[str, str, Any]:
    """Return the group (`test`, `method` or empty), the setting and its values."""
    group = ""
    if isinstance(config, dict) and config.keys() in ({"test"}, {"method"}):
        ((group, config),) = config.items()
    if isinstance(config, dict) and len(config) == 1:
        ((setting, values),) = config.items()
        if (group, setting) == ("test", "anatomy"):
            if isinstance(values, dict) and all(str(name).isidentifier() for name in values):
                return group, setting, values
            raise InputError(
                "sweep.test.anatomy takes directories, as in sweep.test.anatomy.legs=DIR."
            )
        is_flat_list = isinstance(values, list) and not any(
            isinstance(v, list | dict) for v in values
        )
        if is_flat_list and values:
            is_numeric = all(isinstance(value, int | float) for value in values)
            return (
                group,
                setting,
                sorted(set(values)) if is_numeric else list(dict.fromkeys(values)),
            )
    raise InputError("sweep needs one setting and a list of values, as in sweep.scale=[2,3].")
