"""Evaluation of annotations, one at a time: any other may name a type that only checkers see."""

import builtins
import inspect
import re
import sys
from annotationlib import Format, ForwardRef, call_evaluate_function
from collections.abc import Iterator, Mapping
from types import FrameType, SimpleNamespace
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from agentloop.nodes.callables import CallableLayers

_MAX_ALIAS_DEPTH = 32


class AnnotationScope:
    """The names that the annotations of a function can refer to."""

    def __init__(self, function: CallableLayers) -> None:
        source = function.source
        module = sys.modules.get(getattr(source, "__module__", ""))
        self.globals: dict[str, Any] = getattr(source, "__globals__", vars(module or builtins))
        self.locals: dict[str, Any] = {}
        instances = [layer.__self__ for layer in function.layers if inspect.ismethod(layer)]
        classes = [c for i in instances for c in (i if inspect.isclass(i) else type(i)).__mro__]
        for owner in reversed(classes):
            self._add_class_attributes(vars(owner))
        for frame in reversed(list(iter_enclosing_frames(source))):
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                self.locals.update(frame.f_locals)
            else:
                self._add_class_attributes(frame.f_locals)
        if inspect.isfunction(source):
            self.locals.update(_iter_closure_variables(source))
        self.locals.update((p.__name__, p) for p in getattr(source, "__type_params__", ()))

    def evaluate_annotation(self, annotation: Any) -> Any:
        """Resolve all forward references in `annotation`, or raise."""
        holder = SimpleNamespace(__annotations__={"value": annotation})
        return get_type_hints(holder, self.globals, self.locals, include_extras=True)["value"]

    def refers_to_class(self, annotation: Any, target: type) -> bool:
        """Return whether `annotation` is `target`, or an alias or a union that includes it."""
        pattern = rf"(?:[\w.]*\b(?:Optional|Annotated)\[|None \| )*[\w.]*\b{target.__name__}\b"
        return any(
            re.match(pattern, part.__forward_arg__)
            if isinstance(part, ForwardRef)
            else target in getattr(get_origin(part) or part, "__mro__", ())
            for part in self._iter_parts(annotation, {})
        )

    def find_description(self, annotation: Any) -> str | None:
        """Return the last string or `Doc` in the outermost `Annotated` that has one."""
        for part in self._iter_parts(annotation, {}):
            for item in reversed(part.__metadata__ if get_origin(part) is Annotated else ()):
                if isinstance(text := getattr(item, "documentation", item), str):
                    return inspect.cleandoc(text)
        return None

    def _iter_parts(
        self, annotation: Any, type_arguments: Mapping[Any, Any], depth: int = 0
    ) -> Iterator[Any]:
        """Yield `annotation`, and what its aliases, unions and `Annotated` forms contain."""
        if isinstance(annotation, str):
            annotation = ForwardRef(annotation)
        if isinstance(annotation, ForwardRef):
            annotation = annotation.evaluate(
                globals=self.globals, locals=self.locals, format=Format.FORWARDREF
            )
        yield annotation
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        parts: list[Any] = []
        if isinstance(annotation, str):  # a quoted annotation under `from __future__`
            parts = [annotation]
        elif isinstance(annotation, TypeVar):
            parts = [type_arguments[annotation]] if annotation in type_arguments else []
        elif origin is Annotated or origin is Union:
            parts = list(arguments[:1] if origin is Annotated else arguments)
        elif evaluate_value := getattr(origin, "evaluate_value", None):
            parts = [call_evaluate_function(evaluate_value, Format.FORWARDREF)]
            values = (type_arguments.get(a, a) if isinstance(a, TypeVar) else a for a in arguments)
            new_arguments = dict(zip(origin.__type_params__, values, strict=False))
            type_arguments = {**type_arguments, **new_arguments}
        for part in parts if depth < _MAX_ALIAS_DEPTH else ():
            yield from self._iter_parts(part, type_arguments, depth + 1)

    def _add_class_attributes(self, attributes: Mapping[str, Any]) -> None:
        """An attribute hides no global name, because a method may be named `list` or `date`."""
        for name, value in attributes.items():
            if name not in self.globals and name not in vars(builtins):
                self.locals[name] = value
        if isinstance(type_parameters := attributes.get("__type_params__"), tuple):
            self.locals.update((parameter.__name__, parameter) for parameter in type_parameters)


def iter_enclosing_frames(function: Any) -> Iterator[FrameType]:
    """Yield the running functions and class bodies that define `function`, innermost first."""
    frame = inspect.currentframe() if inspect.isfunction(function) else None
    while frame is not None:
        if frame.f_globals is function.__globals__ and function.__code__.co_qualname.startswith(
            f"{frame.f_code.co_qualname}."
        ):
            yield frame
        frame = frame.f_back


def _iter_closure_variables(function: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # the variable is not assigned yet
            continue
