"""Each call started one child, each child ended, and its parent heard of that once."""

from collections import Counter

from helix_dbos.messages import COMPANION
from helix_dbos.results import RUNNING
from tests.faults.audit import Promises

_STARTING = ("clerk", "spawn_companion")


def _task(child):
    """The message that began it, which is unique."""
    return child.messages[0].text


def _answer(child):
    return child.messages[-1].text if child.status == "completed" else None


def promises_of(told, root):
    """What each child's session must keep, for the audit that every session gets."""
    calls = {call.arguments["message"]: call for call in root.calls if call.tool_name in _STARTING}
    for child in root.children:
        prefix = f"{calls[_task(child)].tool_call_id}." if _task(child) in calls else "no call"
        lifted = told.answers_to_children.items()
        answers = {call.removeprefix(prefix): token for call, token in lifted if call.startswith(prefix)}
        # An answer at the root is passed down by the root's next run, which a stop or a message may come before.
        passed_down = answers if child.status == "completed" else {}
        yield Promises(child.id, [_task(child)], answers=passed_down, may_fail_with=told.may_fail_with)


def children(root):
    calls = {call.arguments["message"]: call for call in root.calls if call.tool_name in _STARTING}
    for task, count in Counter(map(_task, root.children)).items():
        if count > 1 or task not in calls:
            yield f"{count} children were given {task!r}, and the calls were for {list(calls)}"
    by_task, results = {_task(child): child for child in root.children}, root.results
    for task, call in calls.items():
        child, result = by_task.get(task), results.get(call.tool_call_id)
        succeeded = result and not result.failed
        if child is None:
            if succeeded:
                yield f"{call.tool_call_id} succeeded with no child"
        elif child.status in RUNNING or (child.status == "paused" and result):
            yield f"the child of {call.tool_call_id} is still {child.status}"
        elif call.tool_name == "clerk" and succeeded and result.result != _answer(child):
            yield f"{call.tool_call_id} got {result.result!r}, which its child did not end with"


def notices(told, root):
    names = {_task(child).split()[0]: child for child in root.children if child.agent.endswith("scout")}
    heard = [each for each in root.messages if COMPANION in each.metadata]
    for name, count in Counter(each.metadata[COMPANION] for each in heard).items():
        if count > 1 or name not in names:
            yield f"{name} has {count} notices, and the companions are {list(names)}"
    for notice in heard:
        child = names.get(notice.metadata[COMPANION])
        if child and not notice.text.endswith(_answer(child) or ""):
            yield f"{notice.text!r} is not what that companion ended with"
    texts = [each.text for each in root.messages]
    since = root.messages[texts.index(told.last_message) :] if told.last_message in texts else []
    if any(each.role == "assistant" and each.metadata.get("usage") for each in since):
        due = {name for name, child in names.items() if child.id in told.ended_children}
        if missing := due - {each.metadata[COMPANION] for each in heard}:
            yield f"{missing} had ended before the last reply, and gave no notice"
