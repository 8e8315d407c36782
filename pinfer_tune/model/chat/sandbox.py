"""Jinja as transformers sets it up for chat templates, with every step counted by a Meter.

A template comes with the checkpoint. Jinja's own sandbox keeps it away from Python, but lets it
take any memory and time. A child process could be limited by the kernel, but would cost the model
over 20 MiB of its budget.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial, wraps
from itertools import islice
from types import BuiltinFunctionType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, markup_join
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace, generate_lorem_ipsum
from jinja2.visitor import NodeTransformer

from pinfer_tune.model.chat.costs import largest_width
from pinfer_tune.model.chat.meter import LimitError, MemoryLimitError, Meter
from pinfer_tune.system.units import MIB, format_size

_MAX_CALL_DEPTH = 64
_MAX_CHARACTERS = 1_000_000
_MAX_LEXEMES = 50_000  # names, operators and stretches of text
# The most that each stage of compiling was seen to take, with a margin.
_LEXING_BYTES_PER_CHARACTER = 48
_PARSING_BYTES_PER_LEXEME = 512
_COMPILING_BYTES_PER_PYTHON_TOKEN = 600
_PYTHON_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|\w+|\S""")
_DATA_TYPES = (str, bytes, int, float, complex, list, tuple, dict, set, range)


class _GenerationTag(Extension):
    """`{% generation %}` marks an assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)  # what is set inside does not outlast it


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its attributes can grow after it was measured


class _Dict:
    """Stands in for `dict`, whose `update` would let a template grow a measured value."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *args: Any, **items: Any) -> dict[Any, Any]:
        return dict(*args, **items)


