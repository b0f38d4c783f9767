import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.policy import PolicySettings
from orchestrator.errors import ConfigError
from orchestrator.guard.policy.redaction import MARK, Redactor


def redactor(**redact):
    return Redactor(PolicySettings(redact=redact), {"TOKEN": "from-the-env\n"})


def test_values_and_patterns_go_and_the_shape_stays():
    scrub = redactor(env=["TOKEN"], values=["hunter2", "123456"], patterns=["AKIA[0-9A-Z]{4}"])
    result = {"out": ["a hunter2 b", "AKIA12AB!"], "from-the-env": 123456, "n": 1, "ok": None}
    assert scrub.active
    assert scrub.redact(result) == {
        "out": [f"a {MARK} b", f"{MARK}!"],
        MARK: MARK,
        "n": 1,
        "ok": None,
    }
    assert not redactor().active
    assert redactor().redact(result) == result


def test_a_secret_is_found_inside_json_text_and_urls():
    secret = 'p"ä ss/\\word'
    scrub = redactor(values=[secret])
    for spelling in (json.dumps(secret), json.dumps(secret, ensure_ascii=False)):
        assert scrub.redact(spelling) == f'"{MARK}"'
    assert scrub.redact("?key=" + quote(secret, safe="")) == f"?key={MARK}"


def test_overlapping_secrets_leave_no_remainder():
    scrub = redactor(values=["abcdef", "defghi", "xyxy"], patterns=["hi[0-9]+"])
    assert scrub.redact("<abcdefghi42> <xyxyxy>") == f"<{MARK}> <{MARK}>"


def test_patterns_keep_their_place_among_wide_characters():
    assert redactor(patterns=["é[0-9]+"]).redact("🙂\ud800é1 ü é2.") == f"🙂\ud800{MARK} ü {MARK}."


@given(st.text("-_é", max_size=5), st.integers(0, 30))
def test_no_cut_shows_part_of_a_secret(padding, length):
    scrub = redactor(values=["QWXYZ"], patterns=["K[0-9]{4}"])
    shown = scrub.excerpt(padding.join(["", "QWXYZ", "K1234", "QWXYZ"]), length)
    assert set(shown.replace(MARK, "")) <= set(padding)


def test_text_built_to_make_a_pattern_backtrack_is_redacted():
    text = "a" * 100_000
    assert redactor(patterns=["(a+)+b"]).redact(text + " ab") == f"{text} {MARK}"


def test_a_flood_of_matches_goes_whole():
    scrub = redactor(values=["abcd"])
    assert scrub.redact("abcd " * 100_000) == f"{MARK} " * 100_000
    assert scrub.redact("abcd " * 100_001) == MARK


@pytest.mark.parametrize("redact", [{"env": ["NOT_SET_ANYWHERE"]}, {"values": ["ab"]}])
def test_a_secret_that_cannot_be_redacted_is_an_error(redact):
    with pytest.raises(ConfigError, match=r"policy\.redact"):
        redactor(**redact)
