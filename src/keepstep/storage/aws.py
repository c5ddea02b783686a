"""Uses boto3 for the S3 settings that obstore cannot find: profiles, SSO and a bucket's region."""

import errno
import os
from collections.abc import Mapping
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from keepstep.runtime.errors import printable

_CREDENTIALS = ("access_key_id", "credential_provider", "skip_signature")
_ENDPOINTS = ("endpoint", "endpoint_url")
# botocore refreshes temporary credentials so that they always have at least ten minutes left.
_CREDENTIALS_TTL = timedelta(minutes=9)


def complete_settings(root: str, settings: Mapping[str, object]) -> dict[str, Any]:
    """Return the arguments for an S3 client, with missing ones filled in from the AWS profile."""
    found = _normalized(settings)
    profile = found.pop("profile", None)
    has_own = any(name in found for name in _CREDENTIALS) or "AWS_SKIP_SIGNATURE" in os.environ
    only_keys = "AWS_ACCESS_KEY_ID" in os.environ and "AWS_PROFILE" not in os.environ
    if profile is None and (has_own or only_keys or find_spec("boto3") is None):
        return found
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        return _with_profile(found, profile, needs_credentials=not has_own)
    except (BotoCoreError, ClientError) as error:
        cause = printable(str(error).rstrip("."))
        remedy = "Set AWS_PROFILE or the keys, or log in again with `aws sso login`"
        raise OSError(errno.EACCES, f"{cause}. {remedy}", root) from None


def region_of(root: str, settings: Mapping[str, object]) -> str | None:
    """Ask S3 for the bucket's region. Returns `None` if the region cannot be determined."""
    if find_spec("boto3") is None:
        return None
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        # S3 reports the region even when it denies a request, so no credentials are needed.
        client = boto3.Session().client(
            "s3", endpoint_url=_endpoint(settings), config=Config(signature_version=UNSIGNED)
        )
        answer = client.head_bucket(Bucket=root.partition("://")[2])
    except ClientError as error:
        answer = error.response
    except BotoCoreError:
        return None
    region: str | None = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region


def _normalized(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Normalize the settings' names.

    obstore accepts several spellings, and also accepts settings nested under `config`.
    """
    given = {**(settings.get("config") or {}), **settings, "config": None}
    return {k.lower().removeprefix("aws_"): v for k, v in given.items() if v is not None}


def _endpoint(settings: Mapping[str, Any]) -> str | None:
    given = [settings.get(name) for name in _ENDPOINTS]
    given += [os.environ.get(f"AWS_{name.upper()}") for name in _ENDPOINTS]
    return next(filter(None, given), None)


def _with_profile(
    settings: dict[str, Any], profile: str | None, *, needs_credentials: bool
) -> dict[str, Any]:
    """Add an AWS profile's region and endpoint to the settings, and its credentials if needed."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import NoCredentialsError
    from obstore.auth.boto3 import Boto3CredentialProvider

    session, found = boto3.Session(profile_name=profile), dict(settings)
    if needs_credentials:
        if session.get_credentials() is None:
            raise NoCredentialsError
        provider = found["credential_provider"] = Boto3CredentialProvider(
            session, ttl=_CREDENTIALS_TTL
        )
        provider.config = {}  # The provider's region must not override a configured one.
        provider()  # Fetch credentials now, so that an expired login raises botocore's own error.
    if session.region_name and "AWS_REGION" not in os.environ:
        found.setdefault("region", session.region_name)
    if _endpoint(settings) is None:
        configured, usual = (
            session.client(
                "s3",
                config=Config(signature_version=UNSIGNED, ignore_configured_endpoint_urls=ignores),
            ).meta.endpoint_url
            for ignores in (False, True)
        )
        if configured != usual:
            found["endpoint"] = configured
    if (_endpoint(found) or "").startswith("http:"):  # boto3 allows plain HTTP endpoints.
        found["client_options"] = {"allow_http": True, **found.get("client_options", {})}
    return found
