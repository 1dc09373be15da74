"""Named users: who a request is from, what its role allows, and what a reload revokes."""

import base64
from unittest.mock import Mock

import pytest
from aiohttp.test_utils import make_mocked_request

from fabwatch.config.schema import load_config
from fabwatch.model.address import Address
from fabwatch.util.errors import InputError
from fabwatch.web.access import Access, check_access
from fabwatch.web.routes import ROUTES, description
from fabwatch.web.users import ForbiddenError, Role, User

PROXY = '[access.proxy]\naddresses = ["127.0.0.1", "192.0.2.0/28"]\nsecret_file = "proxy"\n'
SECRET = ("X-Fabwatch-Proxy-Secret", "proxy-s3cret")
JSON = ("Content-Type", "application/json")


def user(name, role="operator", file=None):
    token = f'token_file = "{file}"\n' if file else ""
    return f'[[access.user]]\nname = "{name}"\nrole = "{role}"\n{token}'


ANA, BO = user("ana", file="ana"), user("bo", "viewer", "bo")


@pytest.fixture
def config(tmp_path):
    for name in ("ana", "bo", "proxy", "token"):
        (tmp_path / name).write_text(f"{name}-s3cret\n")
    (tmp_path / "empty").write_text("\n")
    return tmp_path / "fabwatch.toml"


def start(config, text):
    config.write_text(text)
    return Access(load_config(config).access, Address("127.0.0.1", 0), config.parent)


def request(*headers, method="GET", peer="127.0.0.1"):
    transport = Mock(get_extra_info={"peername": (peer, 1)}.get)
    return make_mocked_request(method, "/api/v1/incidents", headers, transport=transport)


def holder(access, token):
    found = access.identify(request(("Authorization", f"Bearer {token}")))
    return found and (found.name, found.role.value)


def named(name):
    return "X-Forwarded-User", name


def test_roles_are_ordered_by_what_they_allow():
    assert Role.VIEWER < Role.OPERATOR < Role.ADMIN
    assert Role.ADMIN >= Role.ADMIN > Role.VIEWER


def test_every_write_needs_an_operator_and_its_description_says_so():
    assert all((x.role >= Role.OPERATOR) == (x.method != "GET") for x in ROUTES)
    ack = description("1")["paths"]["/api/v1/incidents/{id}/ack"]["post"]
    assert "`operator`" in ack["description"]
    assert "403" in ack["responses"]


def test_a_token_names_its_user_and_the_shared_one_is_an_admin(config):
    access = start(config, ANA + BO + PROXY + user("cy"))
    assert holder(access, "ana-s3cret") == ("ana", "operator")
    assert holder(access, "bo-s3cret") == ("bo", "viewer")
    assert holder(access, "token-s3cret") == ("token", "admin")
    for wrong in ("", "ana", "ana-s3cre", "ana-s3crett", "proxy-s3cret", "None", "é"):
        assert holder(access, wrong) is None


@pytest.mark.parametrize(
    ("text", "by", "of_a_remark", "of_an_action"),
    [
        ("", "ana", "ana", "token:ana"),
        ("", None, None, "token"),
        ("", " Fabwatch", "token: Fabwatch", "token: Fabwatch"),
        (ANA, "ana", "token:ana", "token:ana"),
        (ANA, None, "token", "token"),
        (PROXY, "ana", "token:ana", "token:ana"),
    ],
)
def test_the_shared_token_cannot_pass_for_a_user(config, text, by, of_a_remark, of_an_action):
    shared = start(config, text).identify(request(("Authorization", "Bearer token-s3cret")))
    assert (shared.remark_author(by), shared.author(by)) == (of_a_remark, of_an_action)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ANA + user("Ana", file="bo"), "two users are named ana"),
        (ANA + user("bo", file="ana"), "user ana and user bo have the same token"),
        ('[access]\ntoken_file = "ana"\n' + ANA, "the daemon and user ana have the same"),
        (user("ana", file="proxy") + PROXY, "user ana and the proxy have the same"),
        (user("ana", file="empty"), "user ana: token_file .*empty is empty"),
        (user("ana", file="absent"), "user ana: cannot read token_file"),
        (user("ana") + 'token_env = "UNSET_TOKEN"', "user ana: .* unset or empty"),
        (user("ana", "root"), r"user\[1\].role: .*'viewer', 'operator' or 'admin'"),
        *((user(x), "other than fabwatch") for x in ("fabwatch", "Token", "token:a", "", "a\\n")),
        ('[access.proxy]\naddresses = ["127.0.0.1"]', "secret_file"),
        (PROXY.replace('"127.0.0.1"', '"proxy.example"'), "not a valid IPv4 or IPv6 network"),
        (PROXY.replace('"proxy"', '"empty"'), "the proxy: secret_file .*empty is empty"),
    ],
)
def test_the_daemon_and_doctor_refuse_bad_users(config, text, words):
    for check in (lambda: start(config, text), lambda: check_access(load_config(config).access)):
        with pytest.raises(InputError, match=words) as refusal:
            check()
        assert "s3cret" not in str(refusal.value)


