"""Where S3 requests go. TensorStore finds the user's credentials, but not their endpoint."""

import configparser
import errno
import os


def destination() -> dict[str, str]:
    """The endpoint and region for a KvStore spec, by the AWS command line's precedence."""
    get, profile = os.environ.get, _profile()
    endpoint = get("AWS_ENDPOINT_URL_S3") or get("AWS_ENDPOINT_URL") or profile.get("endpoint_url")
    region = get("AWS_REGION") or get("AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
    if endpoint:
        return {"endpoint": endpoint.rstrip("/"), "aws_region": region}
    # A bucket needn't be in the user's default region, and TensorStore follows no redirect. Left
    # without a region it asks AWS for the bucket's, which works everywhere but in GovCloud.
    return {"aws_region": region} if region.startswith("us-gov-") else {}


def _profile() -> dict[str, str]:
    path = os.path.expanduser(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config")
    name = os.environ.get("AWS_PROFILE") or "default"
    config = configparser.RawConfigParser(strict=False)
    try:
        config.read(path)
    except (configparser.Error, UnicodeError):
        # The parser's message quotes the line, which may hold a secret.
        raise OSError(errno.EINVAL, "the AWS configuration can't be parsed", path) from None
    sections = {title: dict(config[title]) for title in config.sections()}
    profile = sections.get(f"profile {name}") or sections.get(name, {})
    for line in sections.get(f"services {profile.get('services')}", {}).get("s3", "").splitlines():
        key, _, value = line.partition("=")
        if key.strip() == "endpoint_url":
            profile["endpoint_url"] = value.strip()
    return profile
