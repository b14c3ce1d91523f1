"""What type checkers see of a tracked task: `delay` takes the function's arguments, and gives `Handle[T]`."""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, Protocol, TypeVar, overload

from vega_celery.handles.handle import Handle

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


class TrackedTask(Generic[P, R, T]):
    """Only a type. The function returns `R`, and its handle gives `T`: they differ for a handle or a coroutine."""

    if TYPE_CHECKING:
        name: str

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        def delay(self, *args: P.args, **kwargs: P.kwargs) -> Handle[T]: ...
        def apply_async(
            self, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None, **options: Any
        ) -> Handle[T]: ...
        async def adelay(self, *args: P.args, **kwargs: P.kwargs) -> Handle[T]: ...
        async def aapply_async(
            self, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None, **options: Any
        ) -> Handle[T]: ...
        def __getattr__(self, name: str) -> Any: ...


Coro = Coroutine[Any, Any, T]


class Plain(Protocol):
    """What `vega.task(...)` returns."""

    @overload
    def __call__(self, function: Callable[P, Handle[T]], /) -> TrackedTask[P, Handle[T], T]: ...
    @overload
    def __call__(self, function: Callable[P, Coro[Handle[T]]], /) -> TrackedTask[P, Coro[Handle[T]], T]: ...
    @overload
    def __call__(self, function: Callable[P, Coro[T]], /) -> TrackedTask[P, Coro[T], T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> TrackedTask[P, T, T]: ...


class Bound(Protocol):
    """What `vega.task(bind=True)` returns. Callers do not give the function's first argument."""

    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], Handle[T]], /) -> TrackedTask[P, Handle[T], T]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Coro[Handle[T]]], /
    ) -> TrackedTask[P, Coro[Handle[T]], T]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], Coro[T]], /) -> TrackedTask[P, Coro[T], T]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], T], /) -> TrackedTask[P, T, T]: ...


class Decorator(Protocol):
    """`vega.task` and `shared_task`, with or without options."""

    @overload
    def __call__(self, function: Callable[P, Handle[T]], /, **options: Any) -> TrackedTask[P, Handle[T], T]: ...
    @overload
    def __call__(
        self, function: Callable[P, Coro[Handle[T]]], /, **options: Any
    ) -> TrackedTask[P, Coro[Handle[T]], T]: ...
    @overload
    def __call__(self, function: Callable[P, Coro[T]], /, **options: Any) -> TrackedTask[P, Coro[T], T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /, **options: Any) -> TrackedTask[P, T, T]: ...
    @overload
    def __call__(self, *, bind: Literal[True], aliases: Iterable[str] = (), **options: Any) -> Bound: ...
    @overload
    def __call__(self, *, bind: Literal[False] = False, aliases: Iterable[str] = (), **options: Any) -> Plain: ...
