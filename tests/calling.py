"""OpenAI's own client, as an agent would use it."""

import ssl

import openai

_NO_TLS = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}  # quick to make


def client(url, key, **more):
    http = openai.DefaultHttpxClient(**_NO_TLS)
    return openai.OpenAI(base_url=url, api_key=key, http_client=http, **more)


def async_client(url, key):
    http = openai.DefaultAsyncHttpxClient(**_NO_TLS)
    return openai.AsyncOpenAI(base_url=url, api_key=key, http_client=http)


def user(text):
    return {"role": "user", "content": text}


def ask(own, *messages, **more):
    return own.chat.completions.create(model="any", messages=messages, **more)


def say(own, *messages, **more):
    return ask(own, *messages, **more).choices[0].message


def forking(row, url, key):
    """Its episodes differ in their forks, and ranks in their turns."""
    with client(url, key) as own:
        first = say(own, user(row["prompt"]))
        replies = [first, say(own, user(row["prompt"]), first, user("More."))]
        for number in range(len(first.content) % 2):
            replies.append(say(own, user(f"In short {number}: {first.content}")))
            replies.append(say(own, user(row["prompt"]), first, user("Or else?")))
    return sum("".join(reply.content for reply in replies).encode()) % 101 / 101
