"""Files are whole wherever they are read, and a session has those of its successful calls and no others."""

from helix_dbos import HelixError
from helix_dbos.results import MAX_PAGE
from tests.chaos.provider import file_named


async def files(helix, told, root, torn):
    """`torn` are the provider's notes of the files that reached it damaged."""
    problems = [f"{each['name']} reached the model damaged" for each in torn]
    results = root.results.items()
    saved = [
        f"{root.id}-{call}" for call, result in results if result.tool_name == "save" and not result.failed
    ]
    listed = [each.name for each in await helix.files(root.id, limit=MAX_PAGE)]
    if sorted(listed) != sorted(saved):
        problems.append(f"{saved} were saved, and {listed} are listed")
    shown = [(file.filename, file.data) for message in root.messages for file in message.files]
    if sorted(name for name, _ in shown) != sorted([*saved, *told.attachments]):
        problems.append(f"{saved + told.attachments} were given, and the history has {list(dict(shown))}")
    for name in listed:
        try:
            shown.append((name, (await helix.file(root.id, name)).data))
        except HelixError as error:
            problems.append(f"{name} cannot be read: {error}")
    return problems + [f"{name} is not whole" for name, data in shown if data != file_named(name).data]
