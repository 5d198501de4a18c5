"""Decides how each value that users' code reaches is to get to a worker, if at all."""

import collections
import linecache
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from raydist.serialization import environment, frameworks, mentions, modules, places, settings
from raydist.serialization.places import MISSING, Place
from raydist.serialization.reach import FLAGS, Reach
from raydist.serialization.settings import Setting
from raydist.util.redact import is_secret

# A value with more parts than this is data, and no more of it is searched for credentials.
_MOST_SEARCHED = 20_000
# Objects that refer to each other could otherwise be taken apart without end.
_MOST_DEPTH, _MOST_ALIASES = 8, 4
_SETS_ANY_NAME = r"setattr\({module}\b|(vars\({module}\)|{module}\.__dict__)(\.update|\[| *\|=)"

# The places that this process has sent, which a warm worker may still have.
_sent: set[Place] = set()


def select(reach: Reach, *, with_variables: bool) -> list[Setting]:
    """The settings for all that was found, in the order in which their modules were imported.

    Without `with_variables`, whatever holds TensorFlow's variables is left to the caller.
    """
    selection = _Selection(reach, with_variables)
    chosen = [
        setting
        for place, found in list(reach.found.items())
        if not _is_per_process(place, found.value, reach)
        for setting in selection.settings(place, found.value, found.is_named)
    ]
    chosen = list(_without_half_made(chosen, reach))
    chosen += _deleted(chosen, reach)
    order = {name: at for at, name in enumerate([FLAGS.module, *reach.modules])}
    return sorted(chosen, key=lambda each: order.get(each.place.module, len(order)))


class _Selection:
    def __init__(self, reach: Reach, with_variables: bool) -> None:
        self._reach = reach
        self._with_variables = with_variables
        self._secrets = environment.secrets()
        self._words = reach.words
        self._visits = collections.Counter[int]()

    def settings(self, place: Place, value: Any, is_named: bool) -> Iterator[Setting]:
        """A value goes whole if it can. Otherwise the worker keeps its own, and gets the parts."""
        copy = self._reach.copy_of(value)
        # What the code writes itself, such as a model that it loads once, it can make on a worker.
        is_needed = is_named and place.name not in self._reach.code.written
        are_parts_needed = is_needed and place.name not in self._reach.code.filled
        content = copy.pickled or b""
        variables = [name for name, secret in self._secrets.items() if _encoded(secret) in content]
        if not (variables or _has_secret(place.name, value)) and copy.pickled is not None:
            pickled = settings.stored(place, copy.checksum, copy.pickled)
            # A library may pickle an object that it can't unpickle, and the worker's own will do.
            is_opaque = not (isinstance(value, Collection) or any(places.members(value)))
            stand_in = frameworks.kind_of(value) if is_opaque else None
            yield settings.Sent(place, copy.checksum, is_needed, pickled, id(value), stand_in)
            return
        if not self._with_variables and any(map(frameworks.has_variables, copy.obstacles)):
            is_needed = False
            if frameworks.has_variables(type(value)):
                return
        members = list(places.members(value))
        # The parts of a container are sent one by one, so it is no matter which one the worker has.
        is_replaced = bool(copy.obstacles or not members) and _is_assigned(place, self._reach)
        kind = None if is_replaced else frameworks.kind_of(value)
        if copy.obstacles or members:
            obstacle = copy.obstacles[0].__name__ if copy.obstacles else "credential or large value"
            is_listed = are_parts_needed and members and members[0][0] == "item"
            keys = [key for _, key, _ in members] if is_listed else None
            checksum = repr((kind, keys)).encode()
            yield settings.Resource(place, checksum, is_needed, kind, obstacle, keys)
            yield from self._parts(place, value, members, are_parts_needed)
        elif variables:
            template = self._template(value) if isinstance(value, str) else None
            checksum = repr((variables, template, kind)).encode()
            yield settings.FromEnvironment(place, checksum, is_needed, variables, template, kind)
        elif copy.pickled is None:
            yield settings.Large(place, copy.checksum, are_parts_needed)
        else:
            yield settings.Secret(place, settings.hint(value), is_needed)

    def _parts(
        self, place: Place, value: object, members: list[Any], is_needed: bool
    ) -> Iterator[Setting]:
        self._visits[id(value)] += 1
        if self._visits[id(value)] > _MOST_ALIASES or len(place.steps) >= _MOST_DEPTH:
            return
        for kind, key, member in members:
            is_named = is_needed and (not isinstance(key, str) or key in self._words)
            yield from self.settings(place.at(key, kind), member, is_named)

    def _template(self, text: str) -> str:
        names = {secret: name for name, secret in self._secrets.items()}
        pattern = "|".join(map(re.escape, [*sorted(names, key=len, reverse=True), "$"]))
        return re.sub(pattern, lambda at: f"${{{names[at[0]]}}}" if at[0] in names else "$$", text)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _has_secret(name: str, value: Any) -> bool:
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


def _deleted(chosen: list[Setting], reach: Reach) -> list[Setting]:
    """What was sent from these modules before, and is gone."""
    now = {each.place for each in chosen}
    others = [place for place in _sent - now if place.module in reach.imported]
    _sent.update(at for at in now if all(kind in ("attribute", "item") for kind, _ in at.steps))
    return [settings.Deleted(place, b"", True) for place in others if place.get() is MISSING]


def _without_half_made(chosen: list[Setting], reach: Reach) -> Iterator[Setting]:
    """Leaves out `is_loaded = True` if the function that sets it also makes what can't be sent."""
    unsent = {each.place.name for each in chosen if not isinstance(each, settings.Sent)}
    tied = {name for written in reach.writers if written & unsent for name in written}
    return (each for each in chosen if each.place.name not in tied or each.place.get() is not True)


def _is_per_process(place: Place, value: object, reach: Reach) -> bool:
    """Whether a global describes its process or machine, and the script has left it alone."""
    if len(place.steps) != 1 or place.module not in reach.modules:
        return False
    code = mentions.compiled(modules.source_of(reach.modules[place.module]))
    if place.name not in mentions.per_process(code):
        return False
    has_fields = any(isinstance(key, str) for _, key, _ in places.members(value))
    may_be_set = _has_statement(place, reach, _SETS_ANY_NAME)
    return not (has_fields or may_be_set or _is_assigned(place, reach))


def _is_assigned(place: Place, reach: Reach) -> bool:
    """Whether there is a statement such as `config.NAME = ...`."""
    pattern = rf"^[ \t]*[\w.]*\b{{module}}\.{place.name} *=(?!=)"
    return len(place.steps) == 1 and _has_statement(place, reach, pattern)


def _has_statement(place: Place, reach: Reach, pattern: str) -> bool:
    """Searches the script, a notebook and the user's modules. `{module}` is the place's module."""
    module = sys.modules[place.module]
    script = vars(sys.modules["__main__"])
    aliases = [name for name, value in list(script.items()) if value is module]
    names = [place.module.rpartition(".")[2], *aliases]
    statement = re.compile(pattern.format(module=f"({'|'.join(map(re.escape, names))})"), re.M)
    files = {*reach.modules.values(), script.get("__file__") or "", *linecache.cache.copy()}
    sources = (modules.source_of(file) for file in files if modules.is_users(file))
    return any(any(map(text.__contains__, names)) and statement.search(text) for text in sources)
