"""A long task: it is compacted as it goes, waits for a signal, is steered, and leaves a file to download.

Run it with `python examples/long_research/demo.py`. It brings its own Postgres, and removes it afterwards.
"""

import asyncio
import os

import httpx
from researcher import researcher

from helix_dbos import Helix, migrate
from helix_dbos.client import HelixClient
from helix_dbos.testing.postgres import ThrowawayPostgres

SESSION = "tea"


async def main(url: str) -> None:
    print(f"The model is {os.getenv('HELIX_MODEL') or 'scripted'}.")
    async with Helix(url, agents=[researcher]) as helix:
        run = await helix.start(
            researcher, "How hot should tea be brewed?", session_id=SESSION, user_id="ada"
        )
        async for chunk in run.stream():
            if chunk.type == "compacted" and chunk.usage.requests:
                print(f"Summarised the first {chunk.summarised} messages.")
            elif chunk.type == "compacted":
                print(f"Cleared the results among the first {chunk.cleared} messages.")
        print(f"The run is {(await run.result()).raise_for_status().status}, until the lab has tasted.")

        steer = await helix.send(researcher, "Mention the cost of a kettle.", session_id=SESSION)
        await helix.signal(f"tasting:{SESSION}", "The lab prefers 82 degrees.")
        print(f"Agent: {(await steer.result()).raise_for_status().text}")
        print(f"The history still has all {(await helix.session(SESSION)).message_count} messages.")

        # The caller needs only the routes. Here they are served in this process.
        routes = httpx.ASGITransport(helix.asgi(authenticate=lambda request: "ada"))
        async with httpx.AsyncClient(transport=routes) as http:
            client = HelixClient("http://localhost", http_client=http)
            async for file in (await client.files(SESSION)).all():
                print(
                    f"\n{file.name}, {file.size} bytes:\n{(await client.file(SESSION, file.name)).data.decode()}"
                )


if __name__ == "__main__":
    with ThrowawayPostgres() as postgres:
        migrate(postgres.url)
        asyncio.run(main(postgres.url))
