"""Prints the seconds that a new process takes to define an agent, and to get its first answer."""

import importlib
import sys
import time

from benchmarks import script


def main(module: str, url: str) -> None:
    start = time.perf_counter()
    contender = importlib.import_module(module)
    agent = contender.agent(contender.remote(url), script.step)
    defined = time.perf_counter()

    # Imported here, so that a contender which needs it pays for it above.
    import asyncio

    async def answer() -> None:
        script.expect(await contender.run(agent, script.prompt(0, 2), 2), script.answer(0, 2))
        print(defined - start, time.perf_counter() - start)

    asyncio.run(answer())


if __name__ == "__main__":
    main(*sys.argv[1:])
