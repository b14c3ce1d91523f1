"""Many coroutines in one process, each of which starts a task and waits for it."""

import asyncio
import statistics

import psutil
import psycopg

from benchmarks import systems
from benchmarks.systems import vega as base
from benchmarks.systems.vega import item, vega

prepare = base.prepare

_CONNECTIONS = "SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database() AND usename IS NOT NULL"
_WAITED_FOR = "SELECT count(*) FROM vega_tasks WHERE notifies IS NOT NULL"
_WOKEN_SINGLY = 100


def workers():
    return []


def awaiters(size):
    return asyncio.run(_await_many(size))


async def _await_many(size):
    """No worker runs, so the tasks stay queued. Another connection ends them, as any process might."""
    process = psutil.Process()
    handles, woken_at, connections, threads = {}, {}, [], []

    async def start_and_wait(number):
        handle = handles[number] = await item.adelay(number)
        assert await handle is None
        woken_at[number] = systems.now()

    async with await psycopg.AsyncConnection.connect(systems.DATABASE, autocommit=True) as other:

        async def scalar(statement):
            return (await (await other.execute(statement)).fetchone())[0]

        async def end(numbers):
            await other.execute(
                "UPDATE vega_tasks SET state = 'success', finished_at = created_at, sent_at = NULL WHERE id = ANY(%s)",
                [[handles[number].id for number in numbers]],
            )

        async def sample():
            while True:
                connections.append(await scalar(_CONNECTIONS))
                threads.append(process.num_threads())
                await asyncio.sleep(0.1)

        await asyncio.to_thread(vega.paused)
        threads_before = process.num_threads()
        sampling = asyncio.create_task(sample())
        waits = [asyncio.create_task(start_and_wait(number)) for number in range(size)]
        while await scalar(_WAITED_FOR) < size:
            await asyncio.sleep(0.1)
        await asyncio.sleep(2)
        cpu = sum(process.cpu_times()[:2])
        await asyncio.sleep(5)
        cpu = sum(process.cpu_times()[:2]) - cpu
        lateness = []
        for number in range(_WOKEN_SINGLY):
            began = systems.now()
            await end([number])
            await waits[number]
            lateness.append(1000 * (woken_at[number] - began))
            await asyncio.sleep(0.013)
        began = systems.now()
        await end(range(_WOKEN_SINGLY, size))
        await asyncio.gather(*waits)
        sampling.cancel()
    return {
        "connections": max(connections),
        "threads added": max(threads) - threads_before,
        "% of a core while they wait": 100 * cpu / 5,
        "ms to wake one, p50": statistics.median(lateness),
        "seconds to wake the rest at once": max(woken_at.values()) - began,
    }
