"""Whether a teacher reads a reply as the student means it."""

import logging
from contextlib import suppress

from etude.data.chat import multiturn
from etude.data.chat.probes import ANSWERING, CALLING, FOLLOW_UP, RESULT, TOOLS
from etude.data.chat.replies import THINK_CLOSE, THINK_OPEN
from etude.data.chat.template import Template
from etude.episode import Task
from etude.errors import InputError

log = logging.getLogger(__name__)


def vocabulary_difference(
    student: Template, teacher: Template, size: int, teacher_size: int
) -> str | None:
    """How the student's ids fail to mean the same to the teacher. Sizes prove nothing."""
    ids = [*range(size)]
    ours = student.tokenizer.convert_ids_to_tokens(ids)
    theirs = teacher.tokenizer.convert_ids_to_tokens(ids[:teacher_size])
    for number, token in enumerate(ours):
        other = theirs[number] if number < len(theirs) else None
        if token != other:
            return f"id {number} is {token!r} for {student.name} but {other!r} for {teacher.name}"
    if teacher.end_id >= size:
        return f"it ends its replies with a token that {student.name} lacks"
    return None


def check_thinking(student: Template, teacher: Template, task: Task) -> None:
    """A teacher that takes a final answer for the start of a thought teaches never to stop."""
    opens = [who.opens_thinking(task) for who in (student, teacher)]
    if opens[0] != opens[1]:
        one, other = (student, teacher) if opens[0] else (teacher, student)
        raise InputError(
            f"The prompt of {one.name} ends inside {THINK_OPEN}, and that of {other.name} does "
            "not. Set data.template_options.enable_thinking, or data.chat_template to the teacher."
        )
    thinks = [THINK_OPEN in who.tokenizer.get_vocab() for who in (student, teacher)]
    if thinks == [False, True] and THINK_CLOSE not in teacher.prompt_text(task):
        log.warning(
            "The teacher may want to start with %s, a token that the student lacks. If so, set "
            "data.template_options.enable_thinking=false.",
            THINK_OPEN,
        )


def check_answers(key: str, student: Template, teacher: Template, role: str) -> None:
    """Refuse a teacher that would not see what a tool or a user says to the student."""
    calls = role == "tool"
    task = Task("Hello", tools=TOOLS if calls else None, reply=CALLING, origin=key)
    message, theirs = RESULT if calls else FOLLOW_UP, None
    with suppress(InputError):
        if teacher.chat:
            theirs = multiturn.bridge(teacher, task, [teacher.end_id], ANSWERING, [message])
    if not theirs:
        raise InputError(
            f"{key}: {teacher.name} has no chat template that shows a {role}'s message after a "
            f"reply, so it cannot follow the episodes. Set {key}.tokenizer to a tokenizer that has."
        )
    ours = multiturn.bridge(student, task, [student.end_id], ANSWERING, [message])
    if (THINK_OPEN in ours.opening) != (THINK_OPEN in theirs.opening):
        raise InputError(
            f"{key}: after a {role}'s message, only one of {student.name} and {teacher.name} "
            f"starts its reply inside {THINK_OPEN}. Set data.chat_template to the teacher."
        )
    if calls and not _calls_alike(student, teacher, task):
        student.strictness.refuse(
            f"{key}: {teacher.name} writes tool calls in a form that the chat template of "
            f"{student.name} does not read, so it would teach the student calls that fail. Set "
            "data.chat_template to the teacher."
        )


def _calls_alike(student: Template, teacher: Template, task: Task) -> bool:
    with suppress(InputError):
        text = teacher.reply_text(task, teacher.prompt_text(task))[0]
        ids = student.tokenizer.encode(text, add_special_tokens=False)
        read = multiturn.parse(student, task, ids, opening="", cut=False).message
        return bool(read.get("tool_calls") == CALLING["tool_calls"])
    return False
