"""Extends an enumeration, for which Python has no public way."""

from __future__ import annotations

from enum import Enum


def add_member(enumeration: type[Enum], name: str) -> None:
    """For an enumeration of strings whose values are their names."""
    if name not in enumeration.__members__:
        member = str.__new__(enumeration, name)  # type: ignore[type-var]
        member._name_ = member._value_ = name
        enumeration._member_map_[name] = enumeration._value2member_map_[name] = member
        enumeration._member_names_.append(name)
