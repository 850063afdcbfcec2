"""The plugins that installed packages register in an entry-point group."""

from importlib.metadata import EntryPoint, entry_points

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.user_code import describe_exception


class EntryPointGroup:
    """One group of entry points, by their names in lower case. Nothing is imported until `load` is called."""

    def __init__(self, group: str) -> None:
        self._group = group
        self._points: dict[str, list[EntryPoint]] | None = None

    def names(self) -> list[str]:
        """Return the registered names in alphabetical order."""
        return sorted(self._scan())

    def __contains__(self, name: str) -> bool:
        if name not in self._scan():
            self.forget()  # It may have been installed since the last scan.
        return name in self._scan()

    def registered_as(self, name: str) -> list[EntryPoint]:
        """Return the entry points that had this name at the last scan. Several packages may register one name."""
        return list(self._scan().get(name, ()))

    def load(self, name: str) -> object:
        """Import and return what is registered under a name that is in this group."""
        point, *rivals = self._scan()[name]
        if rivals:
            raise ConfigError(
                f"{point.value} and {rivals[0].value} are both registered as {name!r} in {self._group}. "
                "Write the one that you mean in that form, or uninstall the other."
            )
        try:
            return point.load()
        except Exception as error:
            raise ConfigError(describe_exception(f"importing {point.value}", error)) from error

    def forget(self) -> None:
        """Make the next call scan the installed packages again."""
        self._points = None

    def _scan(self) -> dict[str, list[EntryPoint]]:
        points = self._points  # It is read once, because another thread may call `forget` at any time.
        if points is None:
            points = {}
            for point in entry_points(group=self._group):
                points.setdefault(point.name.lower(), []).append(point)
            self._points = points
        return points
