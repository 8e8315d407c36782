"""Runs a server as its description says."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pinfer_tune.measure.speed import RuntimeMeasured
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.launch import Filler, Launch, placeholders, reference
from pinfer_tune.system import worker
from pinfer_tune.system.errors import InputError
from pinfer_tune.targets.external.connection import Api
from pinfer_tune.targets.external.described import DescribedProgram
from pinfer_tune.targets.external.description import Description, read_description, strings_of
from pinfer_tune.targets.external.driver import Plan, Timing, drive
from pinfer_tune.targets.external.knobs import Values
from pinfer_tune.targets.external.planner import Planner
from pinfer_tune.targets.external.program import Job
from pinfer_tune.targets.external.scratch import scratch_folder
from pinfer_tune.targets.external.server import PORT, SOCKET, Server, serving
from pinfer_tune.targets.external.watching import Bounds, Ended

_TRUTHS = {"true": True, "false": False}


def _time(server: Server, bounds: Bounds, plan: Plan) -> tuple[Timing, Ended]:
    with serving(server, bounds) as connection:
        timing, child = drive(connection, plan), connection.child
        stdout, stderr = child.outputs()
    return timing, Ended(stdout, stderr, child.peak_rss_bytes, child.secrets)


def open_described(path: Path, job: Job) -> DescribedProgram:
    kind = DescribedServer if read_description(path).server else DescribedProgram
    return kind(path, job)


class DescribedServer(DescribedProgram):
    def _accept(self, path: Path) -> None:
        assert self._file.server
        self._table = self._file.server
        self._planner = Planner(self.name, self._job, self._job.context)

    @property
    def timed_workload(self) -> Workload:
        return self._planner.workload

    def _withheld(self, shown: Description) -> Description:
        table, withholder = self._table, self._withholder
        changes = {
            "setup": table.setup and withholder.command(table.setup),
            "files": {name: withholder.file(lines) for name, lines in table.files.items()},
            "environment": withholder.environment(table.environment),
            "headers": withholder.environment(table.headers),
            "request": self._withheld_field(table.request),
        }
        server = table.model_copy(update=changes)
        return super()._withheld(shown).model_copy(update={"server": server})

    def _withheld_field(self, field: Any, name: str = "") -> Any:
        if isinstance(field, dict):
            return {key: self._withheld_field(inner, key) for key, inner in field.items()}
        if isinstance(field, list):
            return [self._withheld_field(inner, name) for inner in field]
        return self._withholder.argument(field, f"--{name}") if isinstance(field, str) else field

    @cached_property
    def _scratch(self) -> str:
        """It lasts from run to run, so a server that copies the model does so once."""
        return scratch_folder(self)

    def _field(self, field: Any, values: Values, fill: Filler) -> Any:
        """A placeholder that stands alone keeps its type, as a number or a truth."""
        if isinstance(field, dict):
            return {
                name: self._field(inner, values, fill)
                for name, inner in field.items()
                if isinstance(inner, dict) or self._is_set(strings_of(inner), values)
            }
        if isinstance(field, list):
            return [self._field(inner, values, fill) for inner in field]
        if not isinstance(field, str):
            return field
        if field == f"{{{field[1:-1]}}}" and field[1:-1] in fill.known:
            value = fill.known[field[1:-1]]
            return _TRUTHS.get(value, value) if isinstance(value, str) else value
        return fill(field)

    def _lines(
        self, files: Mapping[str, list[str]], values: Values, fill: Filler
    ) -> dict[str, list[str]]:
        return {
            name: [fill(line) for line in lines if self._is_set([line], values)]
            for name, lines in files.items()
        }

    def _server(self, values: Values, variable: Callable[[str], str]) -> Server:
        file, table = self._file, self._table
        own = {"port": PORT, "socket": SOCKET, "scratch": self._scratch}
        given = {**values, **own, "model": self._job.model or ""}
        fill = self._filler(given, variable)
        headers = {name: fill(value) for name, value in table.headers.items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise InputError(f"the header {name} may hold only printable ASCII")
        return Server(
            self._launch(file.command, file.environment | table.environment, given, variable),
            Api(table.endpoint, self._field(table.request, given, fill), headers),
            table.health,
            self._launch(table.setup, {}, given, variable).command if table.setup else (),
            {
                Path(self._scratch, name): "".join(f"{line}\n" for line in lines)
                for name, lines in self._lines(table.files, given, fill).items()
            },
        )

    def _measure(
        self, values: Values, bounds: Bounds, *, confirming: bool
    ) -> tuple[RuntimeMeasured, Ended]:
        plan, bounds = self._planner.plan(bounds, confirming=confirming)
        server = self._server(values, self._variables().__getitem__)
        timing, ended = worker.call(partial(_time, server, self._bounds(bounds), plan))
        return self._planner.record(plan, timing, ended.peak_rss_bytes), ended

    def launch_notes(self, values: Values) -> Iterator[str]:
        yield from super().launch_notes(values)
        table, given = self._shown.server, self._example(values)
        assert table
        fill = self._filler(given, reference)
        for name, lines in self._lines(table.files, given, fill).items():
            writing = Launch(("printf", r"%s\n", *"\n".join(lines).split("\n")))
            yield f"Before the launch, write its {name}: {writing} > {name}"
        if table.setup:
            yield f"Once it is up, run: {self._launch(table.setup, {}, given, reference)}"
        tuned = {
            name: field
            for name, field in table.request.items()
            if any(values.keys() & placeholders(text) for text in strings_of(field))
        }
        if fields := self._field(tuned, given, fill):
            yield f"Send these fields with each request: {json.dumps(fields)}"
        yield from self._planner.notes
