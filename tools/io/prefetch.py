"""Iteration in a background thread, so that the stages of a pipeline overlap."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_END: Any = object()


def prefetch_items[T](items: Iterable[T], depth: int = 2) -> Generator[T]:
    """Yield `items`, which a thread computes up to `depth` items in advance. Its exceptions are raised in order."""
    iterator = iter(items)
    executor = ThreadPoolExecutor(1)
    try:
        futures = deque(executor.submit(next, iterator, _END) for _ in range(depth))
        while (item := futures.popleft().result()) is not _END:
            futures.append(executor.submit(next, iterator, _END))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
        if isinstance(iterator, Generator):
            iterator.close()
