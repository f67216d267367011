"""The order and names of a function's parameters, and their batch axes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from mesh.errors import BadValue
from mesh.schema import suggest

T = TypeVar("T")
#: A parameter's name or, in any layout, its position.
Key = str | int
Axes = tuple[int | None, ...]


class Layout:
    """Give it names, or only a count for a positional layout."""

    def __init__(self, names: Iterable[str] | int) -> None:
        if isinstance(names, str) or (isinstance(names, int) and names < 0):
            raise BadValue(f"a layout takes a list of names or a count, not {names!r}")
        self.names = None if isinstance(names, int) else tuple(names)
        self.count = names if isinstance(names, int) else len(self.names or ())
        self._indices: dict[str, int] = {}
        for index, name in enumerate(self.names or ()):
            if self._indices.setdefault(name, index) != index:
                raise BadValue(f"two parameters have the name {name!r}")

    def index(self, name: Key) -> int:
        if isinstance(name, int) and 0 <= name < self.count:
            return name
        if isinstance(name, int):
            raise BadValue(f"there is no parameter {name}; the layout has {self.count}")
        if self.names is None:
            raise BadValue(f"a positional layout cannot look up the name {name!r}")
        if name not in self._indices:
            raise BadValue(f"unknown parameter {name!r}; {suggest(name, self.names)}")
        return self._indices[name]

    def indices(self, names: Iterable[Key] | str) -> tuple[int, ...]:
        """In the order asked."""
        return tuple(map(self.index, [names] if isinstance(names, str) else names))

    def value(self, name: Key, values: Sequence[T]) -> T:
        """A parameter's own among `values`, which are in the layout's order."""
        if len(values) != self.count:
            raise BadValue(f"the layout has {self.count} parameters, but there are {len(values)} values")
        return values[self.index(name)]

    def axes(self, axes: Mapping[Key, int | None] | None = None, /) -> Axes:
        """Each parameter's batch axis, None where it is omitted."""
        given = {self.index(name): axis for name, axis in (axes or {}).items()}
        return tuple(given.get(index) for index in range(self.count))

    def jvp(self, wrt: Iterable[Key] | str) -> "JvpLayout":
        return JvpLayout(self, self.distinct(wrt))

    def distinct(self, wrt: Iterable[Key] | str) -> tuple[int, ...]:
        """`indices`, but a parameter that comes twice is refused."""
        indices, seen = self.indices(wrt), set()
        for index in indices:
            if index in seen:
                raise BadValue(f"wrt has {self.label(index)} twice")
            seen.add(index)
        return indices

    def label(self, index: int) -> str:
        return repr(self.names[index]) if self.names else f"parameter {index}"


class JvpLayout(Layout):
    """All primals, then one tangent for each of `wrt`, in its order. The tangent of w is named d(w)."""

    def __init__(self, primal: Layout, wrt: tuple[int, ...]) -> None:
        names = primal.names
        super().__init__((*names, *(f"d({names[i]})" for i in wrt)) if names else primal.count + len(wrt))
        self.primal, self.wrt = primal, wrt

    def axes(
        self,
        primals: Mapping[Key, int | None] | None = None,
        tangents: Mapping[Key, int | None] | None = None,
    ) -> Axes:
        given = {self.primal.index(name): axis for name, axis in (tangents or {}).items()}
        for index in given:
            if index not in self.wrt:
                raise BadValue(f"{self.primal.label(index)} has no tangent, because it is not in wrt")
        return (*self.primal.axes(primals), *(given.get(index) for index in self.wrt))
