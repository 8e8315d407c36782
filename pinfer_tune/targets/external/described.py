"""Runs a program as its description says."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pinfer_tune.measure.reading import Reading
from pinfer_tune.measure.speed import RuntimeMeasured
from pinfer_tune.results.launch import (
    Filler,
    Launch,
    escaped,
    find_program,
    placeholders,
    reference,
)
from pinfer_tune.results.withholding import Withholder
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.errors import InputError, RunError, WrongAnswerError
from pinfer_tune.system.memo import digest, file_digest
from pinfer_tune.system.passwords import is_key_like, masked_model, masked_output
from pinfer_tune.targets.external.constraints import Constraint
from pinfer_tune.targets.external.description import Command, Description, read_description
from pinfer_tune.targets.external.knobs import UNSET, Knob, Values, lossy_changes
from pinfer_tune.targets.external.program import Job, Program, Quality, TakesNoWorkloadError
from pinfer_tune.targets.external.watching import (
    Bounds,
    Ended,
    QuotingError,
    last_words,
    run_to_end,
)

_PROMPT_CHARS = 400
_EXAMPLE_TEXT = {"prompt": "Once upon a time", "text_file": "text.txt"}  # for a launch
_EXAMPLE_PLACES: Values = {"port": 8000, "socket": "server.sock", "scratch": "."}


def _read(reading: Reading, ended: Ended) -> float:
    try:
        return reading.read(ended.stdout, ended.stderr)
    except RunError as error:
        cause = masked_output(str(error), ended.secrets)
        end = last_words(ended.stdout, ended.stderr, secrets=ended.secrets)
        raise QuotingError("it gave no figure", f"{cause}; it ends: {end}") from None


class DescribedProgram(Program):
    def __init__(self, path: Path, job: Job) -> None:
        self._file = file = read_description(path)
        self._job, self._folder = job, path.absolute().parent
        self.name, self.first_run_s = file.name or path.stem, file.timeout
        self._given = {"context": job.context, "cores": usable_cores()}
        if file.server:
            self._given |= {"clients": job.clients, "total_context": job.clients * job.context}
        self._accept(path)
        if not job.model and "model" in file.used(*file.commands()):
            raise InputError(f"{path.name} needs a MODEL")
        try:
            names = [*file.knobs, *self._given]
            self._constraints = [Constraint(text, names) for text in file.constraints]
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        self.knobs = [
            self._idle_if_unlimited(table.knob(name, job)) for name, table in file.knobs.items()
        ]
        self._programs = {first[0]: self._find(first[0]) for first, *_ in file.commands()}
        self.path = self._programs[file.command[0][0]]
        self._withhold()
        self.version = self._version()
        self._baseline: Values = {}  # what a max_ratio is relative to
        self._references: dict[tuple[str, str], float] = {}  # its figures, by limit and text
        # Inherited, a variable would stand in for its knob wherever that is unset.
        knobs = file.knobs.keys()
        variables = [name for name, one in file.environment.items() if knobs & placeholders(one)]
        starts = file.server.hide if file.server else []
        self._hidden = (*(f"{name}=" for name in variables), *starts)
        self.notes = list(file.notes)
        hidden = sorted(name for name in os.environ if f"{name}=".startswith(self._hidden))
        if inherited := ", ".join(hidden):
            self.notes += [f"It was measured without your {inherited}, which a launch may inherit."]
        anything = dict.fromkeys(file.knobs, "on")  # so that no group of arguments is left out
        self.notes += self._withholder.notes(self.launch(anything).variables)

    def _accept(self, path: Path) -> None:
        """Checks that the job is one that it can measure."""
        if self._job.workload:
            raise TakesNoWorkloadError(
                f"{path.name} describes a program that prints its own speed, "
                "and only a server can be sent a workload"
            )
        if self._job.objective != "speed":
            raise InputError(f"{path.name} reads a speed, so the objective must be speed")

    def _withhold(self) -> None:
        """Makes a copy of the file that can be shown, with references in place of its secrets."""
        file, model = self._file, self._job.model or ""
        self._withholder = withholder = Withholder(file.variables(*file.commands()))
        # What the launch needs comes first, so that it gets the plainest names.
        environment = withholder.environment(file.environment)
        launch = withholder.command(file.launch or file.command)
        self._shown_model = model
        if masked_model(model) != model:
            self._shown_model = Filler({}, reference)(withholder.argument(escaped(model)))
        limits = {
            name: limit.model_copy(update={"command": withholder.command(limit.command)})
            for name, limit in file.limits.items()
            if limit.command
        }
        changes = {"environment": environment, "launch": launch, "limits": file.limits | limits}
        self._shown = self._withheld(file.model_copy(update=changes))

    def _withheld(self, shown: Description) -> Description:
        """The rest of the copy: what only a measured run uses."""
        return shown.model_copy(update={"command": self._withholder.command(shown.command)})

    def _version(self) -> str:
        """Keys are left out: they change no speed, and a digest could reveal a weak one."""
        withheld = self._withholder.values.items()
        settings = {name: value for name, value in withheld if not is_key_like(name)}
        return digest(self._shown.model_dump(), settings, self._digests())

    def _idle_if_unlimited(self, knob: Knob) -> Knob:
        if knob.lossy and not self._file.limits:
            return replace(knob, idle="since they are lossy, unless --set gives a range")
        if knob.lossy and self._job.max_kl == 0:
            return replace(knob, idle="since they are lossy, unless --max-kl is above 0")
        return knob

    def _find(self, template: str) -> str:
        name = template.format(folder=self._folder)
        return find_program(str(self._folder / name) if "/" in name else name, self._job.folder)

    def _digests(self) -> list[str]:
        """Digests of the program, which may be an interpreter, and the files in its command."""
        words = (word for group in self._file.command for word in group)
        fixed = [w.format(folder=self._folder) for w in words if {"folder"} >= {*placeholders(w)}]
        files = filter(os.path.isfile, (self.path, *fixed))  # Path's raises for long names
        return [file_digest(Path(file)) for file in files]

    def allows(self, values: Values) -> bool:
        return all(one.holds({**values, **self._given}) for one in self._constraints)

    def _filler(self, values: Values, variable: Callable[[str], str]) -> Filler:
        spelt = {name: table.spelt(values[name]) for name, table in self._file.knobs.items()}
        known = {**_EXAMPLE_PLACES, **values, **spelt, **self._given, "folder": str(self._folder)}
        return Filler(known, variable)

    def _is_set(self, templates: Iterable[str], values: Values) -> bool:
        knobs = self._file.knobs
        named = {name for template in templates for name in placeholders(template)}
        return all(knobs[name].spelt(values[name]) != UNSET for name in named & knobs.keys())

    def _launch(
        self,
        command: Command,
        environment: Mapping[str, str],
        values: Values,
        variable: Callable[[str], str],
    ) -> Launch:
        """`values` has the knobs, the model and the text."""
        fill = self._filler(values, variable)
        words = [fill(word) for group in command if self._is_set(group, values) for word in group]
        return Launch(
            (self._programs[command[0][0]], *words[1:]),
            {
                name: fill(text)
                for name, text in environment.items()
                if self._is_set([text], values)
            },
        )

    def _variables(self) -> dict[str, str]:
        """The user's variables that any run needs, so that a missing one stops the first run."""
        file = self._file
        limits = filter(None, (limit.command for limit in file.limits.values()))
        names = file.variables(*file.measured_commands(), *limits)
        if missing := [name for name in names if name not in os.environ]:
            raise InputError(f"{self.name} needs the variable {missing[0]}, which is not set")
        return {name: os.environ[name] for name in names}

    def _bounds(self, bounds: Bounds) -> Bounds:
        return replace(
            bounds,
            timeout_s=min(bounds.timeout_s, self.first_run_s),
            hidden=self._hidden,
            secrets=(*self._variables().values(), *self._withholder.values.values()),
        )

    def _execute(self, command: Command, values: Values, bounds: Bounds, text: str) -> Ended:
        variables, bounds = self._variables(), self._bounds(bounds)
        with TemporaryDirectory() as folder:
            file = Path(folder, "text.txt")
            file.write_text(text, encoding="utf-8")
            prompt = text[: min(_PROMPT_CHARS, self._job.context // 2)].lstrip("-")
            given = {"model": self._job.model or "", "prompt": prompt, "text_file": str(file)}
            launch = self._launch(
                command, self._file.environment, {**values, **given}, variables.__getitem__
            )
            return run_to_end(launch, bounds)

    def _reference(self, name: str, values: Values, text: str, figure: float) -> float:
        """The default's figure on the same text, without any loss that --set has put in it."""
        lossless = {knob.name: knob.default for knob in self.knobs if knob.lossy}
        self._baseline = self._baseline or {**values, **lossless}
        if (name, text) not in self._references and values != self._baseline:
            limit = self._file.limits[name]
            bounds = Bounds(self.first_run_s)
            if limit.command:
                ended = self._execute(limit.command, self._baseline, bounds, text)
            else:
                confirming = text == self._job.texts.evaluation
                _, ended = self._measure(self._baseline, bounds, confirming=confirming)
            figure = _read(limit, ended)
        return self._references.setdefault((name, text), figure)

    def _within_limit(self, name: str, values: Values, text: str, ended: Ended) -> float:
        limit = self._file.limits[name]
        figure = _read(limit, ended)
        default = self._reference(name, values, text, figure) if limit.max_ratio else figure
        if excess := limit.excess(figure, default):
            raise WrongAnswerError(f"its {name} is {figure:g}, {excess}")
        return figure

    def _text(self, *, confirming: bool) -> str:
        return self._job.texts.evaluation if confirming else self._job.texts.calibration

    def _measure(
        self, values: Values, bounds: Bounds, *, confirming: bool
    ) -> tuple[RuntimeMeasured, Ended]:
        speed = self._file.speed
        assert speed
        ended = self._execute(self._file.command, values, bounds, self._text(confirming=confirming))
        if (figure := _read(speed, ended)) <= 0:
            raise RunError(f"it gave a speed of {figure:g} {speed.unit}")
        rate = speed.tokens_per_s(figure)
        return RuntimeMeasured(tokens_per_s=rate, peak_rss_bytes=ended.peak_rss_bytes), ended

    def run(self, values: Values, bounds: Bounds, *, confirming: bool) -> RuntimeMeasured:
        measured, ended = self._measure(values, bounds, confirming=confirming)
        figures = {
            name: self._within_limit(name, values, self._text(confirming=confirming), ended)
            for name, limit in self._file.limits.items()
            if not limit.command
        }
        return measured.model_copy(update={"figures": figures})

    def check(self, values: Values, bounds: Bounds) -> Quality:
        text = self._job.texts.calibration
        figures = {
            name: self._within_limit(
                name, values, text, self._execute(limit.command, values, bounds, text)
            )
            for name, limit in self._file.limits.items()
            if limit.command
        }
        return Quality(figures=figures)

    def _example(self, values: Values) -> Values:
        return {**values, **_EXAMPLE_TEXT, "model": self._shown_model}

    def launch(self, values: Values) -> Launch:
        shown, given = self._shown, self._example(values)
        return self._launch(shown.launch or shown.command, shown.environment, given, reference)

    def launch_notes(self, values: Values) -> Iterator[str]:
        """What else the user must know or do, to deploy these values."""
        lossy = lossy_changes(self.knobs, values)
        if lossy and not self._file.limits:
            yield f"Warning: the loss of quality from {', '.join(lossy)} was not measured."
