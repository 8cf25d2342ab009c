"""Builds a configuration of transformers as if its stored file had been made with the settings of `--arg`.

The file also holds what the constructor derived from other fields, such as the type of each layer.
"""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from .failure import Failure

Fields = dict[str, Any]
Place = tuple[str, ...]  # the names that lead from the whole configuration to a part or a field


def check_settings(settings: Fields, known: Sequence[str]) -> None:
    if unknown := [name for name in settings if name not in known]:
        names = ", ".join(sorted(x for x in known if not x.startswith("_")))
        raise Failure(f"the model's configuration has no {unknown[0]}; --arg takes {names}")


def configured(kind: Any, stored: Fields, settings: Fields) -> Any:
    original, edited = _built(kind, stored), copy.deepcopy(stored)
    changes = {place: value for name, value in settings.items() for place in _places(original, name.split("."))}
    parts = sorted({place[:n] for place in changes for n in range(len(place))})
    for part in parts:
        if part and not isinstance(_at(edited, part[:-1]).get(part[-1]), dict):
            _at(edited, part[:-1])[part[-1]] = reduce(getattr, part, original).to_dict()

    def changed(fields: Fields) -> Any:
        for part in parts:
            own = {place[-1]: value for place, value in changes.items() if place[:-1] == part}
            _change(_at(fields, part), reduce(getattr, part, original), own)
        return _built(kind, fields)

    underived = copy.deepcopy(edited)
    for part in parts:
        _drop_derived(kind, underived, part)
    try:
        config = changed(underived)
    except Exception:  # a default list of layers may have a fixed length, and then the stored one must be cut
        config = changed(edited)
    _check_kept(config.to_dict(), changes)
    return config


def _built(kind: Any, fields: Fields) -> Any:
    return kind.from_dict(copy.deepcopy(fields))


def _at(fields: Fields, part: Place) -> Fields:
    return reduce(lambda outer, name: outer[name], part, fields)


def _parts(config: Any) -> Fields:
    return {name: x for name in config.sub_configs if hasattr(x := getattr(config, name, None), "sub_configs")}


def _all_parts(config: Any) -> Iterator[tuple[Place, Any]]:
    for name, part in _parts(config).items():
        yield (name,), part
        yield from (((name, *place), x) for place, x in _all_parts(part))


def _places(config: Any, names: Sequence[str]) -> list[Place]:
    """A name without a part also means the field of the text model, if there is one."""
    name, parts = names[0], _parts(config)
    if len(names) > 1 and name in parts:
        return [(name, *place) for place in _places(parts[name], names[1:])]
    owners: dict[Place, Any] = {(): config}
    with contextlib.suppress(ValueError):  # it has several text models
        owners |= {part: x for part, x in _all_parts(config) if x is config.get_text_config()}
    known = {part: {*x.to_dict(), *x.attribute_map} for part, x in owners.items()}
    check_settings({".".join(names): None}, list(set[str]().union(*known.values())))
    return [(*part, x.attribute_map.get(name, name)) for part, x in owners.items() if name in known[part]]


def _drop_derived(kind: Any, fields: Fields, part: Place) -> None:
    """Removes each field of the part to which the constructor would give the same value by itself."""
    with _quietly():
        config, own = _built(kind, fields), _at(fields, part)
        whole, nested = config.to_dict(), _parts(reduce(getattr, part, config))
        built = _at(whole, part)
        for name in [x for x in own if x in built and own[x] == built[x] and x not in (*nested, "model_type")]:
            value = own.pop(name)
            try:
                is_derived = _built(kind, fields).to_dict() == whole
            except Exception:  # each constructor refuses a missing field in its own way
                is_derived = False
            if not is_derived:
                own[name] = value


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A trial's complaints are not about the user's model."""
    log = logging.getLogger("transformers")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


def _change(fields: Fields, config: Any, changes: Fields) -> None:
    """Lists that the file spells out for each layer are cut to the new number of layers."""
    before = getattr(config, "num_hidden_layers", None)
    after = changes.get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"), before)
    for name, value in list(fields.items()):
        if config.attribute_map.get(name, name) in changes:
            del fields[name]
        elif "layer" in name and isinstance(value, list) and len(value) == before and isinstance(after, int):
            if after > len(value):
                raise Failure(f"the configuration lists {name} for {before} layers; give all {after} with --arg {name}")
            fields[name] = value[:after]
    fields.update(changes)


def _check_kept(built: Fields, changes: dict[Place, Any]) -> None:
    for place, value in changes.items():
        found = _at(built, place[:-1]).get(place[-1], value)
        if isinstance(value, int | float | str) and isinstance(found, int | float | str | None) and found != value:
            raise Failure(
                f"the configuration turns {'.'.join(place)}={value} into {found}; also set the field that decides it"
            )
