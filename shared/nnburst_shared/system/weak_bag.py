import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

_Member = TypeVar("_Member")


class WeakBag(Generic[_Member]):
    """A WeakSet that can be iterated while another thread adds a member."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, _Member] = weakref.WeakValueDictionary()

    def add(self, member: _Member) -> None:
        self._members[id(member)] = member

    def __iter__(self) -> Iterator[_Member]:
        members = (reference() for reference in self._members.valuerefs())
        return (member for member in members if member is not None)
