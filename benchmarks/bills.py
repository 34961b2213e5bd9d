"""What each runtime is billed for one long loop, by a provider that caches prompts."""

from genai_prices import Usage, calc_price

from benchmarks.context import billed, fetch, model_of, provider
from benchmarks.meter import Figures
from benchmarks.provider_server import MODELS
from helix_dbos import Agent, Helix

WINDOW = 200_000
_INSTRUCTIONS = "Fetch each document that you are asked for."


async def _helix(url: str, sdk: str, steps: int, caching: bool) -> None:
    model = model_of(sdk, WINDOW)
    agent = Agent(
        "agent", model=model, instructions=_INSTRUCTIONS, tools=[fetch], compaction=True, max_steps=steps + 1
    )
    async with Helix(url, agents=[agent]) as helix:
        (await helix.run(agent, str(steps))).raise_for_status()


async def _langgraph(url: str, sdk: str, steps: int, caching: bool) -> None:
    from langchain.agents import create_agent
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

    middleware = [AnthropicPromptCachingMiddleware()] if caching else []
    agent = create_agent(f"{sdk}:{MODELS[sdk]}", [fetch], system_prompt=_INSTRUCTIONS, middleware=middleware)
    await agent.ainvoke(
        {"messages": [{"role": "user", "content": str(steps)}]}, {"recursion_limit": 10 * steps}
    )


async def _pydantic_ai(url: str, sdk: str, steps: int, caching: bool) -> None:
    import pydantic_ai

    settings = {"cache": True} if caching else {}
    agent = pydantic_ai.Agent(
        model_of(sdk, WINDOW), instructions=_INSTRUCTIONS, tools=[fetch], model_settings=settings
    )
    await agent.run(str(steps), usage_limits=pydantic_ai.UsageLimits(request_limit=None))


_RUNTIMES = {"helix": _helix, "langgraph": _langgraph, "pydantic-ai": _pydantic_ai}


async def bill(url: str, *, runtime: str, sdk: str, steps: int, caching: bool) -> Figures:
    """`caching` turns on a peer's option. Ours is on by default."""
    async with provider(WINDOW) as server:
        await _RUNTIMES[runtime](url, sdk, steps, caching)
        tokens = billed(server)
    assert not tokens["refused"]
    usage = Usage(
        input_tokens=tokens["input"],
        cache_read_tokens=tokens["read"],
        cache_write_tokens=tokens["written"],
        output_tokens=tokens["output"],
    )
    dollars = calc_price(usage, MODELS[sdk], provider_id=sdk).total_price
    return {
        "input": tokens["input"],
        "cached_percent": 100 * tokens["read"] / tokens["input"],
        "dollars": float(dollars),
    }
