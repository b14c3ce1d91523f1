"""The calls that a retry or a resumed run has carried over, and that its body has yet to make."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeVar

from vega_celery.lifecycle.workflows import DOUBTS, STARTS, WORK, Call, CallKind, Ruling, branch_digests
from vega_celery.runtime import spellings
from vega_celery.runtime.spellings import Text
from vega_celery.runtime.workflows.sites import are_apart

T = TypeVar("T")


class _Lines:
    """Calls in order, by a trait, and by the site that made them. A loop that has grown takes no other site's calls."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, OrderedDict[int, Call]] = defaultdict(OrderedDict)
        self._sites: dict[Hashable, set[str | None]] = defaultdict(set)

    def add(self, trait: Hashable, call: Call) -> None:
        self._calls[trait, None][call.number] = self._calls[trait, call.site][call.number] = call
        self._sites[trait].add(call.site)

    def remove(self, trait: Hashable, call: Call) -> None:
        for site in (None, call.site):
            self._calls[trait, site].pop(call.number, None)

    def add_site(self, trait: Hashable, site: str | None) -> None:
        self._calls.setdefault((trait, site), OrderedDict())
        self._sites[trait].add(site)

    def merge(self, former: Hashable, trait: Hashable) -> list[Call]:
        """Gives the calls of one trait to another, and returns them."""
        moved = list(self._calls.get((former, None), {}).values())
        if sites := self._sites.pop(former, None):
            self._sites[trait] |= sites
            for site in {None, *sites}:
                both = {**self._calls.pop((former, site), {}), **self._calls[trait, site]}
                self._calls[trait, site] = OrderedDict(sorted(both.items()))
        return moved

    def has_site(self, trait: Hashable, site: str | None) -> bool:
        return (trait, site) in self._calls

    def first(self, trait: Hashable, site: str | None) -> Call | None:
        """If the site has made no such call, the first of any site."""
        calls = self._calls.get((trait, site if self.has_site(trait, site) else None))
        return next(iter(calls.values())) if calls else None


