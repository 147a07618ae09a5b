"""An address is split once, and its secrets travel beside its text."""

import pytest

import tensorstore_ckpt as tc
from tensorstore_ckpt.storage.addresses import resolve


@pytest.mark.parametrize(
    ("address", "parts"),
    [
        ("HTTPS://me:p@ss@host:8/a%20b?sig=1#top", ("https://host:8/a%20b", "a%20b", "me:p@ss", "sig=1")),
        ("http://me:p[\u2100@host/a", ("http://host/a", "a", "me:p[\u2100", "")),
        ("http://[::1]:8/a", ("http://[::1]:8/a", "a", "", "")),
        ("s3://bucket/a?b#c@d", ("s3://bucket/a?b#c@d", "a?b#c@d", "", "")),
        ("gs://bucket", ("gs://bucket", "", "", "")),
        ("hf://owner/model@main/a/", ("hf://owner/model@main/a/", "a", "", "")),
    ],
)
def test_the_parts(address, parts):
    url = resolve(address)
    assert (url, url.key, url.user, url.query) == parts


@pytest.mark.parametrize(
    "address",
    [
        "http://me:SECRET/1@host/a",
        "http://me:SECRET?@host/a",
        "http://me:SECRET#@host/a",
        "http://me:SECRET@ho[st/a",
        "http://me:SECRET@/a",
        "http://me:SECRET@ho st/a",
        "http://me:SECRET@host/a\nb",
        "http://host/a/../b?SECRET",
        "s3://me:SECRET@bucket/a",
        "s3://me:SECRET/1@bucket/a",
        "s3://bucket?SECRET",
        "s3://bucket/a//b",
        "s3://bucket/a\tb",
    ],
)
def test_a_bad_address_is_refused_and_shows_no_secret(address):
    with pytest.raises(tc.UsageError) as raised:
        resolve(address)
    assert ("SECRET" in str(raised.value), raised.value.__context__) == (False, None)
