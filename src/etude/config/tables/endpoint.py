"""The keys of every table that names a server."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from etude.config.section import Section, Text


class EndpointSettings(Section):
    """How to reach a server. None of it makes a run another run."""

    url: Text | None = None
    """An OpenAI-style server, such as `http://localhost:8000/v1`."""
    api_key_env: Text = "ETUDE_API_KEY"
    """The environment variable that holds the server's key, which is never logged or stored."""
    timeout: float = Field(120.0, gt=0)
    """Seconds for one request."""
    retries: int = Field(5, ge=0, le=100)
    """Further tries of a request, after waits that double from 0.5 s to at most 30 s, or as the
    server asks. A rate limit is also waited out for 30 s for each."""
    concurrency: int = Field(16, ge=1, le=1024)
    """Requests at a time."""

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "http://unset")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError(
                "a url is stored with the run, so it cannot hold a password or a query. "
                "Put the key in the environment, as ETUDE_API_KEY"
            )
        known = parts.scheme in ("http", "https") and (url or "").isprintable()
        if not known or not parts.hostname or parts.port == 0:
            raise ValueError("a url is written like http://localhost:8000/v1")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        if not (name.isidentifier() and name.isupper()):
            raise ValueError("api_key_env is an environment variable's NAME, not the key itself")
        return name
