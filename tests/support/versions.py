"""For the few tests of features that the oldest frameworks lack."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def has(package, at_least):
    return Version(version(package)) >= Version(at_least)


def needs(package, at_least):
    """Skip below a version. With a framework that is missing altogether, this raises."""
    return pytest.mark.skipif(not has(package, at_least), reason=f"needs {package} {at_least}")