def test_with_no_proxy_configured_its_header_means_nothing(config):
    assert start(config, ANA).identify(request(named("ana"), SECRET)) is None


def test_the_proxy_names_a_user(config):
    access, ana = start(config, ANA + PROXY), User("ana", Role.OPERATOR)
    password = "Authorization", f"Basic {base64.b64encode(b'ana:proxy-s3cret').decode()}"
    assert access.identify(request(named("ana"), SECRET, peer="192.0.2.9")) == ana
    assert access.identify(request(named("ana"), password)) == ana
    assert access.identify(request(named("ana"), SECRET, JSON, method="POST")) == ana
    assert access.identify(request(named("ana"), SECRET, method="DELETE")) == ana
    # A link in a chat message is a read from another site.
    assert access.identify(request(named("ana"), SECRET, ("Sec-Fetch-Site", "cross-site"))) == ana
    # A proxy that sends the wrong header must not open the reads of a daemon on loopback.
    assert not access.allows(request(("X-User", "ana"), SECRET))


@pytest.mark.parametrize(
    ("headers", "how", "words"),
    [
        ([named("ana"), SECRET], {"peer": "192.0.2.16"}, "not a proxy's address"),
        ([named("ana"), SECRET], {"peer": "::1"}, "not a proxy's address"),
        ([named("ana")], {}, "without the proxy's secret"),
        ([named("ana"), (SECRET[0], "ana-s3cret")], {}, "without the proxy's secret"),
        ([named("ana"), ("Authorization", "Basic é")], {}, "without the proxy's secret"),
        ([named("ana"), named("cy"), SECRET], {}, "one name"),
        *(([named(x), SECRET], {}, "one name") for x in ("ana, cy", "", "fabwatch", "token")),
        ([named("ana"), SECRET], {"method": "POST"}, "Content-Type"),
        ([named("ana"), SECRET, ("Content-Type", "text/plain")], {"method": "POST"}, "Content-T"),
        ([named("ana"), SECRET, JSON, ("Sec-Fetch-Site", "same-site")], {"method": "POST"}, "site"),
    ],
)
def test_a_name_that_cannot_be_trusted_is_refused(config, headers, how, words):
    access = start(config, ANA + PROXY + 'default_role = "admin"')
    with pytest.raises(ForbiddenError, match=words):
        access.allows(request(*headers, **how))


def test_an_unlisted_user_has_only_the_default_role(config):
    with pytest.raises(ForbiddenError, match="cy has no role"):
        start(config, PROXY).allows(request(named("cy"), SECRET))
    access = start(config, BO + PROXY + 'default_role = "operator"')
    assert access.identify(request(named("cy"), SECRET)) == User("cy", Role.OPERATOR)
    assert access.identify(request(named("bo"), SECRET)) == User("bo", Role.VIEWER)


@pytest.mark.parametrize(
    ("text", "ana", "bo", "logged"),
    [
        pytest.param(BO, None, "viewer", "Users: bo", id="removed"),
        pytest.param(user("ana", "viewer", "ana"), "viewer", None, "Users: ana", id="demoted"),
        pytest.param("intervl = 1\n" + BO, None, "viewer", "Users: bo", id="a fault elsewhere"),
        pytest.param(user("ana", file="absent") + BO, None, "viewer", "Revoked", id="no file"),
        pytest.param(ANA + user("bo", file="ana"), None, None, "same token", id="one token"),
        pytest.param(BO + "[", "operator", "viewer", "Keeping the old users", id="not TOML"),
    ],
)
def test_a_reload_revokes_what_it_can_and_says_so(config, caplog, text, ana, bo, logged):
    access = start(config, ANA + BO)
    config.write_text(text)
    with caplog.at_level("INFO"):
        access.reload(config)
    assert holder(access, "ana-s3cret") == (ana and ("ana", ana))
    assert holder(access, "bo-s3cret") == (bo and ("bo", bo))
    assert logged in caplog.text
    assert "s3cret" not in caplog.text


def test_token_files_are_reread_even_if_the_config_cannot_be(config):
    access = start(config, ANA + BO + PROXY)
    for name in (config.name, "ana", "proxy", "token"):
        (config.parent / name).unlink()
    (config.parent / "bo").write_text("new")
    access.reload(config)
    assert not any(holder(access, f"{name}-s3cret") for name in ("ana", "bo", "token"))
    assert holder(access, "new") == ("bo", "viewer")
    assert holder(access, (config.parent / "token").read_text().strip()) == ("token", "admin")
    for secret in (SECRET, (SECRET[0], "")):
        with pytest.raises(ForbiddenError, match="secret"):
            access.identify(request(named("ana"), secret))


def test_a_reload_never_opens_the_reads(config, caplog):
    access = start(config, PROXY)
    config.write_text("[access]\nopen_reads = true")
    access.reload(config)
    assert not access.allows(request())
    assert "access.open_reads takes effect only at a restart" in caplog.text
