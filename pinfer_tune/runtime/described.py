"""Runs a program as its description says."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pinfer_tune.cores import usable_cores
from pinfer_tune.errors import InputError, RunError, WrongAnswerError
from pinfer_tune.measure.reading import Reading
from pinfer_tune.measure.speed import RuntimeMeasured
from pinfer_tune.memo import digest, file_digest
from pinfer_tune.runtime.constraints import Constraint
from pinfer_tune.runtime.description import Command, placeholders, read_description
from pinfer_tune.runtime.knobs import UNSET, Knob, Values
from pinfer_tune.runtime.launch import Launch, find_program
from pinfer_tune.runtime.program import Job, Program, Quality
from pinfer_tune.runtime.watching import Bounds, Ended, last_words, run_to_end

_PROMPT_CHARS = 400


def _read(reading: Reading, ended: Ended) -> float:
    try:
        return reading.read(ended.stdout, ended.stderr)
    except RunError as error:
        raise RunError(f"{error}; it ends: {last_words(ended.stdout, ended.stderr)}") from error


class DescribedProgram(Program):
    def __init__(self, path: Path, job: Job) -> None:
        self._file = file = read_description(path)
        self._job, self._folder = job, path.absolute().parent
        self.name, self.first_run_s = file.name or path.stem, file.timeout
        self._given: Values = {"context": job.context, "cores": usable_cores()}
        if job.objective != "speed":
            raise InputError(f"{path.name} reads a speed, so the objective must be speed")
        if not job.model and "model" in file.used(*file.commands()):
            raise InputError(f"{path.name} needs a MODEL")
        try:
            names = [*file.knobs, *self._given]
            self._constraints = [Constraint(text, names) for text in file.constraints]
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        self.knobs = [self._guarded(table.knob(name)) for name, table in file.knobs.items()]
        self._programs = {first[0]: self._find(first[0]) for first, *_ in file.commands()}
        self.path = self._programs[file.command[0][0]]
        self.version = digest(file.model_dump(), self._digests())
        self._baseline: Values = {}  # what a max_ratio is relative to
        self._references: dict[tuple[str, str], float] = {}  # its figures, by limit and text
        # Inherited, a variable would stand in for its knob wherever that is unset.
        knobs = file.knobs.keys()
        variables = [name for name, one in file.environment.items() if knobs & placeholders(one)]
        self._hidden = tuple(f"{name}=" for name in variables)
        if inherited := ", ".join(name for name in variables if name in os.environ):
            self.notes = [f"It was measured without your {inherited}, which a launch may inherit."]

    def _guarded(self, knob: Knob) -> Knob:
        if knob.lossy and (self._job.max_kl == 0 or not self._file.limits):
            return replace(knob, idle="since they are lossy, unless --set gives a range")
        return knob

    def _find(self, template: str) -> str:
        name = template.format(folder=self._folder)
        return find_program(str(self._folder / name) if "/" in name else name, self._job.folder)

    def _digests(self) -> list[str]:
        """Of the program, and of the files that its command names: it may be an interpreter."""
        words = (word for group in self._file.command for word in group)
        fixed = [w.format(folder=self._folder) for w in words if {"folder"} >= {*placeholders(w)}]
        files = filter(os.path.isfile, (self.path, *fixed))  # Path's raises for long names
        return [file_digest(Path(file)) for file in files]

    def allows(self, values: Values) -> bool:
        return all(one.holds({**values, **self._given}) for one in self._constraints)

    def _launch(self, command: Command, values: Values, prompt: str, text_file: str) -> Launch:
        known = {**values, **self._given, "model": self._job.model, "folder": self._folder}
        known |= {"prompt": prompt, "text_file": text_file}

        def is_set(templates: Iterable[str]) -> bool:
            return all(values.get(name) != UNSET for one in templates for name in placeholders(one))

        words = [word.format_map(known) for group in command if is_set(group) for word in group]
        variables = self._file.environment.items()
        return Launch(
            (self._programs[command[0][0]], *words[1:]),
            {name: value.format_map(known) for name, value in variables if is_set([value])},
        )

    def _execute(self, command: Command, values: Values, bounds: Bounds, text: str) -> Ended:
        with TemporaryDirectory() as folder:
            file = Path(folder, "text.txt")
            file.write_text(text, encoding="utf-8")
            prompt = text[: min(_PROMPT_CHARS, self._job.context // 2)].lstrip("-")
            launch = self._launch(command, values, prompt, str(file))
            timeout_s = min(bounds.timeout_s, self.first_run_s)
            return run_to_end(launch, replace(bounds, timeout_s=timeout_s, hidden=self._hidden))

    def _reference(self, name: str, values: Values, text: str, figure: float) -> float:
        """The default's figure on the same text, without any loss that --set has put in it."""
        lossless = {knob.name: knob.default for knob in self.knobs if knob.lossy}
        self._baseline = self._baseline or {**values, **lossless}
        if (name, text) not in self._references and values != self._baseline:
            limit = self._file.limits[name]
            command, bounds = limit.command or self._file.command, Bounds(self.first_run_s)
            figure = _read(limit, self._execute(command, self._baseline, bounds, text))
        return self._references.setdefault((name, text), figure)

    def _held(self, name: str, values: Values, text: str, ended: Ended) -> float:
        limit = self._file.limits[name]
        figure = _read(limit, ended)
        default = self._reference(name, values, text, figure) if limit.max_ratio else figure
        if excess := limit.excess(figure, default):
            raise WrongAnswerError(f"its {name} is {figure:g}, {excess}")
        return figure

    def run(self, values: Values, bounds: Bounds, *, confirming: bool) -> RuntimeMeasured:
        file, texts = self._file, self._job.texts
        text = texts.evaluation if confirming else texts.calibration
        ended = self._execute(file.command, values, bounds, text)
        if (figure := _read(file.speed, ended)) <= 0:
            raise RunError(f"it gave a speed of {figure:g} {file.speed.unit}")
        figures = {
            name: self._held(name, values, text, ended)
            for name, limit in file.limits.items()
            if not limit.command
        }
        speed = file.speed.tokens_per_s(figure)
        return RuntimeMeasured(
            tokens_per_s=speed, peak_rss_bytes=ended.peak_rss_bytes, figures=figures
        )

    def check(self, values: Values, bounds: Bounds) -> Quality:
        text = self._job.texts.calibration
        figures = {
            name: self._held(name, values, text, self._execute(limit.command, values, bounds, text))
            for name, limit in self._file.limits.items()
            if limit.command
        }
        return Quality(figures=figures)

    def launch(self, values: Values) -> Launch:
        command = self._file.launch or self._file.command
        return self._launch(command, values, "Once upon a time", "text.txt")
