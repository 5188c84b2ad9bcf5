"""A chart leaves the AWS variables blank that it has no value for."""

import pytest

from tests.support.data import get
from tests.tiers.shared.backend_cases import KEYS, blocks_of, share, start_node
from tests.tiers.shared.test_s3 import environment, server  # noqa: F401

pytestmark = pytest.mark.fleet

BLANK = (
    "AWS_PROFILE AWS_REGION AWS_SESSION_TOKEN AWS_CA_BUNDLE AWS_ENDPOINT_URL AWS_ALLOW_HTTP "
    "AWS_ROLE_ARN AWS_WEB_IDENTITY_TOKEN_FILE SSL_CERT_FILE http_proxy https_proxy"
)


def test_blank_variables_count_as_unset_for_s3(start_daemon, server):  # noqa: F811
    daemon = start_node(start_daemon, server.new_url(), dict.fromkeys(BLANK.split(), ""))
    share(blocks := blocks_of(daemon))
    assert blocks.lookup(KEYS).tiers == ["shared"] * 5 and get(blocks, KEYS) == 5