class Carried:
    def __init__(self, calls: list[Call]) -> None:
        self.doubts = {(call.name, call.site): call for call in calls if call.number >= DOUBTS}
        calls = [call for call in calls if call.number < DOUBTS]
        self._calls = {call.number: call for call in calls}
        # A call that was repeated and owes an undo stays behind the repeat, which has the same digest.
        self._numbers = {call.digest: call.number for call in reversed(calls)}
        self._keys = {call.own_key for call in calls}
        self._given_ids = {call.given_id: call.number for call in calls if call.given_id is not None}
        self._last_taken = 0  # the highest number among those that the body has made again
        self._last_passed = 0  # likewise, with those that it has replaced
        self._kept = deque(
            call for call in calls if call.is_expected and call.is_kept and call.ruling != Ruling.CHECKED
        )
        self._last_kept = max((call.number for call in calls if call.is_expected and call.has_succeeded), default=0)
        self.has_passed_start = any(
            call.ruling == Ruling.PASSED
            and (call.kind == CallKind.OPEN or (call.kind in STARTS and call.target and not call.is_recent))
            for call in calls
        )
        self._sites: dict[str, set[str | None]] = defaultdict(set)
        self._alike, self._namesakes = _Lines(), _Lines()
        self._today: dict[Any, Any] = {}  # see `respell`
        for call in calls:
            self._alike.add(call.likeness, call)
            self._sites[call.likeness].add(call.site)
            if call.is_expected:
                self._namesakes.add((call.kind, call.name), call)

    @property
    def next_kept(self) -> Call | None:
        """The next piece of work that is not to happen again, and that neither the body nor a check has come to."""
        while self._kept and self._kept[0].number <= self._last_passed:
            self._kept.popleft()
        return self._kept[0] if self._kept else None

    @property
    def next_owing(self) -> Call | None:
        """In a retry, the next call of the earlier attempts that owes an undo, and that the body has not come to."""
        return next((call for call in self._to_come() if call.undo is not None), None)

    @property
    def joins(self) -> dict[int, Call]:
        """By number, the joins that have branches, and have not been undone."""
        starts = (call for call in self._calls.values() if call.kind == CallKind.START)
        return {call.number: call for call in starts if call.detail and call.target is not None}

    def respell(self, kind: str, name: str, aliases: Iterable[str], digest: Text, parts: Iterable[Any]) -> None:
        """From now on, a call or a part of one that has another spelling of these counts as having today's."""
        for alias in aliases:
            if (kind, alias) not in self._today:
                self._today[kind, alias] = (kind, name)
                self._namesakes.merge((kind, alias), (kind, name))
                self.doubts = {(name, site): it for (of, site), it in self.doubts.items() if of == alias} | self.doubts
        likeness = spellings.today(digest)
        for former in spellings.formerly(digest):
            self._today[former] = likeness
            self._sites[likeness] |= self._sites.pop(former, set())
            for call in self._alike.merge(former, likeness):
                counted = call.digest.replace(former, likeness)
                self._numbers[counted] = min(call.number, self._numbers.get(counted, call.number))
        for part in parts:
            today, *others = spellings.every(part)
            self._today.update(dict.fromkeys(others, today))

    def today(self, stored: T) -> T:
        """Today's spelling of a digest, or of a kind with a name."""
        found: T = self._today.get(stored, stored)
        return found

    def branches(self, joined: bytes | None) -> list[bytes]:
        """`branch_digests`, in today's spelling."""
        digests = branch_digests(joined)
        return list(map(self.today, digests)) if self._today else digests

    def name_of(self, call: Call) -> tuple[str, str]:
        """The call's kind, and today's name."""
        return self.today((call.kind, call.name))

    def open_joins(self) -> Iterator[Call]:
        return (call for call in self._calls.values() if call.kind == CallKind.OPEN)

    def ruling_on(self, call: Call) -> str | None:
        doubt = self.doubts.get((call.name, call.site))
        return None if doubt is None else doubt.ruling

    def is_at_several_sites(self, call: Call) -> bool:
        return len(self._sites[self.today(call.likeness)]) > 1

    def has_success_after(self, call: Call) -> bool:
        return call.number < self._last_kept

    def has_success_like(self, call: Call) -> bool:
        """Whether a call of its name has succeeded, which the body has not made again."""
        return any(self.name_of(it)[1] == call.name and it.has_succeeded for it in self._calls.values())

    def has_like(self, call: Call) -> bool:
        return self._alike.first(self.today(call.likeness), call.site) is not None

    def is_in_its_place(self, call: Call) -> bool:
        """Whether the new call is the same as one that is expected or recent, with no kept work left out before it."""
        same, left = self._calls.get(call.source or -1), self.next_kept
        if same is None or not (same.is_expected or same.is_recent):
            return False
        return left is None or left.number >= same.number

    def taken_by(self, call: Call) -> int | None:
        """The number of the carried call that the new one reuses, resumes or repeats."""
        replaced = self._calls.get(call.replaces or -1)
        return replaced.number if replaced is not None and replaced.own_key == call.own_key else call.source

    def with_given_id(self, task_id: str | None) -> Call | None:
        return self._calls.get(self._given_ids.get(task_id or "", -1))

    def same_as(self, call: Call) -> Call | None:
        """Calls that are alike go by their count, unless that would cross from one site to another."""
        counted = self._calls.get(self._numbers.get(call.digest, -1))
        if counted is not None and counted.site == call.site:
            return counted
        if self._alike.has_site(call.likeness, call.site):
            return self._alike.first(call.likeness, call.site)
        found = counted or self._alike.first(call.likeness, None)
        if found is None or not are_apart(found.site, call.site):
            return found
        # A site that a deploy may have moved is likelier than one that is known to be another.
        moved = (site for site in self._sites[call.likeness] if not are_apart(site, call.site))
        return min(filter(None, (self._alike.first(call.likeness, site) for site in moved)), default=found)

    def namesake_of(self, call: Call) -> Call | None:
        """The first piece of work of its name that the body has neither made again nor replaced."""
        found = self._namesakes.first((call.kind, call.name), call.site)
        is_elsewhere = found is not None and found.ruling == Ruling.CHECKED and are_apart(found.site, call.site)
        return None if is_elsewhere else found

    def with_own_key(self, call: Call) -> Call:
        """The new call, with an identity that no earlier call has had."""
        key = call.own_key
        while key in self._keys:
            key += "+"
        return call if key == call.digest else call._replace(key=key)

    def predates(self, patch: str) -> bool:
        """Whether an earlier attempt did work beyond this point, and knew nothing of the patch."""
        if any(call.kind == CallKind.PATCH and call.name == patch for call in self._calls.values()):
            return False
        return any(call.kind in (*WORK, CallKind.BORROW) and call.has_succeeded for call in self._to_come())

    def note(self, made: Call) -> None:
        """Takes out the call that `made` has taken the place of. A replay no longer finds that in the record."""
        self._keys.add(made.own_key)
        for number in filter(None, (made.source, made.replaces)):
            self._last_passed = max(self._last_passed, number)
            if (call := self._calls.get(number)) is not None:
                self._namesakes.remove(self.name_of(call), call)
        if made.source is not None:
            self._last_taken = max(self._last_taken, made.source)
            if (call := self._calls.pop(made.source, None)) is not None:
                self._alike.remove(self.today(call.likeness), call)
            self._alike.add_site(made.likeness, made.site)
            self._namesakes.add_site((made.kind, made.name), made.site)

    def update(self, changed: Iterable[Call]) -> None:
        """Takes carried calls that have been changed in the store."""
        for call in changed:
            self._calls[call.number] = call
            self._alike.add(self.today(call.likeness), call)

    def _to_come(self) -> Iterator[Call]:
        return (call for call in self._calls.values() if call.number > self._last_taken)