def _raise_exception(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _strftime_now(format: str) -> str:
    if len(format) > 256 or largest_width(format) > 9999:
        raise LimitError("asks for a date that is too long")
    return datetime.now().strftime(format)


def _filtered(step: str, value: nodes.Expr, *others: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, step, list(others), [], None, None, lineno=value.lineno)


class _AddMetering(NodeTransformer):
    """Wraps in metering filters the steps for which Jinja's environment has no hook."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = self.generic_visit(node)
        match node:
            case nodes.Include() | nodes.Import() | nodes.FromImport() | nodes.Extends():
                raise TemplateError("it needs another template")
            case nodes.Block(scoped=True):  # its code grows with every variable around it
                raise TemplateError("it has a scoped block")
            case nodes.Output():
                node.nodes = [_filtered("<output>", part) for part in node.nodes]
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_filtered("<track>", nodes.Const(None))))
                if node.test:  # `loop.length` makes a list of the items that pass it
                    names = [node.target, *node.target.find_all(nodes.Name)]
                    items = [nodes.Name(n.name, "load") for n in names if isinstance(n, nodes.Name)]
                    node.test = nodes.And(_filtered("<track>", nodes.List(items)), node.test)
            case nodes.Call() | nodes.Filter() | nodes.Test() if node.dyn_args:
                node.dyn_args = _filtered("list", node.dyn_args)
            case nodes.Concat():
                return _filtered("~", *node.nodes)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Compare():
                return _filtered("<track>", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _filtered("<track>", node)
        return node


class _SizeCheckingFormatter(SandboxedFormatter):
    """Checks each field of a `str.format` before it is made."""

    def __init__(self, sandbox: "Sandbox") -> None:
        super().__init__(sandbox)
        self._meter, self._size = sandbox.meter, 0.0

    def format_field(self, value: object, format_spec: str) -> Any:
        self._size += self._meter.size(value) + largest_width(format_spec)
        self._meter.check_size(self._size)
        return super().format_field(value, format_spec)


class Sandbox(ImmutableSandboxedEnvironment):
    """It compiles or renders one template at a time."""

    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)
    meter: Meter

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, loopcontrols],
            optimized=False,  # or constant expressions would be computed while compiling
        )
        self._call_depth = 0
        self.concat = lambda pieces: self.meter.join(pieces)  # type: ignore[method-assign]
        self.globals |= {
            "dict": _Dict(),
            "namespace": _Namespace,
            "raise_exception": _raise_exception,
            "strftime_now": _strftime_now,
        }
        self.filters |= {"tojson": self._to_json, "~": self._concatenate}
        for table in (self.filters, self.tests):
            table.update({name: self._metered(name, one) for name, one in table.items()})
        # Jinja does not call a filter that takes the context while it compiles.
        self.filters["<track>"] = pass_context(lambda _, value: self.meter.track(value))
        self.filters["<output>"] = pass_context(lambda _, value: self.meter.track_output(value))

    def compile_within(self, source: str, memory_bytes: int) -> Template:
        """Before each stage, estimates its memory from the output of the stage before."""

        def check_memory(size_bytes: int) -> None:
            if size_bytes > memory_bytes:
                raise MemoryLimitError(f"is too large to compile in {format_size(memory_bytes)}")

        if len(source) > _MAX_CHARACTERS:
            raise LimitError(f"has more than {_MAX_CHARACTERS} characters")
        check_memory(text_bytes := len(source) * _LEXING_BYTES_PER_CHARACTER)
        kinds = (kind for _, kind, _ in self.lex(source) if kind != "whitespace")
        if (lexemes := sum(1 for _ in islice(kinds, _MAX_LEXEMES + 1))) > _MAX_LEXEMES:
            raise LimitError(f"has more than {_MAX_LEXEMES} names and operators")
        check_memory(text_bytes + lexemes * _PARSING_BYTES_PER_LEXEME)
        with self._metering(min(memory_bytes, MIB)):  # `{% autoescape %}` computes its argument
            tree = _AddMetering().visit(self.parse(source)).set_environment(self)
            code = self.compile(tree, raw=True)  # type: ignore[call-overload]
        del tree
        tokens = sum(1 for _ in _PYTHON_TOKEN.finditer(code))
        check_memory(text_bytes + tokens * _COMPILING_BYTES_PER_PYTHON_TOKEN)
        return Template.from_code(self, compile(code, "<template>", "exec"), self.globals)

    def render_within(
        self, template: Template, variables: Mapping[str, object], memory_bytes: int
    ) -> str:
        with self._metering(memory_bytes):
            return template.render(self.meter.track(variables))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return self.meter.track(super().getitem(obj, argument))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        self.meter.check_operation(operator, [left, right], {})
        return self.meter.run(self.binop_table[operator], [left, right], {})

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        scope = {name: options.pop(name) for name in ("_loop_vars", "_block_vars") & options.keys()}
        if self._call_depth == _MAX_CALL_DEPTH:
            raise LimitError(f"nests calls more than {_MAX_CALL_DEPTH} deep")
        given = self._checked_arguments(function, list(args), options)
        self._call_depth += 1
        try:
            return self.meter.run(partial(super().call, context, function, **scope), given, options)
        finally:
            self._call_depth -= 1

    def _checked_arguments(self, function: Any, args: list[Any], options: Any) -> list[Any]:
        """A macro meters itself, but a method of a text, a number or a list does not."""
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
        if isinstance(owner, str) and name in ("format", "format_map"):
            named = args[0] if name == "format_map" and args else options
            _SizeCheckingFormatter(self).vformat(str(owner), args, named)
        elif isinstance(owner, _DATA_TYPES) and name == "join":
            self.meter.check_operation(
                name, operands := [*args, owner], options
            )  # as the filter takes them
            return operands[:-1]
        elif isinstance(owner, _DATA_TYPES):
            self.meter.check_operation(name, operands := [owner, *args], options)
            return operands[1:]
        elif isinstance(method, BuiltinFunctionType) or function is generate_lorem_ipsum:
            self.meter.check_operation(name, args, options)
        return args

    @contextmanager
    def _metering(self, memory_bytes: int) -> Iterator[None]:
        self.meter = Meter(memory_bytes)
        with closing(self.meter):
            yield

    def _metered(self, name: str, function: Any) -> Callable[..., Any]:
        passed = int(hasattr(function, "jinja_pass_arg"))  # 1 if Jinja passes its context first

        @wraps(function)
        def metered(*args: Any, **options: Any) -> Any:
            self.meter.check_operation(name, operands := list(args[passed:]), options)
            return self.meter.run(partial(function, *args[:passed]), operands, options)

        return metered

    @pass_context
    def _concatenate(self, context: Context, *parts: object) -> str:
        return markup_join(parts) if context.eval_ctx.autoescape else "".join(map(str, parts))

    def _to_json(
        self,
        value: object,
        ensure_ascii: bool = False,
        indent: int | str | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """With transformers' options. Jinja's own filter escapes for HTML."""
        encoder = json.JSONEncoder(
            ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )
        return "".join(self.meter.track_items(encoder.iterencode(value)))
