"""Decides how each value that a user's code can read gets to a worker, if it does at all."""

import collections
import linecache
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from raydist.serialization import environment, frameworks, mentions, modules, places, settings
from raydist.serialization.dependencies import FLAGS, DependencySearch
from raydist.serialization.places import MISSING, Place
from raydist.serialization.settings import Setting
from raydist.util.redact import is_secret

# A value with more parts than this is data, and no more of it is searched for credentials.
_MOST_SEARCHED = 20_000
# Objects that refer to each other could otherwise be taken apart without end.
_MOST_DEPTH = 8
_MOST_ALIASES = 4
_SETS_ANY_NAME = r"setattr\({module}\b|(vars\({module}\)|{module}\.__dict__)(\.update|\[| *\|=)"

# The places that this process has sent, which a warm worker may still have.
_sent: set[Place] = set()


def select(search: DependencySearch, *, with_variables: bool) -> list[Setting]:
    """Returns the settings for all values found, in the order in which their modules were imported.

    Without `with_variables`, whatever holds TensorFlow's variables is left to the caller.
    """
    selection = _Selection(search, with_variables)
    chosen = [
        setting
        for place, found in list(search.found.items())
        if not _is_per_process(place, found.value, search)
        for setting in selection.settings(place, found.value, found.is_named)
    ]
    chosen = list(_without_stale_flags(chosen, search))
    chosen += _deleted(chosen, search)
    order = {name: at for at, name in enumerate([FLAGS.module, *search.modules])}
    return sorted(chosen, key=lambda each: order.get(each.place.module, len(order)))


class _Selection:
    """Chooses the subclass of `Setting` by which each value reaches a worker."""

    def __init__(self, search: DependencySearch, with_variables: bool) -> None:
        self._search = search
        self._with_variables = with_variables
        self._secrets = environment.secrets()
        self._words = search.words
        self._visits = collections.Counter[int]()

    def settings(self, place: Place, value: Any, is_named: bool) -> Iterator[Setting]:
        """Yields the settings for one value.

        It is sent whole if it can be. Otherwise the worker keeps its own value, and is sent those
        parts that can be.
        """
        result = self._search.try_pickle(value)
        # What the code writes itself, such as a model that it loads once, it can make on a worker.
        is_needed = is_named and place.name not in self._search.code.written
        are_parts_needed = is_needed and place.name not in self._search.code.filled
        content = result.pickled or b""
        variables = [name for name, secret in self._secrets.items() if _encoded(secret) in content]
        if not (variables or _has_secret(place.name, value)) and result.pickled is not None:
            pickled = settings.stored(place, result.checksum, result.pickled)
            # A library may pickle an object that it can't unpickle, and the worker's own will do.
            is_opaque = not (isinstance(value, Collection) or any(places.members(value)))
            fallback_kind = frameworks.kind_of(value) if is_opaque else None
            yield settings.Sent(
                place, result.checksum, is_needed, pickled, id(value), fallback_kind
            )
            return
        if not self._with_variables and any(map(frameworks.has_variables, result.unpicklable)):
            is_needed = False
            if frameworks.has_variables(type(value)):
                return
        members = list(places.members(value))
        # The parts of a container are sent one by one, so any container of the worker's will do.
        is_replaced = bool(result.unpicklable or not members) and _is_assigned(place, self._search)
        kind = None if is_replaced else frameworks.kind_of(value)
        if result.unpicklable or members:
            unsendable = "credential or large value"
            if result.unpicklable:
                unsendable = result.unpicklable[0].__name__
            is_listed = are_parts_needed and members and members[0][0] == "item"
            keys = [key for _, key, _ in members] if is_listed else None
            checksum = repr((kind, keys)).encode()
            yield settings.Resource(place, checksum, is_needed, kind, unsendable, keys)
            yield from self._parts(place, value, members, are_parts_needed)
        elif variables:
            template = self._template(value) if isinstance(value, str) else None
            checksum = repr((variables, template, kind)).encode()
            yield settings.FromEnvironment(place, checksum, is_needed, variables, template, kind)
        elif result.pickled is None:
            yield settings.Large(place, result.checksum, are_parts_needed)
        else:
            yield settings.Secret(place, settings.hint(value), is_needed)

    def _parts(
        self, place: Place, value: object, members: list[Any], is_needed: bool
    ) -> Iterator[Setting]:
        """Yields the settings for the members of a value that can't be sent whole."""
        self._visits[id(value)] += 1
        if self._visits[id(value)] > _MOST_ALIASES or len(place.steps) >= _MOST_DEPTH:
            return
        for kind, key, member in members:
            is_named = is_needed and (not isinstance(key, str) or key in self._words)
            yield from self.settings(place.at(key, kind), member, is_named)

    def _template(self, text: str) -> str:
        """Returns a `string.Template` of the text, with variables' names in place of credentials."""
        names = {secret: name for name, secret in self._secrets.items()}
        pattern = "|".join(map(re.escape, [*sorted(names, key=len, reverse=True), "$"]))
        return re.sub(pattern, lambda at: f"${{{names[at[0]]}}}" if at[0] in names else "$$", text)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _has_secret(name: str, value: Any) -> bool:
    """Returns whether a value, or any string in it, looks like a credential."""
    queue = collections.deque([(name, value)])
    seen = set[int]()
    while queue and len(seen) < _MOST_SEARCHED:
        name, value = queue.popleft()
        if type(value) in (str, bytes):
            if is_secret(name, value if isinstance(value, str) else value[:4096].decode("latin-1")):
                return True
        elif id(value) not in seen and not frameworks.has_variables(type(value)):
            inside = places.members(value)
            queue.extend((key if isinstance(key, str) else name, each) for _, key, each in inside)
        seen.add(id(value))
    return False


