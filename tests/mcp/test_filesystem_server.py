"""The official filesystem server from npm, as an agent's tools."""

import asyncio
import random
from pathlib import Path

from helix_dbos import mcp_tools
from tests.support.programs import install_node_packages, require
from tests.support.scripts import error_of, obedient, plan, rows_of

FOLDER = Path(__file__).with_name("node")
SERVER = FOLDER / "node_modules" / "@modelcontextprotocol" / "server-filesystem" / "dist" / "index.js"


async def test_an_agent_works_on_a_folder_through_the_official_filesystem_server(app, tmp_path, caplog):
    node = require("node")
    await asyncio.to_thread(install_node_packages, FOLDER)
    note, photo, report = (tmp_path / name for name in ("note.txt", "photo.png", "report.pdf"))
    photo.write_bytes(b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(699_992))
    report.write_bytes(b"%PDF-1.7\n" + bytes(991))
    files = mcp_tools([node, SERVER, tmp_path], requires_approval=["move_file"])
    agent = obedient("clerk", tools=[files])
    async with app(agents=[agent]) as helix:
        _, _, text, listed, image, document, absent = await rows_of(
            helix,
            agent,
            ("write_file", {"path": str(note), "content": "Café at two"}),
            ("edit_file", {"path": str(note), "edits": [{"oldText": "two", "newText": "three"}]}),
            [
                ("read_text_file", {"path": str(note)}),
                ("list_directory", {"path": str(tmp_path)}),
                ("read_media_file", {"path": str(photo)}),
                ("read_media_file", {"path": str(report)}),
                ("read_text_file", {"path": str(tmp_path / "absent.txt")}),
            ],
        )
        assert text.tool_result.result == {"content": "Café at three"}
        assert "[FILE] photo.png" in listed.tool_result.result["content"]
        assert image.tool_result.result == {"content": ["[file: image/png]"]}
        assert [file.data for file in image.files] == [photo.read_bytes()]
        assert [file.data for file in document.files] == [report.read_bytes()]
        assert "ENOENT" in error_of(absent)[1]

        moved = tmp_path / "kept.txt"
        paused = await helix.run(agent, plan(("move_file", {"source": str(note), "destination": str(moved)})))
        assert not moved.exists()
        await helix.approve(paused.session_id, paused.pending[0].tool_call_id)
        assert (await helix.result(paused.session_id)).status == "completed"
        assert moved.read_text("utf-8") == "Café at three"
    assert "MCP server" not in caplog.text  # No tool was left out or mended.
