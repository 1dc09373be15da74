"""Who may read, beyond loopback and on it."""

import pytest
from aiohttp.test_utils import make_mocked_request

from fabwatch.formats.settings_file import validate
from fabwatch.model.address import Address
from fabwatch.util.errors import InputError
from fabwatch.web.access import Access, AccessSettings, check_access

PATHS = ("/", "/api/v1/incidents", "/metrics", "/readyz")


@pytest.mark.parametrize(
    ("host", "keys", "open_paths"),
    [
        ("127.0.0.1", {}, PATHS),
        ("::1", {}, PATHS),
        ("0.0.0.0", {}, PATHS[2:]),
        ("mgmt01", {}, PATHS[2:]),
        ("0.0.0.0", {"open_reads": True}, PATHS),
        ("0.0.0.0", {"protect_metrics": True}, ()),
    ],
)
def test_what_needs_the_token(tmp_path, host, keys, open_paths):
    access = Access(AccessSettings(**keys), Address(host, 0), tmp_path)

    def allowed(method, **headers):
        return tuple(x for x in PATHS if access.allows(make_mocked_request(method, x, headers)))

    assert allowed("GET") == open_paths
    assert allowed("POST") == ()
    assert allowed("POST", Authorization=f"Bearer {access.token}") == PATHS


@pytest.mark.parametrize(
    ("host", "is_own"),
    [(x, True) for x in ("localhost:1", "LOCALHOST.", "127.0.0.1:1", "[::1]:1", "fw.example.org")]
    + [(x, False) for x in ("other.example:10490", "127.0.0.1.example", "localhost.example", "[")],
)
def test_on_loopback_a_read_by_another_name_needs_the_token(tmp_path, host, is_own):
    access = Access(AccessSettings(), Address("127.0.0.1", 0), tmp_path)
    access.external_url = "https://FW.example.org/hall-b/"

    def allowed(**headers):
        request = make_mocked_request("GET", "/")
        asked = (request.clone(rel_url=x, headers={"Host": host, **headers}) for x in PATHS)
        return tuple(each.path for each in asked if access.allows(each))

    assert allowed() == (PATHS if is_own else ("/readyz",))
    assert allowed(Authorization=f"Bearer {access.token}") == PATHS


def test_a_generated_token_lasts_and_a_given_one_must_be_there(tmp_path, monkeypatch):
    def token(**keys):
        return Access(AccessSettings(**keys), Address("::1", 0), tmp_path).token

    assert token() == token()
    monkeypatch.setenv("A_TOKEN", "given\n")
    assert token(token_env="A_TOKEN") == "given"
    for keys in ({"token_env": "NO_TOKEN"}, {"token_file": tmp_path / "none"}):
        with pytest.raises(InputError, match="token"):
            token(**keys)


def test_a_variable_that_is_set_may_have_any_name(monkeypatch):
    monkeypatch.setenv("api-token.v2", "s3cret-long-enough-for-a-token")
    settings = AccessSettings(token_env="api-token.v2")
    assert settings.secret("token").read() == "s3cret-long-enough-for-a-token"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tls_cert": "absent", "tls_key": "junk"}, "^tls_cert .*absent: No such file"),
        ({"tls_cert": "junk", "tls_key": "absent"}, "^tls_key .*absent: No such file"),
        ({"tls_cert": "junk"}, "key in the same file, or in tls_key$"),
        ({"token_env": "pasted_s3cret"}, "^the variable that token_env names is unset or empty"),
        ({"token_file": "pasted-s3cret"}, "No such file"),
        ({"token_env": "pasted-s3cret"}, "name of an environment variable, not its value$"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, keys, words):
    (tmp_path / "junk").write_text("junk")
    with pytest.raises(InputError, match=words) as refusal:
        check_access(validate(AccessSettings, keys, tmp_path))
    assert "s3cret" not in str(refusal.value)