def _deleted(chosen: list[Setting], search: DependencySearch) -> list[Setting]:
    """Returns a `Deleted` for each place in these modules that was sent before and is now gone.

    It also records the places that are being sent now.
    """
    now = {each.place for each in chosen}
    others = [place for place in _sent - now if place.module in search.imported]
    _sent.update(at for at in now if all(kind in ("attribute", "item") for kind, _ in at.steps))
    return [settings.Deleted(place, b"", True) for place in others if place.get() is MISSING]


def _without_stale_flags(chosen: list[Setting], search: DependencySearch) -> Iterator[Setting]:
    """Drops a flag such as `is_loaded = True` if its setter also makes a value that can't be sent.

    A worker then makes that value itself.
    """
    unsent = {each.place.name for each in chosen if not isinstance(each, settings.Sent)}
    tied = {name for written in search.writers if written & unsent for name in written}
    return (each for each in chosen if each.place.name not in tied or each.place.get() is not True)


def _is_per_process(place: Place, value: object, search: DependencySearch) -> bool:
    """Returns whether a global describes its process or machine, and the script hasn't set it."""
    if len(place.steps) != 1 or place.module not in search.modules:
        return False
    code = mentions.compiled(modules.source_of(search.modules[place.module]))
    if place.name not in mentions.per_process(code):
        return False
    has_fields = any(isinstance(key, str) for _, key, _ in places.members(value))
    may_be_set = _has_statement(place, search, _SETS_ANY_NAME)
    return not (has_fields or may_be_set or _is_assigned(place, search))


def _is_assigned(place: Place, search: DependencySearch) -> bool:
    """Returns whether the user's code assigns a global from outside, as in `config.NAME = ...`."""
    pattern = rf"^[ \t]*[\w.]*\b{{module}}\.{place.name} *=(?!=)"
    return len(place.steps) == 1 and _has_statement(place, search, pattern)


def _has_statement(place: Place, search: DependencySearch, pattern: str) -> bool:
    """Returns whether the script, a notebook or a user's module has a match for `pattern`.

    In the pattern, `{module}` stands for any name of the place's module.
    """
    module = sys.modules[place.module]
    script = vars(sys.modules["__main__"])
    aliases = [name for name, value in list(script.items()) if value is module]
    names = [place.module.rpartition(".")[2], *aliases]
    statement = re.compile(pattern.format(module=f"({'|'.join(map(re.escape, names))})"), re.M)
    files = {*search.modules.values(), script.get("__file__") or "", *linecache.cache.copy()}
    sources = (modules.source_of(file) for file in files if modules.is_users(file))
    return any(any(map(text.__contains__, names)) and statement.search(text) for text in sources)
