"""An MCP server over stdio that sends whatever it is told to, which no SDK would: `odd.py SCRIPT`.

The script is a JSON file, read again for each request:
  pages: the result of `tools/list` for each cursor, with "first" for none. Any other cursor is refused.
  modern: whether it speaks protocol 2026-07-28.
  instructions: what it says in the handshake.
A call is answered with its own `result` or `error` argument. With `notify`, a change of tools is told first.
"""

import json
import sys
from pathlib import Path


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(method, params, script):
    modern = script.get("modern")
    stamp = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if modern else {}
    about = {"capabilities": {"tools": {}}, "instructions": script.get("instructions")}
    if method == "server/discover" and modern:
        return {"result": {"supportedVersions": ["2026-07-28"], **about, **stamp}}
    if method == "initialize":
        info = {"name": "odd", "version": "1"}
        return {"result": {"protocolVersion": "2025-11-25", "serverInfo": info, **about}}
    if method == "tools/list":
        page = script["pages"].get(params.get("cursor", "first"))
        return {"result": page | stamp} if page else {"error": {"code": -32602, "message": "Invalid cursor"}}
    if method == "tools/call":
        arguments = params["arguments"]
        if arguments.get("notify"):
            send(method="notifications/tools/list_changed")
        if "error" in arguments:
            return {"error": arguments["error"]}
        said = arguments.get("escaped", "").encode().decode("unicode_escape") or f"{params['name']} ran"
        return {"result": arguments.get("result", {"content": [{"type": "text", "text": said}]})}
    return {"error": {"code": -32601, "message": "Method not found"}}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        script = json.loads(Path(sys.argv[1]).read_text())
        send(id=request["id"], **answer(request["method"], request.get("params") or {}, script))
