"""Decides whether a claim can be fixed, and how."""

from devguard.linter.checks.claims import Claim
from devguard.linter.devices.analysis import Analysis
from devguard.linter.findings import Finding


def with_fix(analysis: Analysis, claim: Claim) -> Finding:
    return claim.finding._replace(obstacle="no argument is proved to be a tensor")
