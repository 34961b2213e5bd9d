import asyncio
import re
import subprocess
import sys

from tests.cli.commands import ROOT, environment
from tests.support.provider_protocols import PROTOCOLS, Turn, WireCall
from tests.support.provider_servers import ProviderServer

EXAMPLES = ROOT / "examples"


def output_of(example, **variables):
    demo = EXAMPLES / example / "demo.py"
    done = subprocess.run(
        [sys.executable, demo], capture_output=True, text=True, env=environment(**variables)
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_refund_survives_a_kill_and_is_made_once():
    output = output_of("refund")
    assert output.startswith("The model is scripted.")
    assert output.index("SIGKILL") < output.index("The run is completed. Takeovers: 1.")
    assert re.findall(r"^ +\d+ +7 +4200$", output, re.MULTILINE) == ["    1         7   4200"]


async def test_the_refund_is_killed_and_recovers_with_a_providers_model_too():
    protocol = PROTOCOLS["compatible"]
    async with ProviderServer(protocol) as provider:
        wrong, right = (Turn(WireCall(f"c{order}", "refund", f'{{"order_id": {order}}}')) for order in (9, 7))
        provider.answer(wrong, right, Turn("It is on its way back."))
        variables = {"HELIX_MODEL": protocol.model, "no_proxy": "127.0.0.1", **provider.environment}
        output = await asyncio.to_thread(output_of, "refund", **variables)
    assert output.index("SIGKILL") < output.index("Agent: It is on its way back.")
    assert len(provider.requests) == 3


def test_the_approval_survives_a_restart():
    output = output_of("approval")
    assert (
        output.index("The run is paused") < output.index("Postgres restarts") < output.index("In the inbox")
    )
    assert "approved by manager-4" in output
    assert "The run is completed, with $240 paid." in output


def test_the_extraction_is_typed_and_corrected():
    output = output_of("extraction")
    assert "the lines add up to 216.00, not to 230.50" in output
    assert "Invoice 2041 is due on 01 March 2027." in output


def test_the_research_outgrows_its_window_and_its_report_has_the_signal_and_the_steer():
    output = output_of("long_research")
    marks = [
        "Cleared",
        "Summarised",
        "is paused",
        "report.md",
        "80 degrees wins",
        "The lab prefers",
        "Mention the",
    ]
    assert re.search(".*".join(marks), output, re.DOTALL), output


def test_the_index_lists_every_example():
    listed = set(re.findall(r"^\| \[`(\w+)`\]", (EXAMPLES / "README.md").read_text(), re.MULTILINE))
    assert listed == {path.name for path in EXAMPLES.iterdir() if path.is_dir() and path.name[0] not in "._"}
