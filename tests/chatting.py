"""A scripted chat endpoint on loopback."""

from serving import serve


def chat(reply, models=("wise",)):
    """`reply(last message, body)` gives a text, a message's fields, or (status, anything)."""

    def answer(path, body, _):
        if path == "/v1/models":
            return {"data": [{"id": model} for model in models]} if models else (404, "")
        assert path == "/v1/chat/completions"
        if models and body["model"] not in models:
            return 404, "no such model"
        message = reply(body["messages"][-1]["content"], body)
        if isinstance(message, tuple):
            return message
        message = {"content": message} if isinstance(message, str) else dict(message)
        choice = {"finish_reason": message.pop("finish_reason", "stop"), "message": message}
        return {"choices": [choice], "usage": {"completion_tokens": 3}}

    return serve(answer)
