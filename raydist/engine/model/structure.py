"""Names variables by their place in the model, which is the same in every process."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence

import keras

from raydist.engine.compat import keras_compat
from raydist.engine.types import Layer, Variable

Places = dict[int, str]
"""Each variable's place in the model, by its id."""


def of_weights(root: Layer) -> Places:
    """Returns each weight's place, such as `encoder:Dense/kernel` or `Dense.1/bias`.

    The latter is in the second `Dense` that has no name. A layer or weight is labelled with the
    attribute that holds it in a class of the user's, or else with its name.
    """
    kinds = {keras_compat.default_name(layer) for layer in keras_compat.all_layers(root)}
    # A name may be made from another that has a counter in it, as "forward_lstm_3" is.
    counted = re.compile(
        rf"({'|'.join(map(re.escape, sorted({*kinds, 'variable', 'keras_tensor'})))})_\d+"
    )
    places: Places = {}

    def label(parent: Layer, member: Layer | Variable) -> str:
        is_users = not type(parent).__module__.startswith("keras.")
        holders = sorted(name for name, value in vars(parent).items() if value is member)
        name = holders[0] if is_users and holders else counted.sub(r"\1", member.name)
        if not isinstance(member, keras.Layer):
            return name
        kind = type(member).__name__
        return kind if name == keras_compat.default_name(member) else f"{name}:{kind}"

    def walk(layer: Layer, path: str) -> None:
        children = [child for child in keras_compat.child_layers(layer) if child.weights]
        labels = _numbered(label(layer, child) for child in children)
        for child, each in zip(children, labels, strict=True):
            walk(child, f"{path}{each}/")
        own = [each for each in keras_compat.own_weights(layer) if id(each) not in places]
        names = _numbered(label(layer, each) for each in own)
        places.update({id(each): path + name for each, name in zip(own, names, strict=True)})

    walk(root, "")
    return places


def of_slots(slots: Iterable[Variable], weights: Sequence[Variable], places: Places) -> Places:
    """Returns the places, such as `Dense/kernel/momentum`, of slots named after their weight."""
    by_prefix = collections.defaultdict(list)
    for weight in weights:
        if isinstance(weight, keras.Variable) and id(weight) in places:
            by_prefix[weight.path.replace("/", "_")].append(places[id(weight)])
    found = {}
    seen = collections.Counter[str]()
    for slot in slots:
        cuts = [at.start() for at in re.finditer("_", slot.name)]
        if cut := max((at for at in cuts if slot.name[:at] in by_prefix), default=0):
            owners = by_prefix[slot.name[:cut]]
            found[id(slot)] = f"{owners[seen[slot.name] % len(owners)]}/{slot.name[cut + 1 :]}"
            seen[slot.name] += 1
    return found


def _numbered(labels: Iterable[str]) -> Iterator[str]:
    """Yields the labels, with ".1", ".2" and so on added to repeats."""
    seen = collections.Counter[str]()
    for label in labels:
        yield f"{label}.{seen[label]}" if seen[label] else label
        seen[label] += 1
